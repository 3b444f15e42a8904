"""Real engines of tiny models, built once for the whole run."""

import dataclasses
import functools
import shutil
from unittest import mock

import pytest

from tests.bundles import scratch_folder, tiny_bundle
from txl_export.bundle.engine import Engine
from txl_export.engine import build_engine
from txl_export.optional import installed

needs_rtx = pytest.mark.skipif(
    not all(map(installed, ("tensorrt_rtx", "polygraphy", "triton"))),
    reason="needs TensorRT-RTX, Polygraphy and Triton",
)

# What each engine was built from, by its plan's bytes, for the stand-in that can't read a plan.
ORIGINS = {}


def built(attention="native", **options):
    """A bundle and its build's result, both read-only. `options` are `tiny_bundle`'s."""
    return _built(tiny_bundle(**options)[0], attention)


@functools.cache
def _built(bundle, attention):
    with mock.patch("txl_export.engine.target.find_gpu", return_value=None):  # not even a stand-in
        result = build_engine(bundle, scratch_folder(), attention=attention, sm=86)
    ORIGINS[result.engine.file.read_bytes()] = bundle, result.engine
    return bundle, result


def copy_of(engine, folder, **changes):
    """The same plan, with other claims in its manifest."""
    shutil.copytree(engine.folder, folder, dirs_exist_ok=True)
    return Engine.seal(folder, dataclasses.replace(engine.manifest, **changes))
