"""Real engines of tiny models, built once for the whole run."""

import dataclasses
import functools
import shutil
from unittest import mock

import pytest

from tests.bundles import scratch_folder
from tests.gpu.models import bundle_of
from txl_export.optional import installed
from txl_export.tensorrt.manifest import BODY, PLAN, Engine
from txl_export.tensorrt.profiles import BuildProfile
from txl_export.workflows.build import build_engine

needs_rtx = pytest.mark.skipif(
    not all(map(installed, ("tensorrt_rtx", "polygraphy", "triton"))),
    reason="needs TensorRT-RTX, Polygraphy and Triton",
)

# What each engine was built from, by its plan's bytes, for the stand-in that can't read a plan.
ORIGINS = {}


def built(attention="native", model="plain", precision="fp32", sm=86):
    """A bundle and its build's result, both read-only."""
    return _built(attention, model, precision, sm)


@functools.cache
def _built(attention, model, precision, sm):
    bundle = bundle_of(model, precision)
    # Each profile costs a build, so only the first engine has two.
    profile = BuildProfile(
        one_token_profile=(attention, model, precision) == ("native", "plain", "fp32")
    )
    with mock.patch(
        "txl_export.tensorrt.target.find_gpu", return_value=None
    ):  # nor a simulated one
        result = build_engine(bundle, scratch_folder(), attention=attention, sm=sm, profile=profile)
    for name in (PLAN, BODY):
        ORIGINS[result.engine.files[name].read_bytes()] = bundle, result.engine, name == PLAN
    return bundle, result


def copy_of(engine, folder, **changes):
    """The same plan, with other claims in its manifest."""
    shutil.copytree(engine.folder, folder, dirs_exist_ok=True)
    return Engine.seal(folder, dataclasses.replace(engine.manifest, **changes))
