"""Compiles kernels for a chip that need not be in this machine."""

import functools
import importlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from txl_export.backends.cuda.kernels import attention
from txl_export.backends.cuda.kernels.binary import Kernel, Program
from txl_export.backends.cuda.kernels.routines import SCALARS, Routine
from txl_export.backends.cuda.kernels.schedule import (
    PLANNED,
    Schedule,
    Variant,
    constants_of,
    tiles_of,
)
from txl_export.bundle.operator import COUNTERS, Geometry

_TRITON_TYPES = {
    "float32": "fp32", "float16": "fp16", "bfloat16": "bf16",
    "int8": "i8", "int32": "i32", "int64": "i64",
}  # fmt: skip
_WARP = 32
_OLD_DRIVER_PTX = 80  # CUDA 12.0; Hopper and later chips need newer instructions


def source_of(variant: Variant) -> Any:
    return attention.merge_splits if variant == "merge" else attention.relative_attention


def options_of(geometry: Geometry, variant: Variant) -> dict[str, int]:
    tiles = tiles_of(geometry, variant)
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}


def compile_program(geometry: Geometry, sm: int) -> Program:
    kernels: dict[str, Kernel] = {kind: compile_kernel(geometry, kind, sm) for kind in PLANNED}
    return Program(geometry.element_type, geometry.slot_bytes, Schedule.of(geometry), kernels)


@functools.cache
def compile_kernel(geometry: Geometry, variant: Variant, sm: int) -> Kernel:
    function, constants = source_of(variant), constants_of(geometry, variant)
    scalars = dict.fromkeys(("length", "n_slots", "splits"), "int32")
    pointers = {name: geometry.dtype for name in function.arg_names if name not in scalars}
    pointers |= {"partials": "float32"} | dict.fromkeys(COUNTERS, "int64")
    aligned = pointers.keys() - COUNTERS  # TensorRT aligns tensors to at least 16 bytes
    return _compile(
        function, pointers, scalars, constants, aligned, options_of(geometry, variant), sm
    )


def function_of(routine: Routine) -> Any:
    module, name = routine.function.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def compile_routine(routine: Routine, sm: int) -> Kernel:
    function, options = function_of(routine), routine.options
    return _compile(
        function, routine.pointers, SCALARS, routine.constants, routine.aligned, options, sm
    )


def _compile(
    function: Any, pointers: Mapping[str, str], scalars: Mapping[str, str],
    constants: Mapping[str, object], aligned: Collection[str], options: dict[str, int], sm: int,
) -> Kernel:  # fmt: skip
    types = {name: _TRITON_TYPES[dtype] for name, dtype in scalars.items()}
    types |= {name: f"*{_TRITON_TYPES[dtype]}" for name, dtype in pointers.items()}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types[name] for name in function.arg_names}
    # Knowing that a pointer is aligned, Triton copies whole vectors.
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(signature)
        if name in aligned and name not in constants
    }
    options = options | ({"ptx_version": _OLD_DRIVER_PTX} if sm < 89 else {})
    source = ASTSource(function, signature, dict(constants), hints)
    with triton.knobs.compilation.scope():
        # Line tables would put the building machine's folder names into every engine.
        triton.knobs.compilation.disable_line_info = True
        compiled = triton.compile(source, GPUTarget("cuda", sm, _WARP), options)
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    assert not metadata.global_scratch_size, "the launcher provides no scratch memory"
    parameters = [
        (name, "pointer" if name in pointers else scalars[name])
        for name in signature
        if name not in constants
    ]
    # Triton appends pointers to scratch memory, which our kernels never read.
    hidden = len(re.findall(rf"\.param .*{metadata.name}_param_\d+,?\n", ptx)) - len(parameters)
    parameters += [("unused", "pointer")] * hidden
    return Kernel(
        name=metadata.name,
        sm=sm,
        cubin=compiled.asm["cubin"],
        ptx=re.sub(r"[ \t]*//.*|^[ \t]+", "", ptx, flags=re.MULTILINE),  # every layer carries it
        threads=metadata.num_warps * _WARP,
        shared_bytes=metadata.shared,
        parameters=tuple(parameters),
    )
