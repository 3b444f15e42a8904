"""One timed combination of settings."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from txl_export.bench.cold_start import ColdStart
from txl_export.parity import ParityReport
from txl_export.tasks.timing import Timing

# What tells one row from another, and how a sentence names each.
SETTINGS = {
    "backend": "{}",
    "precision": "{}",
    "memory_precision": "{} memory",
    "mem_len": "memory {}",
    "threads": "threads {}",
    "batch": "batch {}",
    "segment_len": "segment {}",
}

# Two runs of one program differ by this much even when each is steady in itself.
_NOISE_BETWEEN_RUNS = 0.1


@dataclass(frozen=True)
class Earlier:
    """The same row in an earlier report."""

    p50_ms: float
    spread: float


@dataclass(frozen=True)
class BenchRow:
    backend: str
    device: str
    precision: str
    mem_len: int
    batch: int
    segment_len: int
    timing: Timing
    eager: Timing | None
    parity: ParityReport
    state_bytes: int
    cold_start: ColdStart | None
    threads: int = 1
    memory_precision: str | None = None
    on_gpu: bool = False
    perplexity: float | None = None
    earlier: Earlier | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    @property
    def speedup(self) -> float | None:
        return self.eager.p50_ms / self.timing.p50_ms if self.eager else None

    @property
    def tokens_per_second(self) -> float:
        return 1e3 * self.batch * self.segment_len / self.timing.mean_ms

    @property
    def unstable(self) -> bool:
        return self.timing.unstable or bool(self.eager and self.eager.unstable)

    @property
    def change(self) -> float | None:
        """In p50 since the earlier report, as a share. Above 0 is slower."""
        return self.timing.p50_ms / self.earlier.p50_ms - 1 if self.earlier else None

    @property
    def noise(self) -> float | None:
        """Each run's median may be off by half the range of its rounds."""
        if self.earlier is None:
            return None
        return _NOISE_BETWEEN_RUNS + (self.timing.spread + self.earlier.spread) / 2

    @property
    def regressed(self) -> bool:
        return self.change is not None and self.noise is not None and self.change > self.noise

    def to_dict(self) -> dict[str, Any]:
        settings = ("backend", "device", "precision", "mem_len", "batch", "segment_len")
        return {
            **{name: getattr(self, name) for name in settings},
            **asdict(self.timing),
            "tokens_per_second": self.tokens_per_second,
            **{f"eager_{p}": getattr(self.eager, p, None) for p in ("p50_ms", "p90_ms", "p99_ms")},
            "speedup": self.speedup,
            "parity": "passed" if self.parity.passed else "FAILED",
            "parity_summary": self.parity.summary,
            "unstable": self.unstable,
            "state_bytes": self.state_bytes,
            **{
                name: getattr(self.cold_start, name, None)
                for name in ("ready_ms", "first_token_ms", "peak_memory_bytes")
            },
            **{
                name: getattr(self, name)
                for name in ("threads", "memory_precision", "on_gpu", "perplexity")
            },
            "baseline_p50_ms": self.earlier and self.earlier.p50_ms,
            "change": self.change,
            "regressed": self.regressed if self.earlier else None,
        }


def describe_devices(devices: Iterable[str]) -> str:
    """What several share is said once."""
    return ", ".join(dict.fromkeys(part for device in devices for part in device.split(", ")))


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(
        phrase.format(settings[name])
        for name, phrase in SETTINGS.items()
        if settings.get(name) is not None
    )
