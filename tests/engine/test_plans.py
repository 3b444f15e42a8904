"""What TensorRT-RTX would run on each step, read from the log of a real build."""

import functools
import math
import re

import pytest

from tests.bundles import scratch_folder
from tests.engine import children
from tests.engine.engines import needs_rtx
from tests.gpu.models import bundle_of, cases
from txl_export.tensorrt.builder import BuildJob
from txl_export.tensorrt.libraries import run_isolated
from txl_export.tensorrt.profiles import BuildProfile
from txl_export.tensorrt.target import Target

pytestmark = needs_rtx

TABLE = 9000 * 128  # elements, which are nine tenths of this model's weights
BUILDS = cases([("int8", "native")], [("fp16", "native"), ("int8", "plugin")])


@functools.cache
def plans(precision, attention):
    bundle = bundle_of("wide", precision)
    target, profile = Target("tensorrt_rtx", 86, None), BuildProfile(one_token_profile=False)
    job = BuildJob(bundle, scratch_folder(), target, attention, profile, None, ("whole", "body"))
    return run_isolated("tensorrt_rtx", children.list_kernels, job, progress=lambda *stage: None)


def tensors(kernel, side):
    """The fixed axes and the type of each of a kernel's inputs, constants or outputs."""
    listed = re.search(rf"{side}: \[(.*?)\], (Constants|Outputs|TacticName|ParameterType)", kernel)
    found = re.findall(r"Dimensions: \[(.*?)\].*?Datatype: (\w+)", listed[1] if listed else "")
    return [
        ([int(n) for n in axes.split(",") if n not in ("", "-1")], kind) for axes, kind in found
    ]


def ring_copies(plan):
    """However its axes are arranged or padded, only a ring has a head's width and 19 to 24 positions."""
    written = (t for k in plan["kernels"] if "PluginV3" not in k for t in tensors(k, "Outputs"))
    return sum(64 in axes and any(19 <= n <= 24 for n in axes) for axes, _ in written)


@pytest.mark.parametrize(("precision", "attention"), BUILDS)
def test_only_the_whole_engine_with_native_attention_copies_a_ring(precision, attention):
    copies = {part: ring_copies(plan) > 0 for part, plan in plans(precision, attention).items()}
    assert copies == {"whole": attention == "native", "body": False}


@pytest.mark.parametrize(("precision", "attention"), BUILDS)
def test_a_tied_table_is_never_in_a_body_and_in_fp16_once_in_the_whole_engine(precision, attention):
    assert plans(precision, attention)["body"]["weights"] < TABLE / 3
    if precision == "fp16":
        assert 2 * TABLE < plans(precision, attention)["whole"]["weights"] < 2.5 * TABLE


@pytest.mark.parametrize(
    ("precision", "attention"),
    cases([("int8", "native")], [("int8", "plugin"), ("int4", "native")]),
)
@pytest.mark.parametrize("part", ["whole", "body"])
def test_quantized_products_take_fp16_and_no_weights_are_dequantized_whole(
    precision, attention, part
):
    kernels = plans(precision, attention)[part]["kernels"]
    products = [k for k in kernels if "Fc" in k.split(",")[0] and "Datatype: Int" in k]
    assert len(products) >= 4 + (part == "whole")  # the layer's, and the head's
    assert {kind for k in products for _, kind in tensors(k, "Inputs")} == {"Half"}
    largest = max(math.prod(axes) for k in kernels for axes, _ in tensors(k, "Outputs"))
    assert largest < 128 * 128  # the smallest matrix


def test_the_engine_never_allocates_by_itself():
    assert all(plan["user_allocation"] for plan in plans("int8", "native").values())
