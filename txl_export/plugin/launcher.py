"""Launches compiled kernels through the CUDA driver, with neither torch nor Triton."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from txl_export.errors import UnavailableError
from txl_export.plugin import cuda
from txl_export.plugin.binary import Kernel
from txl_export.plugin.geometry import ALIASES, Geometry
from txl_export.plugin.schedule import plan

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask for more

_C_TYPES = {"pointer": ctypes.c_void_p, "int32": ctypes.c_int32}


class Launcher:
    """Making one loads the kernels. After that, `enqueue` neither allocates nor waits."""

    def __init__(self, geometry: Geometry, kernels: Mapping[str, Kernel]) -> None:
        gpu = cuda.require_gpu()
        gpu.activate()
        self._geometry, self._kernels, self._multiprocessors = (
            geometry,
            kernels,
            gpu.multiprocessors,
        )
        self._functions = {variant: _load(kernel, gpu) for variant, kernel in kernels.items()}

    def enqueue(
        self, pointers: Mapping[str, int], batch: int, length: int, workspace: int, stream: int
    ) -> None:
        """`pointers` has the device address of each of the operator's inputs and outputs."""
        for output, source in ALIASES.items():
            # The kernel writes only the new slots, so a ring that isn't shared needs the rest.
            if pointers[output] != pointers[source]:
                n_bytes = self._geometry.ring_bytes(batch)
                cuda.call("cuMemcpyDtoDAsync", pointers[output], pointers[source], n_bytes, stream)
        for launch in plan(self._geometry, batch, length, self._multiprocessors):
            kernel = self._kernels[launch.variant]
            known = {"length": length, "splits": launch.splits, "partials": workspace, "unused": 0}
            known |= pointers
            values = [_C_TYPES[kind](known[name]) for name, kind in kernel.parameters]
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            cuda.call(
                "cuLaunchKernel", self._functions[launch.variant], *launch.grid,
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
