"""The plugin in `tensorrt.plugin`'s ahead-of-time form, whose engines run without Python.

TensorRT launches the kernel itself: once for each layer, with no workspace, so keys aren't split.
"""

# `tensorrt.plugin` reads the annotations below at run time, so they must not be postponed.
# mypy: disable-error-code="valid-type, attr-defined"

import functools
import importlib
import re
from typing import Any, Tuple, Union  # noqa: UP035

from txl_export.backends.cuda.kernels.binary import Kernel
from txl_export.backends.cuda.kernels.compiler import compile_kernel
from txl_export.backends.cuda.kernels.schedule import tiles_of
from txl_export.backends.cuda.launcher import DEFAULT_SHARED_BYTES
from txl_export.bundle.operator import NAME, NAMESPACE, Geometry
from txl_export.errors import UnavailableError


@functools.cache
def register(trt: Any) -> None:
    """Only a build needs this. It takes the place of `python_form.register`."""
    trtp: Any = importlib.import_module(f"{trt.__name__}.plugin")
    Desc = trtp.TensorDesc

    @trtp.register(f"{NAMESPACE}::{NAME}")
    def describe(
        query: Desc, key: Desc, value: Desc, key_ring: Desc, value_ring: Desc,
        positions: Desc, position_bias: Desc, lengths: Desc, seen: Desc, slots: Desc,
        element_type: int, heads: int, d_head: int, capacity: int, mem_len: int,
        window: int, clamp: int, zero_start: int, sm: int,
    ) -> Tuple[Desc, Desc, Desc]:  # fmt: skip  # noqa: UP006
        return query.like(), key_ring.aliased(), value_ring.aliased()

    @trtp.aot_impl(f"{NAMESPACE}::{NAME}")
    def implement(
        query: Desc, key: Desc, value: Desc, key_ring: Desc, value_ring: Desc,
        positions: Desc, position_bias: Desc, lengths: Desc, seen: Desc, slots: Desc,
        element_type: int, heads: int, d_head: int, capacity: int, mem_len: int,
        window: int, clamp: int, zero_start: int, sm: int,
        outputs: Tuple[Desc], tactic: int,  # noqa: UP006
    ) -> Tuple[Union[str, bytes], Union[str, bytes], trtp.KernelLaunchParams, trtp.SymExprs]:  # fmt: skip  # noqa: UP006, UP007
        geometry = Geometry(
            element_type, heads, d_head, capacity, mem_len, window, clamp, zero_start
        )
        kernel = standalone_kernel(geometry, sm)
        batch, length = query.shape_expr[0], query.shape_expr[1]
        launch = trtp.KernelLaunchParams()
        launch.grid_x = trtp.cdiv(length, tiles_of(geometry, "alone").queries)
        launch.grid_y, launch.grid_z = heads, batch
        launch.block_x, launch.shared_mem = kernel.threads, kernel.shared_bytes
        sizes = length, key_ring.shape_expr[0]
        scalars = trtp.SymIntExprs.from_tuple([trtp.SymInt32(size) for size in sizes])
        return kernel.name.encode(), declared_ptx(kernel).encode(), launch, scalars


def standalone_kernel(geometry: Geometry, sm: int) -> Kernel:
    kernel = compile_kernel(geometry, "alone", sm)
    if kernel.shared_bytes > DEFAULT_SHARED_BYTES:
        raise UnavailableError(
            f"this kernel needs {kernel.shared_bytes:,} bytes of shared memory, more than TensorRT "
            "is known to give an ahead-of-time plugin; build without --aot"
        )
    return kernel


def declared_ptx(kernel: Kernel) -> str:
    """TensorRT passes inputs, scalars and outputs, so Triton's unused parameters have to go."""
    ptx = kernel.ptx
    for index, (name, _) in enumerate(kernel.parameters):
        if name == "unused":
            ptx = re.sub(rf",\s*\.param [^,()]*{kernel.name}_param_{index}\b", "", ptx)
    return ptx
