"""The ahead-of-time form. Only TensorRT on a GPU can build it, so these check what it would be given."""

import ctypes
import subprocess

import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")

from tests.plugin.cases import geometry
from tests.plugin.stand_in_driver import declared_parameters
from txl_export.plugin.aot_form import declared_ptx, standalone_kernel
from txl_export.plugin.geometry import INPUTS, OUTPUTS

SHAPE = geometry(max_length=40, d_head=64, n_heads=3, mem_len=150, clamp_len=60, same_length=True)

# The lean runtime has TensorRT's own `plugin` package and a registry that works without a GPU. It
# has no builder, so plain numbers stand in for the builder's symbolic sizes.
_ON_THE_LEAN_RUNTIME = """
import json, sys
import tensorrt_lean as trt
sys.modules["tensorrt"] = trt
from txl_export.plugin import aot_form

sys.modules["tensorrt_lean.plugin"] = trtp = __import__("tensorrt_lean_bindings.plugin").plugin
aot_form.register(trt)
creator = trt.get_plugin_registry().get_creator("RelativeAttention", "1", "txl")
definition = trtp.op.txl.RelativeAttention

class Size(trt.IDimensionExpr):
    pass
"""


def test_the_ptx_takes_inputs_then_the_length_then_outputs_and_still_assembles(tmp_path):
    kernel = standalone_kernel(SHAPE, 86)
    ptx, pointer = declared_ptx(kernel), ctypes.c_uint64
    names = [name for name, _ in kernel.parameters if name != "unused"]
    assert names == [*INPUTS, "length", *OUTPUTS]
    assert declared_parameters(ptx) == [pointer] * len(INPUTS) + [ctypes.c_int32] + [pointer] * 3
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [
        triton.knobs.nvidia.ptxas.path,
        "--gpu-name=sm_86",
        "kernel.ptx",
        "-o",
        "kernel.cubin",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
