"""A benchmark's results, as data, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from txl_export.bench.cold_start import ColdStart
from txl_export.bench.timing import Timing
from txl_export.parity import ParityReport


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

    @property
    def speedup(self) -> float | None:
        return self.eager.p50_ms / self.timing.p50_ms if self.eager else None

    @property
    def unstable(self) -> bool:
        return self.timing.unstable or bool(self.eager and self.eager.unstable)

    def to_dict(self) -> dict[str, Any]:
        settings = ("backend", "device", "precision", "mem_len", "batch", "segment_len")
        return {
            **{name: getattr(self, name) for name in settings},
            **asdict(self.timing),
            "tokens_per_second": 1e3 * self.batch * self.segment_len / self.timing.mean_ms,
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
        }


@dataclass(frozen=True)
class BenchReport:
    bundle: str
    task: str
    rows: list[BenchRow]
    machine: dict[str, Any]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return all(row.parity.passed for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        results = [row.to_dict() for row in self.rows]
        return {
            "bundle": self.bundle,
            "task": self.task,
            "results": results,
            "machine": self.machine,
            "notes": self.notes,
        }

    def to_csv(self) -> str:
        records = [{"bundle": self.bundle, "task": self.task, **row.to_dict()} for row in self.rows]
        text = io.StringIO()
        csv.writer(text).writerows(
            [list(records[0]), *(map(_inert, record.values()) for record in records)]
        )
        return text.getvalue()

    def to_markdown(self) -> str:
        tables = [f"{title}:\n\n{markdown_table(*table)}" for title, table in self.tables().items()]
        lines = [
            f"Bundle {_escaped(self.bundle)}, on {_escaped(self.describe_machine())}",
            *tables,
            *map(_escaped, self.notes),
        ]
        return "\n\n".join(lines) + "\n"

    def describe_machine(self) -> str:
        devices = dict.fromkeys(row.device for row in self.rows)
        versions = ", ".join(
            f"{name} {version}" for name, version in self.machine["versions"].items()
        )
        return f"{'; '.join(devices)}; {self.machine['cpu']}; {versions}"

    def shared_settings(self) -> dict[str, Any]:
        """The settings that every row has in common."""
        first = self.rows[0]
        return {
            key: getattr(first, key)
            for key, _, _ in _SETTINGS
            if all(getattr(row, key) == getattr(first, key) for row in self.rows)
        }

    def tables(self, without: Container[str] = ()) -> dict[str, tuple[list[str], list[list[str]]]]:
        """Headers and cells by title. Columns that nothing measured are left out."""
        records, tables = [row.to_dict() for row in self.rows], {}
        for title, columns in _TABLES.items():
            if measured := [
                column for column in columns if any(r[column[0]] is not None for r in records)
            ]:
                shown = [column for column in (*_SETTINGS, *measured) if column[0] not in without]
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


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
        else value
    )


_Column = tuple[str, str, Any]
_SETTINGS: list[_Column] = [
    ("backend", "backend", str), ("precision", "type", str), ("mem_len", "memory", str),
    ("batch", "batch", str), ("segment_len", "segment", str),
]  # fmt: skip
_TABLES: dict[str, list[_Column]] = {
    "Milliseconds for each step, with the memory full": [
        *((f"{p}_ms", p, three_figures) for p in ("p50", "p90", "p99")),
        ("device_p50_ms", "p50 on device", three_figures),
        ("tokens_per_second", "tokens/s", three_figures),
        ("eager_p50_ms", "eager p50", three_figures),
        ("speedup", "speed-up", "{:.1f}x".format),
        ("parity", "parity", str),
    ],
    "Start-up and size": [
        ("ready_ms", "loaded, ms", three_figures),
        ("first_token_ms", "first token, ms", three_figures),
        ("peak_memory_bytes", "peak host MB", lambda n: three_figures(n / 1e6)),
        ("state_bytes", "MB a stream", lambda n: three_figures(n / 1e6)),
    ],
}
