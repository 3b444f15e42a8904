"""The memories of all of a backend's streams, kept where the model runs."""

from __future__ import annotations

import contextlib
import functools
import heapq
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends.head import Head
from txl_export.backends.prediction import Prediction
from txl_export.backends.validation import check_memory
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Floats, Ints, Memory
from txl_export.errors import InputError

_REMEDY = "end some streams, or use a shorter memory"
_ALWAYS_FITS = 2**26  # bytes; asking the system on every step would slow a small model


@dataclass(slots=True)
class Step:
    """Checked inputs. Row b is slot `slots[b]`, and holds `lengths[b]` tokens and then padding."""

    slots: list[int]
    seen: list[int]  # before the step
    segment: NDArray[Any]  # ids [batch, length], or vectors [batch, length, width]
    lengths: Ints
    targets: Ints | None = None  # [batch, length]
    token_types: Ints | None = None  # [batch, length]


class Slot:
    """One stream's place in a pool. It is freed when the last reference to it goes."""

    __slots__ = ("index", "pool", "seen")

    def __init__(self, pool: Pool, index: int, seen: int) -> None:
        self.pool, self.index, self.seen = pool, index, seen

    def __del__(self) -> None:
        if not sys.is_finalizing():  # the modules that free it may be gone by then
            self.pool._abandon(self.index, self.seen)

    def __reduce__(self) -> Any:
        raise TypeError("a copy of a slot would free it twice; fork the stream instead")


class Pool(ABC):
    """Threads may share it, and step one at a time. A subclass stores the slots and runs the layers.

    Slots are numbered from 0, and the lowest free number is used first.
    """

    head: Head
    # Where a device can time itself: how long the last step computed, without transfers.
    device_seconds: float | None = None

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self._lock = threading.Lock()
        self._free: list[int] = []
        self._abandoned: deque[tuple[int, int]] = deque()
        self._numbered = self._states = 0
        self._fresh, self._full_after = Memory.fresh(contract), contract.capacity
        _POOLS.add(self)

    def __len__(self) -> int:
        return self._numbered - len(self._free) - len(self._abandoned)

    @property
    def state_bytes(self) -> int:
        """What one slot holds once its memory is full."""
        return self.contract.state_bytes

    @functools.cached_property
    def _bytes_per_state(self) -> int:
        return self.state_bytes // self.contract.capacity

    def take(self, memory: Memory | None = None) -> Slot:
        """A slot that holds a copy of this memory, or a fresh one."""
        if memory is None:
            memory = self._fresh
        else:
            check_memory(self.contract, memory)
        with self._locked():
            slot = self._new_slot(int(memory.seen))
            self._put(slot.index, memory)
        return slot

    def fork(self, source: Slot) -> Slot:
        with self._locked():
            slot = self._new_slot(source.seen)
            self._copy(source.index, slot.index, source.seen)
        return slot

    def memory(self, slot: Slot) -> Memory:
        """A copy, on the host."""
        with self._locked():
            return self._get(slot.index, slot.seen)

    def step(
        self,
        slots: Sequence[Slot],
        segment: NDArray[Any],
        lengths: Ints,
        targets: Ints | None = None,
        token_types: Ints | None = None,
    ) -> Prediction:
        """Advance distinct slots by one segment, which the caller has checked."""
        counts, seen = lengths.tolist(), [slot.seen for slot in slots]
        step = Step([slot.index for slot in slots], seen, segment, lengths, targets, token_types)
        growth = self._growth(seen, counts) if min(seen) < self._full_after else 0
        with self._locked():
            if growth:
                self._check_room(len(self), self._states + growth)
            prediction = self._step(step)
            self._states += growth
            for slot, count in zip(slots, counts, strict=True):
                slot.seen += count
        return prediction

    def rewind(self, slot: Slot, seen: int) -> None:
        """Puts a slot back to where its last step began, however far that step got.

        A ring has room for a segment beside its memory, so a step overwrites nothing that counts.
        """
        with self._locked():
            self._rewind(slot.index, seen)
            self._states += self._states_held(seen) - self._states_held(slot.seen)
            slot.seen = seen

    def peek(self, slot: Slot, segment: Ints, lengths: Ints, targets: Ints) -> Floats:
        """The losses, [batch, length], that each row would give as the slot's next segment.

        The slot doesn't change. A subclass may let all rows read its memory at once.
        """
        losses = np.zeros(targets.shape, np.float32)
        for row in np.flatnonzero(lengths).tolist():
            rows, width = slice(row, row + 1), slice(int(lengths[row]))
            inputs, wanted = segment[rows, width], targets[rows, width]
            losses[rows, width] = self.step([self.fork(slot)], inputs, lengths[rows], wanted).nll()
        return losses

    @abstractmethod
    def _put(self, index: int, memory: Memory) -> None:
        """Fill a free slot with a copy of a memory. The index may be one past all earlier ones."""

    @abstractmethod
    def _get(self, index: int, seen: int) -> Memory:
        """A copy that shares nothing with the slot."""

    @abstractmethod
    def _drop(self, index: int) -> None:
        """The slot is free. This is also called for a slot whose `_put` or `_copy` failed."""

    @abstractmethod
    def _step(self, step: Step) -> Prediction:
        """The prediction has to stay valid while other slots step."""

    def _rewind(self, index: int, seen: int) -> None:  # noqa: B027
        """A pool that takes each slot's age from the step has nothing to do."""

    def _copy(self, source: int, target: int, seen: int) -> None:
        self._put(target, self._get(source, seen))

    def _check_room(self, slots: int, states: int) -> None:
        """Host memory is taken as streams age, so a slot is charged for the states that it holds."""
        needed = states * self._bytes_per_state
        if needed > _ALWAYS_FITS:
            limits.check_fits(f"the state of {slots:,} streams", needed, _REMEDY)

    def _new_slot(self, seen: int) -> Slot:
        self._sweep()
        states = self._states_held(seen)
        self._check_room(len(self) + 1, self._states + states)
        if not self._free:
            self._free.append(self._numbered)
            self._numbered += 1
        self._states += states
        return Slot(self, heapq.heappop(self._free), seen)

    def _abandon(self, index: int, seen: int) -> None:
        """The collector may call this in the middle of a step, so it never waits for the lock."""
        self._abandoned.append((index, seen))
        self._sweep_if_free()

    def _states_held(self, seen: int) -> int:
        """How many states' room a slot takes after `seen` tokens. It is steady from `capacity` on."""
        return self.contract.remembered(seen)

    def _growth(self, seen: list[int], counts: list[int]) -> int:
        held = self._states_held
        return sum(held(s + n) - held(s) for s, n in zip(seen, counts, strict=True))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the lock, and then frees the slots that were abandoned meanwhile."""
        try:
            with self._lock:
                yield
        except MemoryError as error:
            raise InputError(
                f"there is no memory left for {len(self):,} streams; {_REMEDY}"
            ) from error
        finally:
            self._sweep_if_free()

    def _sweep_if_free(self) -> None:
        if self._abandoned and self._lock.acquire(blocking=False):
            try:
                self._sweep()
            finally:
                self._lock.release()

    def _sweep(self) -> None:
        while self._abandoned:
            index, seen = self._abandoned.popleft()
            self._states -= self._states_held(seen)
            self._drop(index)
            heapq.heappush(self._free, index)


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()


def _renew_locks() -> None:
    """The thread that held a lock at the fork doesn't exist in the child."""
    for pool in _POOLS:
        pool._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
