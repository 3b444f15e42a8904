"""Builds with a planted fault. They run in the builder's process, so this imports no torch."""

import os
import re
import sys
import time
from unittest import mock

from txl_export.bundle.weights import Weights
from txl_export.tensorrt import builder, graph
from txl_export.tensorrt.manifest import PLAN


def leave_the_plugin_out(job, progress):
    native = graph.whole_graph(job.source.contract, Weights.of(job.source))
    with mock.patch.object(graph, "whole_graph", return_value=native):
        builder.run_build(job, progress)


def mismatch_the_profile(job, progress):
    from polygraphy.backend.trt import Profile

    add, parse = Profile.add, builder._Build.parse

    def parse_apart(*arguments):
        parsed = parse(*arguments)
        parsed[1].get_input(0).set_dimension_name(0, "rows")  # axes of one name share their limits
        return parsed

    def add_more_rows(profile, name, low, best, high):
        return add(profile, name, low, best, (high[0] + (name == "tokens"), *high[1:]))

    with (
        mock.patch.object(Profile, "add", add_more_rows),
        mock.patch.object(builder._Build, "parse", parse_apart),
    ):
        builder.run_build(job, progress)


def corrupt_the_graph(job, progress):
    sound = graph.whole_graph(job.source.contract, Weights.of(job.source))
    with mock.patch.object(
        graph, "whole_graph", return_value=sound.replace(b"Softmax", b"Softmix")
    ):
        builder.run_build(job, progress)


def list_kernels(job, progress):
    """Builds, and returns for each plan the kernels in the builder's log, and its flags."""
    trt, configuration, plans = builder.load_library(job.target.library), builder._Build.config, []
    log = builder.message_log(trt)

    def record(self, severity, message):
        lines = (line for line in message.splitlines() if ", LayerType: " in line)
        plans[-1]["kernels"] += lines
        if total := re.match(r"Total Weights Memory: (\d+)", message):
            plans[-1]["weights"] = int(total[1])

    def detailed(*arguments):
        def configure(*made):
            config = configuration(*arguments)(*made)
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
            plans[-1]["user_allocation"] = config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            return config

        plans.append({"kernels": []})
        return configure

    with (
        mock.patch.object(type(log), "log", record),
        mock.patch.object(builder._Build, "config", detailed),
    ):
        builder.run_build(job, progress)
    return dict(zip(job.parts, plans, strict=True))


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
        mock.patch("txl_export.tensorrt.libraries.OLDEST_TENSORRT", (1, 0)),
        mock.patch.object(polygraphy, "CreateConfig", wraps=polygraphy.CreateConfig) as create,
    ):
        builder.run_build(job, progress)
        builder.run_build(job, progress)
    return [call.kwargs.get("load_timing_cache") for call in create.call_args_list]
