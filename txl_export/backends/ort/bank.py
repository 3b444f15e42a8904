"""Rings whose rows lie side by side, as the graph wants them, bound as both input and output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.ort.session import runtime
from txl_export.bundle import Contract
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, TOKEN_TYPES
from txl_export.bundle.memory import ONNX_TYPES, Floats, Ints, copy_row, zero_rings


class Bank:
    def __init__(self, contract: Contract, rows: int, capacity: int) -> None:
        self.contract, self.capacity = contract, capacity
        self.rings = zero_rings(contract, rows, capacity)
        self.occupants: list[int | None] = [None] * rows  # each row's slot
        self.seen = np.zeros((rows, 1), np.int64)
        self.oversized_steps = 0
        self._written = [False] * rows
        self._lengths, self._new_seen = np.empty_like(self.seen), np.empty_like(self.seen)
        self._segment: NDArray[Any] = np.empty(0)  # bound when its shape is known
        self._types: Ints = np.empty(0, np.int64)
        self._binding: Any = None

    def admit(self, slot: int, seen: int) -> int:
        """A vacant row, zeroed, which now belongs to this slot."""
        row = self.occupants.index(None)
        if self._written[row]:  # masked states still meet the products, so no NaN may stay
            for ring in self.rings:
                ring[row] = 0
        self.occupants[row], self.seen[row], self._written[row] = slot, seen, True
        return row

    def copy_in(self, slot: int, source: Bank, source_row: int) -> None:
        seen = int(source.seen[source_row, 0])
        copy_row(self.contract, source.rings, source_row, self.rings, self.admit(slot, seen), seen)

    def run(
        self, session: Any, output: str, width: int, segment: NDArray[Any], lengths: Ints,
        token_types: Ints | None,
    ) -> Floats:  # fmt: skip
        binding = self._binding = self._binding or self._bind(session)
        if self._segment.shape != segment.shape:
            self._segment = np.empty_like(segment)
            _bind_array(binding.bind_input, self.contract.input, self._segment)
            if self.contract.config.token_types:
                self._types = np.empty(segment.shape[:2], np.int64)
                _bind_array(binding.bind_input, TOKEN_TYPES, self._types)
        if self._types.size:
            self._types[:] = 0 if token_types is None else token_types
        self._segment[:], self._lengths[:, 0] = segment, lengths
        values = np.empty((*segment.shape[:2], width), np.float32)
        _bind_array(binding.bind_output, output, values)
        session.run_with_iobinding(binding)
        self.seen[:] = self._new_seen
        return values

    def _bind(self, session: Any) -> Any:
        binding = session.io_binding()
        onnx_type, wrap = ONNX_TYPES[self.contract.memory_dtype], runtime().OrtValue
        for name, ring in zip(self.contract.memory_names, self.rings, strict=True):
            value = wrap.ortvalue_from_numpy_with_onnx_type(ring, onnx_type)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(NEW + name, value)
        _bind_array(binding.bind_input, LENGTHS, self._lengths)
        _bind_array(binding.bind_input, SEEN, self.seen)
        _bind_array(binding.bind_output, NEW + SEEN, self._new_seen)
        return binding


def _bind_array(bind: Callable[..., None], name: str, array: NDArray[Any]) -> None:
    """The runtime uses the array where it lies, so the caller must keep it alive."""
    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
