"""The interface that every way of running a model implements."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.backends.pool import Pool
from txl_export.backends.prediction import Prediction
from txl_export.backends.state_pool import StatePool
from txl_export.backends.validation import check_ids, check_lengths, check_memory, check_segment
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Ints, Memory
from txl_export.errors import InputError


class Backend(ABC):
    """A loaded model, and the pool that holds its streams' memories. Threads may share it."""

    name: str
    device: str  # for reports, such as "CPU, 2 threads"
    contract: Contract
    on_gpu: bool = False
    memory_precision: str | None = None  # where a backend lets it be chosen

    @functools.cached_property
    def pool(self) -> Pool:
        return StatePool(self.contract, self.load)

    @property
    def gives_hidden(self) -> bool:
        """Whether predictions have hidden states. model.onnx has them only as its own output."""
        return self.contract.output == "hidden"

    @abstractmethod
    def load(self, memories: Sequence[Memory]) -> State:
        """Put these memories where the model runs, one row each."""

    def fresh(self, batch: int = 1) -> State:
        return self.load([Memory.fresh(self.contract)] * self.contract.check_batch(batch))


class State(ABC):
    """The memories of a batch of streams, advanced in place by one thread at a time."""

    # Where a device can time itself: how long the last step computed, without transfers.
    device_seconds: float | None = None

    def __init__(self, contract: Contract, memories: Sequence[Memory]) -> None:
        contract.check_batch(len(memories))
        for memory in memories:
            check_memory(contract, memory)
        self.contract = contract
        self.seen: Ints = np.array([memory.seen for memory in memories], np.int64)

    def step(
        self, segment: ArrayLike, lengths: ArrayLike | None = None, targets: ArrayLike | None = None
    ) -> Prediction:
        """Read one segment: ids [batch, length], or embeddings [batch, length, d_model].

        Row b holds `lengths[b]` tokens and then padding. With `targets`, [batch, length], the
        prediction can give their losses. Bad input is refused before any row changes.
        """
        contract = self.contract
        inputs = check_segment(contract, segment, len(self.seen))
        valid = check_lengths(lengths, *inputs.shape[:2])
        wanted = None
        if targets is not None:
            wanted = check_ids(targets, contract.config.vocab_size)
            if wanted.shape != inputs.shape[:2]:
                raise InputError(f"targets have shape {wanted.shape}; give {inputs.shape[:2]}")
        prediction = self._step(inputs, valid, wanted)
        self.seen = self.seen + valid
        return prediction

    @abstractmethod
    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        """Advance the memories by checked inputs. `seen` still has its old values."""

    @abstractmethod
    def memory(self, row: int) -> Memory:
        """A copy of one row's memory."""


class PooledBackend(Backend):
    """A backend that sets `pool` itself. A state is then only a list of its slots."""

    def load(self, memories: Sequence[Memory]) -> State:
        return _SlotState(self.pool, memories)


class _SlotState(State):
    def __init__(self, pool: Pool, memories: Sequence[Memory]) -> None:
        super().__init__(pool.contract, memories)
        self._pool, self._slots = pool, [pool.take(memory) for memory in memories]

    def memory(self, row: int) -> Memory:
        return self._pool.memory(self._slots[row])

    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        prediction = self._pool.step(self._slots, segment, lengths, targets)
        self.device_seconds = self._pool.device_seconds
        return prediction


def cpu_device(threads: int) -> str:
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
