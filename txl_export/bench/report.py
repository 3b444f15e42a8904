"""A benchmark's results, as data, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from txl_export.bench.row import SAME_PERPLEXITY, SETTINGS, BenchRow, describe, describe_devices
from txl_export.errors import CheckError, InputError, TxlError
from txl_export.tasks.files import as_cell

_FINEST_FIRST = (None, "fp32", "fp16", "bf16", "int8", "int4")


def best_within(rows: Sequence[BenchRow], budget_ms: float) -> BenchRow | None:
    """The best model whose p99 fits, and of its settings the one with the most tokens a second.

    With no text to measure it on, the best model has the longest memory, then the finest precision.
    """
    fitting = [row for row in rows if row.parity.passed and row.timing.p99_ms <= budget_ms]
    if not fitting:
        return None
    if lowest := min((row.perplexity for row in fitting if row.perplexity), default=None):
        best = [r for r in fitting if r.perplexity and r.perplexity <= lowest * SAME_PERPLEXITY]
    else:
        top = min(map(_rank, fitting))
        best = [row for row in fitting if _rank(row) == top]
    return max(best, key=lambda row: row.tokens_per_second)


def _rank(row: BenchRow) -> tuple[int, int, int]:
    weights, memory = map(_FINEST_FIRST.index, (row.precision, row.memory_precision))
    return -row.mem_len, weights, max(weights, memory)


@dataclass(frozen=True)
class Untimed:
    """Settings that failed to export, open or run."""

    settings: str
    error: Exception

    @property
    def reason(self) -> str:
        cause = " ".join(str(self.error).split())
        return (
            cause if isinstance(self.error, TxlError) else f"{type(self.error).__name__}: {cause}"
        )


@dataclass(frozen=True)
class BenchReport:
    """A benchmark's rows, with the machine that they were timed on and any problems."""

    bundle: str
    task: str
    rows: list[BenchRow]
    machine: dict[str, Any]
    notes: list[str]
    untimed: list[Untimed] = field(default_factory=list)
    text_tokens: int | None = None  # how many the perplexity covers: all but the text's first
    baseline: str | None = None
    budget_ms: float | None = None
    text_id: str | None = None  # a digest of its ids

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def best(self) -> BenchRow | None:
        return None if self.budget_ms is None else best_within(self.rows, self.budget_ms)

    @property
    def problems(self) -> list[TxlError]:
        """All that keeps the run from passing, each with its exit status."""
        wrong = dict.fromkeys(row.parity.summary for row in self.rows if not row.parity.passed)
        problems: list[TxlError] = [CheckError(f"Parity {summary}") for summary in wrong]
        problems += [
            CheckError(
                f"Slower than the baseline by {row.change:.0%}, where noise explains "
                f"{row.noise:.0%}: {describe(row.settings)}"
            )
            for row in self.rows
            if row.regressed
        ]
        problems += [
            CheckError(
                f"Perplexity rose from the baseline's {row.earlier.perplexity:.5g} to "
                f"{row.perplexity:.5g}: {describe(row.settings)}"
            )
            for row in self.rows
            if row.earlier and row.perplexity_rose
        ]
        if self.budget_ms is not None and self.best is None:
            problems.append(CheckError(f"No row's p99 fits the budget of {self.budget_ms:g} ms"))
        for untimed in self.untimed:
            problems.append(TxlError(f"Failed at {untimed.settings}: {untimed.reason}"))
            problems[-1].exit_status = getattr(untimed.error, "exit_status", 1)
        if self.baseline is not None and not any(row.earlier for row in self.rows):
            problems.append(
                InputError(
                    f"No row of {self.baseline} has these settings; give the flags that made it"
                )
            )
        return problems

    def conclusions(self) -> list[str]:
        lines = []
        if self.text_tokens is not None:
            lines.append(
                f"Perplexity is over all {self.text_tokens:,} predicted tokens of the text, "
                "in the bundle's segments."
            )
        if compared := [row for row in self.rows if row.earlier]:
            lines.append(
                f"{len(compared)} of {len(self.rows)} rows are in the baseline, and "
                f"{sum(row.regressed for row in compared)} slowed by more than the noise."
            )
        if best := self.best:
            lines.append(f"Best within {self.budget_ms:g} ms at p99: {describe(best.settings)}.")
        return lines

    def records(self) -> list[dict[str, Any]]:
        best = self.best
        return [
            row.to_dict() | {"best": None if self.budget_ms is None else row is best}
            for row in self.rows
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "bundle": self.bundle,
            "task": self.task,
            "results": self.records(),
            "machine": self.machine,
            "notes": self.notes,
            "passed": self.passed,
            "untimed": [{"settings": u.settings, "reason": u.reason} for u in self.untimed],
            "text_tokens": self.text_tokens,
            "text_id": self.text_id,
            "baseline": self.baseline,
            "budget_ms": self.budget_ms,
        }

    def to_csv(self) -> str:
        records = [{"bundle": self.bundle, "task": self.task, **row} for row in self.records()]
        text = io.StringIO()
        csv.writer(text).writerows(
            [list(records[0]), *(map(as_cell, record.values()) for record in records)]
        )
        return text.getvalue()

    def to_markdown(self) -> str:
        tables = [f"{title}:\n\n{markdown_table(*table)}" for title, table in self.tables().items()]
        lines = [
            f"Bundle {_escaped(self.bundle)}, task {self.task}, on {_escaped(self.describe_machine())}",
            *tables,
            *map(_escaped, (*self.conclusions(), *self.notes, *map(str, self.problems))),
        ]
        return "\n\n".join(lines) + "\n"

    def describe_machine(self) -> str:
        devices = describe_devices(row.device for row in self.rows)
        versions = ", ".join(
            f"{name} {version}" for name, version in self.machine["versions"].items()
        )
        return f"{devices}; {self.machine['cpu']}; {versions}"

    def shared_settings(self) -> dict[str, Any]:
        """The settings that every row has in common."""
        return {
            name: value
            for name, value in self.rows[0].settings.items()
            if all(row.settings[name] == value for row in self.rows)
        }

    def tables(self, without: Container[str] = ()) -> dict[str, tuple[list[str], list[list[str]]]]:
        """Headers and cells by title. Columns that nothing measured are left out."""
        records, tables = self.records(), {}

        def filled(columns: Iterable[_Column]) -> list[_Column]:
            return [c for c in columns if any(record[c[0]] is not None for record in records)]

        settings = filled((name, _HEADERS.get(name, name), str) for name in SETTINGS)
        for title, columns in _TABLES.items():
            if measured := filled(columns):
                shown = [column for column in (*settings, *measured) if column[0] not in without]
                cells = [
                    ["-" if r[key] is None else show(r[key]) for key, _, show in shown]
                    for r in records
                ]
                tables[title] = [header for _, header, _ in shown], cells
        return tables


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_escaped, headers), ["---"] * len(headers), *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def three_figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _escaped(text: str) -> str:
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(text.split()))


