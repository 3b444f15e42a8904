"""Tensors packed into one allocation, so that a group of them crosses the bus in one copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.contract import TensorSpec
from txl_export.machine import cuda

_ALIGNMENT = 256  # TensorRT's requirement for each tensor


def storage_of(spec: TensorSpec) -> np.dtype[Any]:
    return np.dtype("uint16" if spec.dtype == "bfloat16" else spec.dtype)


class DeviceBlock:
    """Room for each tensor at this batch size and any length up to `max_length`."""

    def __init__(self, specs: Sequence[TensorSpec], batch: int, max_length: int) -> None:
        self.specs, self.batch = {spec.name: spec for spec in specs}, batch
        self.offsets, self.n_bytes = {}, 0
        for spec in specs:
            self.offsets[spec.name] = self.n_bytes
            self.n_bytes += -(-self.bytes_of(spec.name, max_length) // _ALIGNMENT) * _ALIGNMENT
        self.buffer = cuda.DeviceBuffer(self.n_bytes)
        self.pointers = {name: self.buffer.pointer + at for name, at in self.offsets.items()}

    def bytes_of(self, name: str, length: int) -> int:
        spec = self.specs[name]
        return math.prod(spec.sized(self.batch, length)) * storage_of(spec).itemsize


class StagedBlock(DeviceBlock):
    """With a twin in pinned host memory. Put the largest tensor last: a copy ends where it does."""

    def __init__(self, specs: Sequence[TensorSpec], batch: int, max_length: int) -> None:
        super().__init__(specs, batch, max_length)
        self._host, self._last = cuda.pinned_bytes(self.n_bytes), specs[-1].name
        self._views: dict[tuple[str, int], NDArray[Any]] = {}

    def host(self, name: str, length: int) -> NDArray[Any]:
        if (name, length) not in self._views:
            spec, start = self.specs[name], self.offsets[name]
            raw = self._host[start : start + self.bytes_of(name, length)]
            self._views[name, length] = raw.view(storage_of(spec)).reshape(
                spec.sized(self.batch, length)
            )
        return self._views[name, length]

    def upload(self, stream: cuda.Stream, length: int) -> None:
        stream.upload(self.buffer.pointer, self._used(length))

    def download(self, stream: cuda.Stream, length: int) -> None:
        stream.download(self._used(length), self.buffer.pointer)

    def _used(self, length: int) -> NDArray[np.uint8]:
        return self._host[: self.offsets[self._last] + self.bytes_of(self._last, length)]
