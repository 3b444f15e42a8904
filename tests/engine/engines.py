"""Real engines of tiny models, built once for the whole run."""

import dataclasses
import functools
import shutil
from unittest import mock

import pytest

from tests.bundles import scratch_folder, tiny_bundle
from txl_export.optional import installed
from txl_export.tensorrt.manifest import BODY, PLAN, Engine
from txl_export.tensorrt.profiles import BuildProfile
from txl_export.workflows.build import build_engine

needs_rtx = pytest.mark.skipif(
    not all(map(installed, ("tensorrt_rtx", "polygraphy", "triton"))),
    reason="needs TensorRT-RTX, Polygraphy and Triton",
)

# Tables that are large enough to be quantized, and sizes that TensorRT wants padded.
QUANTIZED = {"vocab_size": 2100, "cutoffs": (1025,), "n_layers": 1, "d_inner": 70}

# What each engine was built from, by its plan's bytes, for the stand-in that can't read a plan.
ORIGINS = {}


def built(attention="native", parts="all", **options):
    """A bundle and its build's result, both read-only. `options` are `tiny_bundle`'s."""
    return _built(tiny_bundle(**options)[0], attention, parts, bool(options))


@functools.cache
def _built(bundle, attention, parts, one_profile):
    profile = BuildProfile(one_token_profile=not one_profile)  # each profile costs a build
    with mock.patch(
        "txl_export.tensorrt.target.find_gpu", return_value=None
    ):  # not even a stand-in
        result = build_engine(
            bundle, scratch_folder(), attention=attention, sm=86, parts=parts, profile=profile
        )
    for name in {PLAN, BODY} & result.engine.files.keys():
        ORIGINS[result.engine.files[name].read_bytes()] = bundle, result.engine, name == PLAN
    return bundle, result


def copy_of(engine, folder, **changes):
    """The same plan, with other claims in its manifest."""
    shutil.copytree(engine.folder, folder, dirs_exist_ok=True)
    return Engine.seal(folder, dataclasses.replace(engine.manifest, **changes))
