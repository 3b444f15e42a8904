"""One build, through Polygraphy, for TensorRT 10.3 to 11 and TensorRT-RTX. It runs in a child."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txl_export.bundle import Bundle, files
from txl_export.bundle.contract import TensorSpec
from txl_export.bundle.operator import OLDEST_SM
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.progress import StageProgress
from txl_export.tensorrt.body import compiled_routines, describe_body
from txl_export.tensorrt.libraries import RTX, TITLES, load_library, message_log, release_of
from txl_export.tensorrt.manifest import (
    BODY,
    KERNELS,
    PLAN,
    PLUGIN_LIBRARY,
    Engine,
    EngineManifest,
    Shapes,
    engine_io,
    sized,
)
from txl_export.tensorrt.plugin_library import load_plugin_library
from txl_export.tensorrt.profiles import BuildProfile
from txl_export.tensorrt.target import Target

if TYPE_CHECKING:
    from txl_export.tensorrt.fusion import Fusion

# TensorRT only warns that a profile's shapes don't fit the graph, and builds an engine anyway.
_UNSOUND_PROFILE = "not self-consistent"


@dataclass(frozen=True)
class BuildJob:
    bundle: Bundle
    folder: Path
    target: Target
    attention: str
    aot: bool
    profile: BuildProfile
    timing_cache: Path | None
    parts: tuple[str, ...] = ("whole",)
    plugin_library: Path | None = None
    in_place: bool = True


def run_build(job: BuildJob, progress: StageProgress) -> None:
    """Write an engine folder, marked as not verified."""
    from txl_export.tensorrt.graph import body_graph, engine_graph

    trt, bundle, contract = load_library(job.target.library), job.bundle, job.bundle.contract
    shapes = job.profile.shapes(contract, whole="whole" in job.parts)
    fusion = _register_plugin(trt, job) if job.attention == "plugin" else None
    inputs, outputs = engine_io(contract) if "whole" in job.parts else ([], [])
    body = describe_body(bundle, job.attention, job.profile) if "body" in job.parts else None
    progress("parsing", 0, 1)
    if inputs:
        graph = engine_graph(bundle, fusion and replace(fusion, in_place=job.in_place))
        plan = _build(trt, job, graph, _profiles(inputs, shapes, 1), progress)
        (job.folder / PLAN).write_bytes(plan)
    if body:
        profiles = _profiles(body.inputs, shapes, body.max_streams)
        plan = _build(trt, job, body_graph(bundle, body, fusion), profiles, progress)
        (job.folder / BODY).write_bytes(plan)
        progress("compiling the head", 0, 1)
        (job.folder / KERNELS).write_bytes(
            compiled_routines(bundle, body, job.attention, job.target.sm)
        )
    if job.plugin_library:
        shutil.copyfile(job.plugin_library, job.folder / PLUGIN_LIBRARY)
    manifest = EngineManifest(
        graph_id=bundle.graph_id,
        precision=contract.precision,
        attention=job.attention,
        plugin_layers=_plugin_layers(job),
        needs_python=job.attention == "plugin" and not job.aot and not job.plugin_library,
        library=job.target.library,
        library_version=trt.__version__,
        sm=job.target.sm,
        profiles=shapes,
        inputs=inputs,
        outputs=outputs,
        verified=False,
        verification="not verified: it was built without its GPU",
        body=body,
        plugin_library=job.plugin_library is not None,
        in_place=job.in_place or job.attention != "plugin",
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
    log = message_log(trt)
    builder = trt.Builder(log)
    # TensorRT 10 needs the flag. TensorRT 11 has no other mode, and gave it another value.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(graph, str(bundle.path(files.MODEL).resolve())):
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
            f"TensorRT made {found} plugin layers, not {expected}, so attention would silently have "
            "been something else; give --attention native, or upgrade TensorRT"
        )


def _register_plugin(trt: Any, job: BuildJob) -> Fusion:
    from txl_export.tensorrt import aot_form
    from txl_export.tensorrt import plugin as python_form
    from txl_export.tensorrt.fusion import Fusion

    if job.aot and not hasattr(trt, "QuickPluginCreationRequest"):
        raise UnavailableError(
            f"TensorRT {trt.__version__} has no ahead-of-time plugins; use 10.9 or later, or drop --aot"
        )
    if job.plugin_library:
        load_plugin_library(trt, job.plugin_library)
    else:
        (aot_form if job.aot else python_form).register(trt)
    # Before 10.7 the parser prefers a node's portable body to its plugin.
    portable = job.target.library == RTX or release_of(trt.__version__) >= (10, 7)
    return Fusion(job.target.sm or OLDEST_SM, job.aot, portable)


def _profiles(inputs: list[TensorSpec], shapes: list[Shapes], seats: int) -> list[Any]:
    from polygraphy.backend.trt import Profile

    profiles = [Profile() for _ in shapes]
    for profile, sizes in zip(profiles, shapes, strict=True):
        for spec in inputs:
            best = sized(spec, sizes.opt_batch, sizes.opt_length, sizes.opt_batch)
            most = sized(spec, sizes.max_batch, sizes.max_length, seats)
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

        create = CreateConfigRTX(**options, **_rtx_chips(trt, job.target))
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


def _rtx_chips(trt: Any, target: Target) -> dict[str, Any]:
    if target.gpu or target.sm is None:
        return {"use_gpu": bool(target.gpu)}
    known = [name[2:] for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    if str(target.sm) not in known:
        raise InputError(
            f"TensorRT-RTX doesn't build for SM {target.sm}; give one of {', '.join(known)}, "
            "or build on that GPU with TensorRT"
        )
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
