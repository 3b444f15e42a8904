"""`build`: make each candidate engine, try it if its GPU is here, and keep the best."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from txl_export.backends.cuda.attention import why_no_attention
from txl_export.backends.cuda.compiler import why_no_kernels
from txl_export.bundle import Bundle, files
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.limits import check_choice, check_range
from txl_export.optional import require
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location, atomic
from txl_export.tensorrt.backend import TensorRtBackend
from txl_export.tensorrt.builder import BuildJob, run_build
from txl_export.tensorrt.libraries import TENSORRT, load_library, run_isolated
from txl_export.tensorrt.manifest import Engine
from txl_export.tensorrt.plugin import load_plugin_library
from txl_export.tensorrt.profiles import PARITY_BATCH, BuildProfile, load_profile
from txl_export.tensorrt.target import Target, check_buildable, choose_attentions, choose_target
from txl_export.tensorrt.trtexec import trtexec_command

PARTS = ("all", "body", "whole")
_TIMED_STEPS = 100


@dataclass(frozen=True)
class Trial:
    """A candidate engine's first run on this machine's GPU."""

    attention: str
    passed: bool
    summary: str
    p50_ms: float | None = None  # a step at the profile's opt sizes, with transfers


@dataclass(frozen=True)
class BuildResult:
    """What `build_engine` wrote, how each candidate did, and what the user should know."""

    engine: Engine
    trials: list[Trial]  # empty without the GPU
    notes: list[str]
    verify_command: str | None
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Returns what `build --json` prints."""
        return self.engine.to_dict() | {
            "trials": [asdict(trial) for trial in self.trials],
            "notes": self.notes,
            "verify_command": self.verify_command,
            "trtexec_command": trtexec_command(self.engine),
            "seconds": self.seconds,
        }


def build_engine(
    bundle: Bundle | Location,
    output: Location,
    *,
    attention: str = "auto",
    sm: int | None = None,
    profile: BuildProfile | Location = "default",
    library: str | None = None,
    timing_cache: Location | None = None,
    parts: str = "all",
    plugin_library: Location | None = None,
    in_place: bool = True,
    force: bool = False,
    progress: StageProgress = no_stages,
    **sizes: int | None,
) -> BuildResult:
    """Writes an engine folder. With the target GPU here, only an engine that passes parity is kept.

    `bundle` may also be an ONNX file that `fuse` wrote. `parts` is "body" for our own backend,
    "whole" for other programs, or "all". With `in_place` off, the whole engine's plugin copies its
    rings, for a program that binds outputs apart. `sizes`, such as `max_batch`, replace the profile's.
    """
    started, output = time.perf_counter(), Path(output)
    profile = load_profile(profile, **sizes)
    check_choice("parts", parts, PARTS)
    target = choose_target(library, profile.sm if sm is None else check_range("sm", sm, 70, 999))
    source, precision, why_no_plugin = _opened(bundle, target.sm)
    needs_plugin = "--plugin-library" if plugin_library else None
    needs_plugin = "a fused ONNX file" if isinstance(source, Path) else needs_plugin
    attentions, notes = choose_attentions(attention, precision, target, why_no_plugin, needs_plugin)
    wanted = ("whole", "body") if parts == "all" else (parts,)
    if "body" in wanted and (reason := why_no_kernels(target.sm)):
        if parts == "body":
            raise UnavailableError(f"{reason}; give --parts whole")
        wanted = ("whole",)
        notes.append(f"Only the whole engine was built: {reason}.")
    command, verification = None, "not verified: parity can't run the engine of an ONNX file"
    if isinstance(source, Bundle):
        check_buildable(source.contract, target)
        profile.shapes(source.contract, whole=parts != "body")  # refuses bad sizes before any work
        command = shlex.join(["txl-export", "parity", str(source.folder), "--engine", str(output)])
        verification = f"not verified; on the target GPU, run: {command}"
        if profile.max_batch < PARITY_BATCH:
            notes.append(f"The engine takes batches up to {PARITY_BATCH}, which parity needs.")
    cache = _timing_cache(target, Path(timing_cache) if timing_cache else None)
    plugin = Path(plugin_library).absolute() if plugin_library else None

    with atomic.new_folder(output, force=force, is_ours=Engine.is_engine) as draft:
        jobs = [
            BuildJob(source, draft / kind, target, kind, profile, cache, wanted, plugin, in_place)
            for kind in attentions
        ]
        if target.gpu is None or command is None:
            _build(jobs[0], progress)
            trials, kept = [], jobs[0].attention
        else:
            trials = [_build_and_try(job, progress, alone=len(jobs) == 1) for job in jobs]
            best = _fastest(trials)
            kept, verification = best.attention, f"on {target.gpu}: {best.summary}"
            failed = [trial for trial in trials if not trial.passed]
            notes += [f"{t.attention.title()} attention was dropped: {t.summary}" for t in failed]
        manifest = Engine(draft / kept).manifest
        for name in manifest.file_names:
            (draft / kept / name).rename(draft / name)
        for job in jobs:
            shutil.rmtree(job.folder)
        Engine.seal(draft, replace(manifest, verified=bool(trials), verification=verification))
    return BuildResult(Engine(output), trials, notes, command, time.perf_counter() - started)


