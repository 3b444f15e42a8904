"""Every stream's rings in one allocation: [memories, seats, ...], as a body reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from txl_export.backends.cuda.interface import Device, Span, aligned, storage_of
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import from_rings, to_rings
from txl_export.errors import InputError


class Rings:
    """A pool's slot sits in one seat. It moves only for a body that wants its rows side by side."""

    def __init__(
        self, device: Device, contract: Contract, seats: int, most: int, remedy: str
    ) -> None:
        self._device, self._contract, self._most, self._remedy = device, contract, most, remedy
        self._shape = contract.memory_shape(contract.capacity)
        self._seat_bytes = math.prod(self._shape) * storage_of(contract.memory_dtype).itemsize
        self._seat_of: dict[int, int] = {}
        self._occupants: list[int | None] = []
        self.spans: list[Span] = []  # one for each memory; a new list whenever they move
        self._resize(min(seats, most))

    @property
    def n_seats(self) -> int:
        return len(self._occupants)

    def put(self, slot: int, memory: Memory) -> None:
        targets = self._at(self._seat(slot))
        if memory.seen:
            rings = to_rings(self._contract, [memory], self._contract.capacity)
            for target, ring in zip(targets, rings, strict=True):
                self._device.upload(target, ring)
        else:
            for target in targets:
                self._device.zero(target)
        self._device.wait()

    def get(self, slot: int, seen: int) -> Memory:
        dtype, sources = self._contract.memory_dtype, self._at(self._seat_of[slot])
        rings = [self._device.fetch(span, dtype).reshape(1, *self._shape) for span in sources]
        return from_rings(self._contract, rings, 0, seen)

    def copy(self, source: int, target: int) -> None:
        self._copy(self._seat(target), self._seat_of[source])
        self._device.wait()

    def drop(self, slot: int) -> None:
        if slot in self._seat_of:
            self._occupants[self._seat_of.pop(slot)] = None

    def seats_of(self, slots: Sequence[int]) -> list[int]:
        return [self._seat_of[slot] for slot in slots]

    def gather(self, slots: Sequence[int], front: int) -> None:
        """Bring slots into the first `front` seats. One that is there already stays."""
        if outside := [slot for slot in slots if self._seat_of[slot] >= front]:
            wanted = set(slots)
            others = [seat for seat in range(front) if self._occupants[seat] not in wanted]
            others.sort(key=lambda seat: self._occupants[seat] is not None)
            for slot, seat in zip(outside, others, strict=False):
                if (occupant := self._occupants[seat]) is not None:
                    self._move(occupant, self._free_seat())
                self._move(slot, seat)

    def _seat(self, slot: int) -> int:
        seat = self._seat_of[slot] = self._free_seat()
        self._occupants[seat] = slot
        return seat

    def _free_seat(self) -> int:
        if len(self._seat_of) == self.n_seats:
            if self.n_seats == self._most:
                raise InputError(
                    f"the pool on the GPU holds up to {self._most:,} streams; {self._remedy}"
                )
            self._resize(min(self.n_seats + max(4, self.n_seats // 2), self._most))
        return self._occupants.index(None)

    def _move(self, slot: int, seat: int) -> None:
        self._copy(seat, self._seat_of[slot])
        self.drop(slot)
        self._seat_of[slot], self._occupants[seat] = seat, slot

    def _copy(self, target: int, source: int) -> None:
        for a, b in zip(self._at(target), self._at(source), strict=True):
            self._device.copy(a, b)

    def _at(self, seat: int) -> list[Span]:
        return [span.part(seat * self._seat_bytes, self._seat_bytes) for span in self.spans]

    def _resize(self, seats: int) -> None:
        device, n_bytes, count = (
            self._device,
            seats * self._seat_bytes,
            len(self._contract.memory_names),
        )
        block = device.allocate(count * aligned(n_bytes))
        device.zero(block)  # a body may compute on empty seats
        spans = [block.part(i * aligned(n_bytes), n_bytes) for i in range(count)]
        for new, old in zip(spans, self.spans, strict=False):
            device.copy(new, old)
        device.wait()
        self.block, self.spans = block, spans
        self._occupants += [None] * (seats - self.n_seats)
