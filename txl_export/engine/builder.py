"""One build, through Polygraphy, for TensorRT 10.3 to 11 and TensorRT-RTX. It runs in a child."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export.bundle import Bundle, files
from txl_export.bundle.engine import PLAN, Engine, EngineManifest, Shapes, engine_io
from txl_export.engine.profiles import BuildProfile
from txl_export.engine.target import Target
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.kernels.geometry import OLDEST_SM
from txl_export.machine.tensorrt import RTX, TITLES, load_library, message_log, release_of
from txl_export.progress import StageProgress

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


def run_build(job: BuildJob, progress: StageProgress) -> None:
    """Write an engine, marked as not verified, into the job's folder."""
    from polygraphy.backend.trt import engine_bytes_from_network
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    trt, contract = load_library(job.target.library), job.bundle.contract
    log, title = message_log(trt), f"{TITLES[job.target.library]} {trt.__version__}"
    shapes = job.profile.shapes(contract)
    create_config = _configuration(trt, job, shapes, progress)

    progress("parsing", 0, 1)
    builder, network, parser = parse(trt, job.bundle, _graph(trt, job))
    plugin_layers = count_plugins(
        trt, network, contract.config.n_layers * (job.attention == "plugin")
    )

    cache = str(job.timing_cache) if job.timing_cache else None
    try:
        plan = engine_bytes_from_network(
            (builder, network, parser), create_config, save_timing_cache=cache
        )
    except PolygraphyException as error:
        raise UnavailableError(
            f"{title} can't build this {contract.precision} graph with {job.attention} attention "
            f"({log.reason()}); try another precision or attention, or a smaller --max-batch"
        ) from error
    if unsound := next((warning for warning in log.warnings if _UNSOUND_PROFILE in warning), None):
        raise InputError(f"the profile doesn't fit the graph ({unsound[:300]}); lower its sizes")

    (job.folder / PLAN).write_bytes(plan)
    inputs, outputs = engine_io(contract)
    manifest = EngineManifest(
        graph_id=job.bundle.graph_id,
        precision=contract.precision,
        attention=job.attention,
        plugin_layers=plugin_layers,
        needs_python=job.attention == "plugin" and not job.aot,
        library=job.target.library,
        library_version=trt.__version__,
        sm=job.target.sm,
        profiles=shapes,
        inputs=inputs,
        outputs=outputs,
        verified=False,
        verification="not verified: it was built without its GPU",
    )
    Engine.seal(job.folder, manifest)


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


def count_plugins(trt: Any, network: Any, expected: int) -> int:
    layers = (network.get_layer(index) for index in range(network.num_layers))
    found = sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers)
    if found != expected:
        raise CheckError(
            f"TensorRT made {found} plugin layers, not {expected}, so attention would silently have "
            "been something else; give --attention native, or upgrade TensorRT"
        )
    return found


def _graph(trt: Any, job: BuildJob) -> bytes:
    from txl_export.engine.graph import engine_graph

    if job.attention == "native":
        return engine_graph(job.bundle)
    from txl_export.backends.tensorrt import aot_form, python_form

    if job.aot and not hasattr(trt, "QuickPluginCreationRequest"):
        raise UnavailableError(
            f"TensorRT {trt.__version__} has no ahead-of-time plugins; use 10.9 or later, or drop --aot"
        )
    (aot_form if job.aot else python_form).register(trt)
    # Before 10.7 the parser prefers a node's portable body to its plugin.
    portable = job.target.library == RTX or release_of(trt.__version__) >= (10, 7)
    return engine_graph(job.bundle, job.target.sm or OLDEST_SM, aot=job.aot, portable=portable)


def _configuration(trt: Any, job: BuildJob, shapes: list[Shapes], progress: StageProgress) -> Any:
    from polygraphy.backend.trt import CreateConfig, Profile

    profiles = [Profile() for _ in shapes]
    for profile, sizes in zip(profiles, shapes, strict=True):
        for spec in engine_io(job.bundle.contract)[0]:
            best = spec.sized(sizes.opt_batch, sizes.opt_length)
            profile.add(
                spec.name, spec.sized(1), best, spec.sized(sizes.max_batch, sizes.max_length)
            )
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
