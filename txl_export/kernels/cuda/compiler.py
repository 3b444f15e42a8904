"""Compiles the kernel for a chip that need not be in this machine."""

import functools
import re
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from txl_export.kernels.cuda import attention
from txl_export.kernels.cuda.binary import Kernel, Program
from txl_export.kernels.cuda.schedule import PLANNED, Schedule, Variant, constants_of, tiles_of
from txl_export.kernels.geometry import COUNTERS, Geometry

_ELEMENTS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}
_TYPES = {"partials": "*fp32"} | dict.fromkeys(("length", "n_slots", "splits"), "i32")
_TYPES |= dict.fromkeys(COUNTERS, "*i64")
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
    signature = {
        name: "constexpr" if name in constants else _TYPES.get(name, _ELEMENTS[geometry.dtype])
        for name in function.arg_names
    }
    # TensorRT aligns tensors to at least 16 bytes. Knowing that, Triton copies whole vectors.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") and name not in COUNTERS
    }
    options = options_of(geometry, variant) | ({"ptx_version": _OLD_DRIVER_PTX} if sm < 89 else {})
    source = ASTSource(function, signature, constants, aligned)
    with triton.knobs.compilation.scope():
        # Line tables would put the building machine's folder names into every engine.
        triton.knobs.compilation.disable_line_info = True
        compiled = triton.compile(source, GPUTarget("cuda", sm, _WARP), options)
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    assert not metadata.global_scratch_size, "the launcher provides no scratch memory"
    parameters = [
        (name, "int32" if kind == "i32" else "pointer")
        for name, kind in signature.items()
        if kind != "constexpr"
    ]
    # Triton appends pointers to scratch memory, which this kernel never reads.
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