def _opened(given: Bundle | Location, sm: int | None) -> tuple[Bundle | Path, str, str | None]:
    """Returns the bundle or the fused file's path, its precision, and what rules the plugin out."""
    require("onnx_ir", "building an engine", "onnx onnx-ir")
    if not isinstance(given, Bundle):
        path = Path(given)
        in_bundle = path.name == files.MODEL and (path.parent / files.MANIFEST).exists()
        if path.suffix == ".onnx" and not in_bundle:
            from txl_export.tensorrt.fused_onnx import FusedOnnx

            model = FusedOnnx(path)
            return path.absolute(), model.precision, why_no_attention(model.d_head, sm)
        given = Bundle(path)
    given.path(files.WEIGHTS)
    reason = why_no_attention(given.contract.config.d_head, sm)
    if given.contract.memory != "kv":
        reason = "the plugin reads keys and values, and this bundle has --memory hidden"
    return given, given.contract.precision, reason


def _build(job: BuildJob, progress: StageProgress) -> None:
    job.folder.mkdir()
    run_isolated(job.target.library, run_build, job, progress=_labelled(job, progress))


def _build_and_try(job: BuildJob, progress: StageProgress, *, alone: bool) -> Trial:
    """One candidate's failure leaves the other its chance."""
    try:
        _build(job, progress)
        return run_isolated(job.target.library, run_trial, job, progress=_labelled(job, progress))
    except (CheckError, UnavailableError) as error:
        if alone:
            raise
        return Trial(job.attention, False, str(error))


def run_trial(job: BuildJob, progress: StageProgress) -> Trial:
    """Checks parity on each part, with the C++ plugin if there is one, and times the last."""
    from txl_export.parity import check_parity
    from txl_export.tasks.timing import time_backends

    if job.plugin_library:
        load_plugin_library(load_library(job.target.library), job.plugin_library)
    assert isinstance(job.source, Bundle)
    for part in job.parts:
        backend = TensorRtBackend(job.source, job.folder, whole=part == "whole")
        parity = check_parity(job.source, backend, progress=lambda *done: progress("parity", *done))
        if not parity.passed:
            return Trial(job.attention, False, parity.summary)
        if part != job.parts[-1]:
            del backend  # so that the GPU never holds both
    progress("timing", 0, 1)
    sizes = backend.engine.manifest.profiles[0]
    (timing,) = time_backends(
        [backend], batch=sizes.opt_batch, segment_len=sizes.opt_length, steps=_TIMED_STEPS
    )
    return Trial(job.attention, True, parity.summary, timing.p50_ms)


def _fastest(trials: list[Trial]) -> Trial:
    if not any(trial.passed for trial in trials):
        reasons = "; ".join(f"{trial.attention}: {trial.summary}" for trial in trials)
        raise CheckError(
            f"no engine passed, so none was written ({reasons}); try a higher precision"
        )
    return min((trial for trial in trials if trial.passed), key=lambda trial: trial.p50_ms or 0)


def _labelled(job: BuildJob, progress: StageProgress) -> StageProgress:
    return lambda stage, done, total: progress(f"{job.attention} attention: {stage}", done, total)


def _timing_cache(target: Target, given: Path | None) -> Path | None:
    """TensorRT refuses a cache from another version or GPU, so each pair has its own."""
    if given and given.suffix not in (".timing", ".cache"):
        raise InputError(f"--timing-cache would replace {given}; name a .timing or .cache file")
    if target.library != TENSORRT:
        if given:
            raise InputError("TensorRT-RTX times nothing while it builds; drop --timing-cache")
        return None
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = re.sub(r"[^\w.]+", "-", f"{require(TENSORRT, 'building').__version__} {target.gpu}")
    path = given or home / "txl-export" / f"{name}.timing"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if os.access(path.parent, os.W_OK) and not path.is_dir():
        return path
    if given:
        raise InputError(f"can't write the timing cache {given}; name a file that you can write to")
    return None  # a read-only home only makes the next build slower
