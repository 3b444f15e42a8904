"""Engines that txl-export 1 built, and the keys by which today's engines find their kernels."""

import json
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")

from benchmarks.kernel_cases import small_geometry
from tests.plugin.stand_in_driver import stand_in
from txl_export.bundle.integrity import digest_of
from txl_export.kernels.cuda import routines
from txl_export.kernels.cuda.schedule import Schedule
from txl_export.plugin.python_form import register

# That release's wide kernel, as far as a launch can tell.
BEFORE = "query key value key_ring value_ring positions position_bias lengths seen"
AFTER = "attended new_key_ring new_value_ring unused unused"
PARAMETERS = [
    (n, "int32" if n == "length" else "pointer") for n in f"{BEFORE} length {AFTER}".split()
]
DECLARED = ", ".join(
    ".param .u32 n" if kind == "int32" else ".param .u64 p" for _, kind in PARAMETERS
)
WIDE = {
    "name": "relative_attention", "sm": 86, "cubin": "AAAA", "threads": 128, "shared_bytes": 28_672,
    "ptx": f".entry relative_attention({DECLARED}) .reqntid 128", "parameters": PARAMETERS,
}  # fmt: skip


def test_its_serialized_fields_still_make_a_plugin_that_launches_as_it_did():
    shape = small_geometry(max_length=100, d_head=64, mem_len=150)
    numbers = {name: np.array([value], np.int64) for name, value in shape.to_dict().items()}
    kernels = zlib.compress(json.dumps({"wide": WIDE}).encode())
    fields = [trt.PluginField(k, v, trt.PluginFieldType.INT64) for k, v in numbers.items()]
    fields.append(trt.PluginField("kernels", kernels, trt.PluginFieldType.UNKNOWN))
    creator = register(trt).earlier
    assert trt.get_plugin_registry().get_creator("RelativeAttention", "1", "txl") is creator
    plugin = creator.create_plugin("", trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME)

    launched, inputs = [], [256 * i for i in range(1, 10)]
    with stand_in(multiprocessors=2) as device:
        device.kernels = list(plugin.program.kernels.values())
        device.run_kernel = lambda kernel, grid, values: launched.append((grid, values))
        plugin.on_shape_change([], [])
        descs = [SimpleNamespace(dims=(3, 100))] * 9
        plugin.enqueue(descs, [], inputs, [4096, *inputs[3:5]], 0, 1)
        device.cuStreamSynchronize(1)
    assert launched == [((2, 2, 3), [*inputs, 100, 4096, *inputs[3:5], 0, 0])]


@pytest.mark.parametrize(
    ("precision", "d_head", "tiles"),
    [
        ("fp16", 41, (32, 16, 32)), ("fp16", 64, (64, 16, 64)), ("fp16", 128, (32, 16, 32)),
        ("fp16", 256, (16, 16, 16)), ("fp32", 64, (16, 16, 32)), ("fp32", 128, (16, 16, 16)),
    ],
)  # fmt: skip
def test_the_tiles_that_its_kernels_were_compiled_for(precision, d_head, tiles):
    """Before tuning these, give `first_version` a copy of them."""
    schedule = Schedule.of(small_geometry(precision, d_head=d_head))
    assert (schedule.wide_queries, schedule.narrow_queries, schedule.narrow_keys) == tiles
    assert (schedule.max_splits, schedule.max_split_programs) == (32, 512)


def test_body_engines_that_exist_still_find_their_kernels():
    """A routine that changes needs its old self kept for them."""
    projects = [
        routines.project(8, t, b, gathers=True) for t, b in (("int8", "float32"), ("float32", None))
    ]
    assert (
        digest_of([routine.key for routine in (*routines.SCANS, *projects)])[:12] == "c503d8b9a242"
    )
