"""One timed combination of settings, and the same row in an earlier run's JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from txl_export.bench.cold_start import ColdStart
from txl_export.errors import InputError
from txl_export.parity import ParityReport
from txl_export.storage.jsonfile import read_json
from txl_export.tasks import TableComparison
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
_TABLE_FIGURES = ("agreement", "changed", "accuracy", "reference_accuracy", "least_cosine")
SAME_PERPLEXITY = 1.001  # a ratio that rounding can explain


@dataclass(frozen=True)
class Earlier:
    """The same row in an earlier report."""

    p50_ms: float
    spread: float
    perplexity: float | None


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
    table: TableComparison | None = None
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

    @property
    def perplexity_rose(self) -> bool:
        before = self.earlier and self.earlier.perplexity
        return bool(before and self.perplexity and self.perplexity > before * SAME_PERPLEXITY)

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
            **{name: getattr(self.table, name, None) for name in _TABLE_FIGURES},
            "baseline_p50_ms": self.earlier and self.earlier.p50_ms,
            "baseline_perplexity": self.earlier and self.earlier.perplexity,
            "change": self.change,
            "regressed": self.regressed or self.perplexity_rose if self.earlier else None,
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


@dataclass(frozen=True)
class Baseline:
    cpu: str
    rows: dict[tuple[Any, ...], Earlier]

    @classmethod
    def read(cls, path: Path, task: str, text_tokens: int | None, text_id: str | None) -> Baseline:
        remedy = "make one with: txl-export bench BUNDLE --json > FILE"
        if path.suffix.lower() in (".csv", ".md"):
            raise InputError(f"{path} is a table, and a baseline is JSON; {remedy}")
        report = read_json(path)
        try:
            machine, earlier_task = report["machine"], report["task"]
            # Reports from before thread counts could be swept give theirs once, with the machine.
            shared = {"threads": machine["threads"], "memory_precision": None}
            rows = {
                _key(shared | row): Earlier(
                    float(row["p50_ms"]),
                    float(row["spread"]),
                    row.get("perplexity") and float(row["perplexity"]),
                )
                for row in report["results"]
            }
            baseline = cls(str(machine["cpu"]), rows)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a report of bench ({error!r}); {remedy}") from error
        if not all(0 < r.p50_ms < math.inf and 0 <= r.spread < math.inf for r in rows.values()):
            raise InputError(f"{path} has a timing that is not a positive number; {remedy}")
        if earlier_task != task:
            raise InputError(
                f"{path} timed the task {earlier_task!r:.20}, not {task!r}; give the same --task"
            )
        its_text = report.get("text_tokens"), report.get("text_id") or text_id
        if its_text[0] is not None and its_text != (text_tokens, text_id):
            raise InputError(
                f"{path} has perplexities to compare; give the --text or --ids that made it"
            )
        return baseline

    def find(self, settings: dict[str, Any]) -> Earlier | None:
        return self.rows.get(_key(settings))


def _key(settings: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(settings[name] for name in SETTINGS)
