"""The ahead-of-time form. Only TensorRT on a GPU can build it, so these check what it would be given."""

import ctypes
import json
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.kernel_cases import small_geometry
from tests.install.prerequisites import missing
from tests.plugin.stand_in_driver import declared_parameters
from txl_export.bundle.operator import INPUTS, OUTPUTS
from txl_export.optional import installed
from txl_export.tensorrt.aot_form import declared_ptx, standalone_kernel

SHAPE = small_geometry(
    max_length=40, d_head=64, n_heads=3, mem_len=150, clamp_len=60, same_length=True
)

# The lean runtime has TensorRT's own `plugin` package and a registry that works without a GPU. It
# has no builder, so plain numbers stand in for the builder's symbolic sizes.
_ON_THE_LEAN_RUNTIME = """
import json, sys
from types import SimpleNamespace
import tensorrt_lean as trt
sys.modules["tensorrt"] = trt
trt.TensorFormat = trt.ITensor = object  # only named in annotations
import tensorrt_lean.plugin as trtp
from txl_export.tensorrt import aot_form

aot_form.register(trt)
creator = trt.get_plugin_registry().get_creator("RelativeAttention", "1", "txl")
definition, attributes = trtp.op.txl.RelativeAttention, json.loads(sys.argv[1])
values = [attributes[field.name] for field in creator.field_names]
inputs = [trtp.TensorDesc(trtp.ShapeExprs(4, True), trt.float16) for _ in range(10)]
outputs = definition.register_func(*inputs, *values)

trtp.KernelLaunchParams, trtp.SymInt32, trtp.cdiv = SimpleNamespace, int, lambda a, b: -(-a // b)
trtp.SymIntExprs = SimpleNamespace(from_tuple=list)
query, ring = SimpleNamespace(shape_expr=(5, 33)), SimpleNamespace(shape_expr=(7,))
name, ptx, launch, scalars = definition.aot_impl_func(query, *inputs[1:3], ring, *inputs[4:], *values, outputs, 0)
aliases = [output.get_aliased() and inputs.index(output.get_aliased()) for output in outputs]
print(json.dumps([definition.input_tensor_names, aliases, name.decode(), vars(launch), scalars]))
"""


def test_tensorrts_plugin_package_accepts_it_and_the_launch_covers_the_segment():
    if not installed("tensorrt_lean"):
        missing("tensorrt-lean-cu13 is not installed")
    attributes = json.dumps(SHAPE.to_dict() | {"sm": 86})
    printed = subprocess.check_output([sys.executable, "-c", _ON_THE_LEAN_RUNTIME, attributes])
    inputs, aliases, name, launch, scalars = json.loads(printed.splitlines()[-1])
    kernel = standalone_kernel(SHAPE, 86)
    assert (inputs, aliases, name, scalars) == (list(INPUTS), [None, 3, 4], kernel.name, [33, 7])
    block = {"block_x": kernel.threads, "shared_mem": kernel.shared_bytes}
    assert launch == {"grid_x": 3, "grid_y": SHAPE.heads, "grid_z": 5} | block


def test_the_ptx_takes_inputs_then_the_sizes_then_outputs_and_still_assembles(tmp_path):
    kernel = standalone_kernel(SHAPE, 86)
    ptx, pointer = declared_ptx(kernel), ctypes.c_uint64
    names = [name for name, _ in kernel.parameters if name != "unused"]
    assert names == [*INPUTS, "length", "n_slots", *OUTPUTS]
    assert (
        declared_parameters(ptx) == [pointer] * len(INPUTS) + [ctypes.c_int32] * 2 + [pointer] * 3
    )
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [
        triton.knobs.nvidia.ptxas.path,
        "--gpu-name=sm_86",
        "kernel.ptx",
        "-o",
        "kernel.cubin",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
