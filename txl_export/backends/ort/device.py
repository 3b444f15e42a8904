"""Arrays on ONNX Runtime's GPU. It has no calls for their parts, so two one-node graphs serve."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.ort.session import open_session, runtime

CUDA = ("CUDAExecutionProvider", {"use_tf32": "0"})  # fp32 means fp32
DEVICE = "cuda"

# As bytes, because a server that runs a bundle need not have the onnx package.
COPY = bytes.fromhex(  # (uint8[n] x) => (uint8[n] y) { y = Identity(x) }
    "08083a3b0a120a017812017922084964656e746974793a001201675a100a0178120b0a09080212050a0312016e62"
    "100a0179120b0a09080212050a0312016e42040a001012"
)
GATHER = bytes.fromhex(  # (float[n, w] x, int64[k] rows) => (float[k, w] y) { y = Gather(x, rows) }
    "08083a5e0a160a01780a04726f777312017922064761746865723a001201675a150a017812100a0e0801120a0a03"
    "12016e0a031201775a130a04726f7773120b0a09080712050a0312016b62150a017912100a0e0801120a0a031201"
    "6b0a0312017742040a001012"
)


@dataclass(frozen=True)
class DeviceArray:
    owner: Any  # the OrtValue that keeps the memory
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> DeviceArray:
        """A view."""
        pointer = self.pointer + start * self.nbytes // self.shape[0]
        return DeviceArray(self.owner, pointer, (stop - start, *self.shape[1:]), self.dtype)

    def reshape(self, *shape: int) -> DeviceArray:
        return DeviceArray(self.owner, self.pointer, shape, self.dtype)


Array = DeviceArray | NDArray[Any]


class Device:
    def __init__(self) -> None:
        self._copy, self._gather = (open_session(graph, 1, [CUDA]) for graph in (COPY, GATHER))

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        try:
            value = runtime().OrtValue.ortvalue_from_shape_and_type(
                shape, np.dtype(dtype), DEVICE, 0
            )
        except RuntimeError as error:
            raise MemoryError from error
        return DeviceArray(value, value.data_ptr(), shape, np.dtype(dtype))

    def copy(self, source: Array, target: Array) -> None:
        _run(self._copy, self._copy.io_binding(), {"x": _bytes(source)}, {"y": _bytes(target)})

    def download(self, source: DeviceArray) -> NDArray[Any]:
        array = np.empty(source.shape, source.dtype)
        self.copy(source, array)
        return array

    def gather(self, source: DeviceArray, rows: NDArray[np.int64]) -> DeviceArray:
        return self.compute(self._gather, {"x": source, "rows": np.ascontiguousarray(rows)}, "y")

    def compute(
        self, session: Any, inputs: Mapping[str, Array], output: str,
        also: Mapping[str, Array] | None = None,
    ) -> DeviceArray:  # fmt: skip
        """The float32 `output`, in new device memory. Those in `also` are written where they lie."""
        binding = session.io_binding()
        binding.bind_output(output, DEVICE)
        _run(session, binding, inputs, also or {})
        value = binding.get_outputs()[0]
        return DeviceArray(value, value.data_ptr(), tuple(value.shape()), np.dtype(np.float32))


def _run(
    session: Any, binding: Any, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    for arrays, bind in (inputs, binding.bind_input), (outputs, binding.bind_output):
        for name, array in arrays.items():
            if isinstance(array, DeviceArray):
                bind(name, DEVICE, 0, array.dtype, array.shape, array.pointer)
            else:
                assert array.flags.c_contiguous
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)  # it returns when the device has finished


def _bytes(array: Array) -> Array:
    if isinstance(array, DeviceArray):
        return DeviceArray(array.owner, array.pointer, (array.nbytes,), np.dtype(np.uint8))
    return array.reshape(-1).view(np.uint8)
