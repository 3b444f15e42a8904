"""Builds with a planted fault. They run in the builder's process, so this imports no torch."""

import os
import sys
import time
from unittest import mock

from txl_export.bundle.engine import PLAN
from txl_export.engine import builder


def forget_the_plugin(job, progress):
    with mock.patch("txl_export.backends.tensorrt.python_form.register"):
        builder.run_build(job, progress)


def mismatch_the_profile(job, progress):
    from polygraphy.backend.trt import Profile

    add, parse = Profile.add, builder.parse

    def parse_apart(*arguments):
        parsed = parse(*arguments)
        parsed[1].get_input(0).set_dimension_name(0, "rows")  # axes of one name share their limits
        return parsed

    def add_more_rows(profile, name, low, best, high):
        return add(profile, name, low, best, (high[0] + (name == "tokens"), *high[1:]))

    with (
        mock.patch.object(Profile, "add", add_more_rows),
        mock.patch.object(builder, "parse", parse_apart),
    ):
        builder.run_build(job, progress)


def corrupt_the_graph(job, progress):
    graph = builder._graph(None, job).replace(b"Softmax", b"Softmix")
    with mock.patch.object(builder, "_graph", return_value=graph):
        builder.run_build(job, progress)


def abort(job, progress):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("out of tactics", flush=True)
    os.abort()


def write_half_and_wait(job, progress):
    (job.folder / PLAN).write_bytes(b"half")
    progress("waiting", 0, 1)
    time.sleep(60)


def build_twice_as_tensorrt(job, progress):
    """Returns the timing cache that each build loaded."""
    import tensorrt_rtx
    from polygraphy.backend import trt as polygraphy

    sys.modules["tensorrt"] = tensorrt_rtx
    with (
        mock.patch("txl_export.machine.tensorrt._OLDEST_TENSORRT", (1, 0)),
        mock.patch.object(polygraphy, "CreateConfig", wraps=polygraphy.CreateConfig) as create,
    ):
        builder.run_build(job, progress)
        builder.run_build(job, progress)
    return [call.kwargs.get("load_timing_cache") for call in create.call_args_list]
