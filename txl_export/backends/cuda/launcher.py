"""Launches compiled kernels through the CUDA driver, with neither torch nor Triton."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from txl_export.backends.cuda import driver as cuda
from txl_export.backends.cuda.kernels.binary import Kernel, Program
from txl_export.bundle.operator import ALIASES
from txl_export.errors import UnavailableError

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask for more

_C_TYPES = {"pointer": ctypes.c_void_p, "int32": ctypes.c_int32, "float32": ctypes.c_float}


class Launcher:
    """The operator. Making one loads the kernels; after that, `enqueue` neither allocates nor waits."""

    def __init__(self, program: Program) -> None:
        self._program, self._multiprocessors = program, cuda.require_gpu().multiprocessors
        self._kernels = {
            variant: LoadedKernel(kernel) for variant, kernel in program.kernels.items()
        }

    def enqueue(
        self, pointers: Mapping[str, int], batch: int, length: int, n_slots: int,
        workspace: int, stream: int,
    ) -> None:  # fmt: skip
        """`pointers` has the device address of each of the operator's inputs and outputs."""
        for output, source in ALIASES.items():
            # The kernel writes only the new states, so a ring that isn't shared needs the rest.
            if pointers[output] != pointers[source]:
                n_bytes = n_slots * self._program.slot_bytes
                cuda.call("cuMemcpyDtoDAsync", pointers[output], pointers[source], n_bytes, stream)
        known = {**pointers, "length": length, "n_slots": n_slots, "partials": workspace}
        for launch in self._program.schedule.plan(batch, length, self._multiprocessors):
            self._kernels[launch.variant].launch(
                launch.grid, known | {"splits": launch.splits}, stream
            )


class LoadedKernel:
    def __init__(self, kernel: Kernel) -> None:
        gpu = cuda.require_gpu()
        gpu.activate()
        self._kernel, self._function = kernel, _load(kernel, gpu)

    def launch(self, grid: tuple[int, int, int], arguments: Mapping[str, Any], stream: int) -> None:
        kernel = self._kernel
        values = [
            _C_TYPES[kind](0 if name == "unused" else arguments[name])
            for name, kind in kernel.parameters
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        cuda.call(
            "cuLaunchKernel", self._function, *grid,
            kernel.threads, 1, 1, kernel.shared_bytes, stream, ctypes.addressof(addresses), 0,
        )  # fmt: skip


@functools.cache
def _load(kernel: Kernel, gpu: cuda.Gpu) -> Any:
    """Once for each process, however many layers and contexts use the kernel."""
    try:
        module = cuda.call("cuModuleLoadData", kernel.cubin)
    except UnavailableError:  # a later chip or an older driver: it compiles the same code itself
        module = cuda.call("cuModuleLoadData", kernel.ptx.encode() + b"\0")
    function = cuda.call("cuModuleGetFunction", module, kernel.name.encode())
    if kernel.shared_bytes > DEFAULT_SHARED_BYTES:
        limit = cuda.driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cuda.call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
    return function
