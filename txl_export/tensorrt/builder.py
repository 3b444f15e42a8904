"""One build, through Polygraphy, for TensorRT 10.3 to 11 and TensorRT-RTX. It runs in a child."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export.backends.cuda.compiler import AMPERE, compile_kernel, pack_kernels
from txl_export.backends.cuda.head import head_kernels
from txl_export.backends.cuda.pool import remember_spec
from txl_export.bundle import Bundle, files
from txl_export.bundle.contract import TensorSpec
from txl_export.bundle.weights import Weights
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.progress import StageProgress
from txl_export.tensorrt.libraries import RTX, TITLES, load_library, message_log, new_network
from txl_export.tensorrt.manifest import (
    BODY,
    KERNELS,
    PLAN,
    PLUGIN_LIBRARY,
    BodyLayout,
    Engine,
    EngineManifest,
    Shapes,
    sized,
    whole_io,
)
from txl_export.tensorrt.plugin import load_plugin_library, register
from txl_export.tensorrt.profiles import MAX_ELEMENTS, BuildProfile
from txl_export.tensorrt.target import Target

# TensorRT only warns that a profile's shapes don't fit the graph, and builds an engine anyway.
_UNSOUND_PROFILE = "not self-consistent"


@dataclass(frozen=True)
class BuildJob:
    bundle: Bundle
    folder: Path
    target: Target
    attention: str
    profile: BuildProfile
    timing_cache: Path | None
    parts: tuple[str, ...] = ("whole",)
    plugin_library: Path | None = None
    in_place: bool = True


def run_build(job: BuildJob, progress: StageProgress) -> None:
    """Writes an engine folder, marked as not verified."""
    from txl_export.tensorrt.graph import PluginOptions, body_graph, whole_graph

    trt, bundle, contract = load_library(job.target.library), job.bundle, job.bundle.contract
    shapes, sm = job.profile.shapes(contract, whole="whole" in job.parts), job.target.sm or AMPERE
    weights, plugin, max_streams = Weights.of(bundle), None, None
    if job.attention == "plugin":
        plugin = PluginOptions(sm, job.in_place)
        load_plugin_library(trt, job.plugin_library) if job.plugin_library else register(trt)
    inputs, outputs = whole_io(contract) if "whole" in job.parts else ([], [])
    progress("parsing", 0, 1)
    if inputs:
        graph, profiles = whole_graph(contract, weights, plugin), _profiles(inputs, shapes, 1)
        (job.folder / PLAN).write_bytes(_build(trt, job, graph, profiles, progress))
    if "body" in job.parts:
        layout = BodyLayout(contract, weights, job.attention)
        if layout.has_slots:
            ring = math.prod(contract.memory_shape(layout.capacity))
            max_streams = min(job.profile.streams, MAX_ELEMENTS // ring)
        graph = body_graph(contract, weights, layout, plugin)
        profiles = _profiles(layout.inputs, shapes, max_streams or 1)
        (job.folder / BODY).write_bytes(_build(trt, job, graph, profiles, progress))
        progress("compiling the head", 0, 1)
        own, specs = layout.contract, list(head_kernels(contract).values())
        specs += [remember_spec(own, layout.capacity, own.memory_dtype, False)] * (
            not layout.has_slots
        )
        kernels = {repr(spec): compile_kernel(spec, sm) for spec in specs}
        (job.folder / KERNELS).write_bytes(pack_kernels(kernels))
    if job.plugin_library:
        shutil.copyfile(job.plugin_library, job.folder / PLUGIN_LIBRARY)
    manifest = EngineManifest(
        graph_id=bundle.graph_id,
        precision=contract.precision,
        attention=job.attention,
        plugin_layers=_plugin_layers(job),
        needs_python=job.attention == "plugin" and not job.plugin_library,
        library=job.target.library,
        library_version=trt.__version__,
        sm=job.target.sm,
        profiles=shapes,
        inputs=inputs,
        outputs=outputs,
        verified=False,
        verification="not verified: it was built without its GPU",
        body="body" in job.parts,
        max_streams=max_streams,
        plugin_library=job.plugin_library is not None,
        aliased=bool(plugin and job.in_place and contract.states) and contract.memory == "kv",
    )
    Engine.seal(job.folder, manifest)


def _build(
    trt: Any, job: BuildJob, graph: bytes, profiles: list[Any], progress: StageProgress
) -> Any:
    from polygraphy.backend.trt import engine_bytes_from_network
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    log, title = message_log(trt), f"{TITLES[job.target.library]} {trt.__version__}"
    create_config = _configuration(trt, job, profiles, progress)
    builder, network, parser = parse(trt, job.bundle, graph)
    count_plugins(trt, network, _plugin_layers(job))
    cache = str(job.timing_cache) if job.timing_cache else None
    try:
        plan = engine_bytes_from_network(
            (builder, network, parser), create_config, save_timing_cache=cache
        )
    except PolygraphyException as error:
        raise UnavailableError(
            f"{title} can't build this {job.bundle.contract.precision} graph with {job.attention} attention "
            f"({log.reason()}); try another precision or attention, or a smaller --max-batch"
        ) from error
    if unsound := next((warning for warning in log.warnings if _UNSOUND_PROFILE in warning), None):
        raise InputError(f"the profile doesn't fit the graph ({unsound[:300]}); lower its sizes")
    return plan


def _plugin_layers(job: BuildJob) -> int:
    return job.bundle.contract.config.n_layers * (job.attention == "plugin")


def parse(trt: Any, bundle: Bundle, graph: bytes) -> tuple[Any, Any, Any]:
    """Polygraphy's loaders can't parse a graph in memory whose weights are in a file."""
    log, (builder, network) = message_log(trt), new_network(trt)
    parser = trt.OnnxParser(network, log)
    if not parser.parse(graph, str(bundle.path(files.WEIGHTS).resolve())):
        reason = " ".join(parser.get_error(0).desc().split()) if parser.num_errors else log.reason()
        raise UnavailableError(
            f"TensorRT {trt.__version__} can't parse this {bundle.contract.precision} graph "
            f"({reason[:400]}); upgrade it, or export with another precision"
        )
    return builder, network, parser


def count_plugins(trt: Any, network: Any, expected: int) -> None:
    layers = (network.get_layer(index) for index in range(network.num_layers))
    found = sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers)
    if found != expected:
        raise CheckError(
            f"TensorRT made {found} plugin layers, not {expected}, so it "
            "replaced our attention; give --attention native, or upgrade TensorRT"
        )


def _profiles(inputs: list[TensorSpec], shapes: list[Shapes], streams: int) -> list[Any]:
    from polygraphy.backend.trt import Profile

    profiles = [Profile() for _ in shapes]
    for profile, sizes in zip(profiles, shapes, strict=True):
        for spec in inputs:
            best = sized(spec, sizes.opt_batch, sizes.opt_length, sizes.opt_batch)
            most = sized(spec, sizes.max_batch, sizes.max_length, streams)
            profile.add(spec.name, sized(spec, 1, 1, 1), best, most)
    return profiles


def _configuration(trt: Any, job: BuildJob, profiles: list[Any], progress: StageProgress) -> Any:
    from polygraphy.backend.trt import CreateConfig

    options: dict[str, Any] = {
        "profiles": profiles,
        "progress_monitor": _monitor(trt, progress),
        "builder_optimization_level": job.profile.optimization_level,
        "profiling_verbosity": trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
    }
    if job.timing_cache and job.timing_cache.exists():
        options["load_timing_cache"] = str(job.timing_cache)
    if job.profile.workspace_mib:
        options["memory_pool_limits"] = {
            trt.MemoryPoolType.WORKSPACE: job.profile.workspace_mib << 20
        }

    if job.target.library == RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        create = CreateConfigRTX(**options, **_rtx_chips(job.target))
    else:
        create = CreateConfig(**options)

    def configure(builder: Any, network: Any) -> Any:
        config = create(builder, network)
        config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32
        if job.target.library == RTX:  # or it may allocate in a step, which can't be captured
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        # Polygraphy's own option would turn off the preview features that are on by default.
        config.set_preview_feature(
            trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, job.attention == "plugin"
        )
        return config

    return configure


def _rtx_chips(target: Target) -> dict[str, Any]:
    if target.gpu or target.sm is None:
        return {"use_gpu": bool(target.gpu)}
    return {"compute_capabilities": [divmod(target.sm, 10)]}


def _monitor(trt: Any, progress: StageProgress) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self._steps[phase] = steps
            progress(phase, 0, steps)

        def step_complete(self, phase: str, step: int) -> bool:
            progress(phase, step + 1, self._steps.get(phase, step + 1))
            return True

        def phase_finish(self, phase: str) -> None:
            self._steps.pop(phase, None)

    return Monitor()
