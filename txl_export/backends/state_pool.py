"""A pool for a backend that has only `load` and a `State`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract, Memory

if TYPE_CHECKING:
    from txl_export.backends.backend import State


class StatePool(Pool):
    """A state's rows are fixed, so a change of batch takes the memories through the host."""

    def __init__(self, contract: Contract, load: Callable[[Sequence[Memory]], State]) -> None:
        super().__init__(contract)
        self._load = load
        self._places: dict[int, Memory | tuple[State, int]] = {}

    def _put(self, index: int, memory: Memory) -> None:
        self._places[index] = copy.deepcopy(memory) if memory.seen else memory

    def _get(self, index: int, seen: int) -> Memory:
        place = self._places[index]
        return copy.deepcopy(place) if isinstance(place, Memory) else place[0].memory(place[1])

    def _drop(self, index: int) -> None:
        self._places.pop(index, None)

    def _step(self, step: Step) -> Prediction:
        state = self._steady(step.slots)
        if state is None:
            state = self._load(list(map(self._get, step.slots, step.seen)))
            self._places.update({index: (state, row) for row, index in enumerate(step.slots)})
        prediction = state.step(step.segment, step.lengths, step.targets)
        self.device_seconds = state.device_seconds
        return prediction

    def _steady(self, slots: list[int]) -> State | None:
        """The state whose rows are exactly these slots, if there is one."""
        first = self._places[slots[0]]
        if isinstance(first, Memory) or len(first[0].seen) != len(slots):
            return None
        rows = (self._places[index] == (first[0], row) for row, index in enumerate(slots))
        return first[0] if all(rows) else None
