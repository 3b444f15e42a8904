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
from txl_export.bundle.integrity import describe_file
from txl_export.bundle.weights import Weights
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.progress import StageProgress
from txl_export.tensorrt import manifest
from txl_export.tensorrt.libraries import RTX, TITLES, load_library, message_log, new_network
from txl_export.tensorrt.manifest import BodyLayout, Shapes, sized
from txl_export.tensorrt.plugin import load_plugin_library, register
from txl_export.tensorrt.profiles import MAX_ELEMENTS, BuildProfile
from txl_export.tensorrt.target import Target

# TensorRT only warns that a profile's shapes don't fit the graph, and builds an engine anyway.
_UNSOUND_PROFILE = "not self-consistent"


@dataclass(frozen=True)
class BuildJob:
    source: Bundle | Path  # a path is of an ONNX file that `fuse` wrote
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
    build = _Build(job, progress)
    if job.attention == "plugin" and job.plugin_library:
        load_plugin_library(build.trt, job.plugin_library)
        shutil.copyfile(job.plugin_library, job.folder / manifest.PLUGIN_LIBRARY)
    elif job.attention == "plugin":
        register(build.trt)
    progress("parsing", 0, 1)
    facts = build.bundle(job.source) if isinstance(job.source, Bundle) else build.fused(job.source)
    described = manifest.EngineManifest(
        attention=job.attention,
        plugin_layers=build.plugin_layers,
        needs_python=job.attention == "plugin" and not job.plugin_library,
        library=job.target.library,
        library_version=build.trt.__version__,
        sm=job.target.sm,
        profiles=build.shapes,
        verified=False,
        verification="not verified: it was built without its GPU",
        plugin_library=job.plugin_library is not None,
        **facts,
    )
    manifest.Engine.seal(job.folder, described)


