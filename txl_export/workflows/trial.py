"""A new engine's first run on this machine's GPU: parity, then latency."""

from dataclasses import dataclass
from pathlib import Path

from txl_export.bundle import Bundle
from txl_export.progress import StageProgress
from txl_export.tensorrt.manifest import Engine

_TIMED_STEPS = 100


@dataclass(frozen=True)
class Trial:
    attention: str
    passed: bool
    summary: str
    p50_ms: float | None = None  # a step at the profile's opt sizes, with transfers


def run_trial(job: tuple[Bundle, Path], progress: StageProgress) -> Trial:
    from txl_export.parity import check_parity
    from txl_export.tasks.timing import time_backends
    from txl_export.tensorrt.backend import TensorRtBackend

    bundle, folder = job
    engine = Engine(folder)
    sizes = engine.manifest.profiles[0]

    def try_part(*, whole: bool, timed: bool) -> Trial:
        backend = TensorRtBackend(bundle, folder, whole=whole)
        parity = check_parity(bundle, backend, progress=lambda *done: progress("parity", *done))
        if not (parity.passed and timed):
            return Trial(engine.attention, parity.passed, parity.summary)
        progress("timing", 0, 1)
        (timing,) = time_backends(
            [backend], batch=sizes.opt_batch, segment_len=sizes.opt_length, steps=_TIMED_STEPS
        )
        return Trial(engine.attention, True, parity.summary, timing.p50_ms)

    # Both parts have to pass, and the one that `--engine` runs is timed.
    has_both = engine.inputs and engine.manifest.body
    if has_both and not (trial := try_part(whole=True, timed=False)).passed:
        return trial
    return try_part(whole=False, timed=True)