_Column = tuple[str, str, Any]
_HEADERS = {
    "precision": "type",
    "memory_precision": "memory type",
    "mem_len": "memory",
    "segment_len": "segment",
}
_TABLES: dict[str, list[_Column]] = {
    "Milliseconds for each step, with the memory full": [
        *((f"{p}_ms", p, three_figures) for p in ("p50", "p90", "p99")),
        ("device_p50_ms", "p50 on device", three_figures),
        ("tokens_per_second", "tokens/s", three_figures),
        ("eager_p50_ms", "eager p50", three_figures),
        ("speedup", "speed-up", "{:.1f}x".format),
        ("perplexity", "perplexity", "{:.5g}".format),
        ("parity", "parity", str),
        ("change", "vs. baseline", "{:+.0%}".format),
        ("best", "budget", lambda best: "best" * best),
    ],
    "On the table, beside fp32": [
        ("agreement", "same result", "{:.2%}".format),
        ("changed", "rows changed", "{:,}".format),
        ("accuracy", "accuracy", "{:.2%}".format),
        ("reference_accuracy", "fp32's accuracy", "{:.2%}".format),
        ("least_cosine", "least cosine", "{:.4f}".format),
    ],
    "Start-up and size": [
        ("ready_ms", "loaded, ms", three_figures),
        ("first_token_ms", "first token, ms", three_figures),
        ("peak_memory_bytes", "peak host MB", lambda n: three_figures(n / 1e6)),
        ("state_bytes", "MB a stream", lambda n: three_figures(n / 1e6)),
    ],
}