class _Build:
    """`bundle` and `fused` write a source's plans, and return the manifest's facts about it."""

    shapes: list[Shapes]
    plugin_layers: int

    def __init__(self, job: BuildJob, progress: StageProgress) -> None:
        self.job, self.progress, self.trt = job, progress, load_library(job.target.library)
        self.sm = job.target.sm or AMPERE

    def bundle(self, bundle: Bundle) -> dict[str, Any]:
        from txl_export.tensorrt.graph import PluginOptions, body_graph, whole_graph

        job, contract, weights = self.job, bundle.contract, Weights.of(bundle)
        plugin = PluginOptions(self.sm, job.in_place) if job.attention == "plugin" else None
        self.shapes = job.profile.shapes(contract, whole="whole" in job.parts)
        self.plugin_layers = contract.config.n_layers if plugin else 0
        path = bundle.path(files.WEIGHTS)
        facts: dict[str, Any] = {"graph_id": bundle.graph_id, "precision": contract.precision}
        if "whole" in job.parts:
            facts["inputs"], facts["outputs"] = manifest.whole_io(contract)
            facts["aliased"] = bool(plugin and job.in_place and contract.states)
            self.write(manifest.PLAN, whole_graph(contract, weights, plugin), path, facts["inputs"])
        if "body" in job.parts:
            layout = BodyLayout(contract, weights, job.attention)
            own, specs = layout.contract, list(head_kernels(contract).values())
            if plugin:
                ring = math.prod(own.memory_shape(layout.capacity))
                facts["max_streams"] = min(job.profile.streams, MAX_ELEMENTS // ring)
            else:
                specs.append(remember_spec(own, layout.capacity, own.memory_dtype, False))
            graph = body_graph(contract, weights, layout, plugin)
            self.write(manifest.BODY, graph, path, layout.inputs, facts.get("max_streams", 1))
            self.progress("compiling the head", 0, 1)
            kernels = {repr(spec): compile_kernel(spec, self.sm) for spec in specs}
            (job.folder / manifest.KERNELS).write_bytes(pack_kernels(kernels))
        return facts | {"body": "body" in job.parts}

    def fused(self, path: Path) -> dict[str, Any]:
        from txl_export.tensorrt.fused_onnx import FusedOnnx

        model = FusedOnnx(path)
        self.shapes, self.plugin_layers = [model.shapes(self.job.profile)], len(model.operators)
        self.write(manifest.PLAN, model.graph(self.sm), path, model.inputs)
        facts = {"graph_id": describe_file(path)["sha256"], "precision": model.precision}
        return {**facts, "inputs": model.inputs, "outputs": model.outputs}

    def write(
        self, name: str, graph: bytes, weights: Path, inputs: list[TensorSpec], streams: int = 1
    ) -> None:
        from polygraphy.backend.trt import Profile, engine_bytes_from_network
        from polygraphy.exception import PolygraphyException
        from polygraphy.logger import G_LOGGER

        G_LOGGER.module_severity = G_LOGGER.CRITICAL
        job, log, profiles = self.job, message_log(self.trt), [Profile() for _ in self.shapes]
        for profile, sizes in zip(profiles, self.shapes, strict=True):
            for spec in inputs:
                best = sized(spec, sizes.opt_batch, sizes.opt_length, sizes.opt_batch)
                most = sized(spec, sizes.max_batch, sizes.max_length, streams)
                profile.add(spec.name, sized(spec, 1, sizes.min_length, 1), best, most)
        parsed, cache = self.parse(graph, weights), job.timing_cache and str(job.timing_cache)
        try:
            plan = engine_bytes_from_network(parsed, self.config(profiles), save_timing_cache=cache)
        except PolygraphyException as error:
            raise UnavailableError(
                f"{TITLES[job.target.library]} {self.trt.__version__} can't build this graph with {job.attention} "
                f"attention ({log.reason()}); try another precision or attention, or a smaller --max-batch"
            ) from error
        if unsound := next((each for each in log.warnings if _UNSOUND_PROFILE in each), None):
            raise InputError(
                f"the profile doesn't fit the graph ({unsound[:300]}); change its sizes"
            )
        (job.folder / name).write_bytes(plan)

    def parse(self, graph: bytes, weights: Path) -> tuple[Any, Any, Any]:
        """Polygraphy's loaders can't parse a graph in memory whose weights are in a file."""
        trt, log, (builder, network) = self.trt, message_log(self.trt), new_network(self.trt)
        parser = trt.OnnxParser(network, log)
        if not parser.parse(graph, str(weights.resolve())):
            reason = parser.get_error(0).desc() if parser.num_errors else log.reason()
            raise UnavailableError(
                f"TensorRT {trt.__version__} can't parse this graph ({' '.join(reason.split())[:400]}); "
                "upgrade it, or export with another precision"
            )
        layers = (network.get_layer(index) for index in range(network.num_layers))
        found = sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers)
        if found != self.plugin_layers:
            raise CheckError(
                f"TensorRT made {found} plugin layers, not {self.plugin_layers}; "
                "give --attention native, or upgrade TensorRT"
            )
        return builder, network, parser

    def config(self, profiles: list[Any]) -> Any:
        """Returns what makes the builder's config."""
        from polygraphy.backend.trt import CreateConfig

        trt, job, target, mib = self.trt, self.job, self.job.target, self.job.profile.workspace_mib
        options: dict[str, Any] = {
            "profiles": profiles,
            "progress_monitor": _monitor(trt, self.progress),
            "builder_optimization_level": job.profile.optimization_level,
            "profiling_verbosity": trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
            "memory_pool_limits": mib and {trt.MemoryPoolType.WORKSPACE: mib << 20},
        }
        if job.timing_cache and job.timing_cache.exists():
            options["load_timing_cache"] = str(job.timing_cache)
        if target.library == RTX:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            chips = [divmod(target.sm, 10)] if target.sm and not target.gpu else None
            create = CreateConfigRTX(
                **options, use_gpu=bool(target.gpu), compute_capabilities=chips
            )
        else:
            create = CreateConfig(**options)

        def configure(builder: Any, network: Any) -> Any:
            config = create(builder, network)
            config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32
            if target.library == RTX:  # or it may allocate in a step, which can't be captured
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            # Polygraphy's own option would turn off the preview features that are on by default.
            aliasing = trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03
            config.set_preview_feature(aliasing, job.attention == "plugin")
            return config

        return configure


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
