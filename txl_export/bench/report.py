"""A benchmark's results, what they come to beside a baseline or a budget, and their tables."""

import csv
import io
import math
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from txl_export.errors import CheckError, InputError, TxlError
from txl_export.storage.jsonfile import read_json
from txl_export.tasks.files import as_cell

BenchRow = dict[str, Any]

# What tells one row from another: how a table heads each, and how a sentence names it.
SETTINGS = {
    "backend": ("backend", "{}"),
    "precision": ("type", "{}"),
    "memory_precision": ("memory type", "{} memory"),
    "mem_len": ("memory", "memory {}"),
    "threads": ("threads", "threads {}"),
    "batch": ("batch", "batch {}"),
    "segment_len": ("segment", "segment {}"),
}
# Every row has these keys, in this order. What wasn't measured is None.
FIGURES = """
    backend device precision mem_len batch segment_len p50_ms p90_ms p99_ms mean_ms spread steps
    device_p50_ms tokens_per_second eager_p50_ms eager_p90_ms eager_p99_ms speedup parity
    parity_summary unstable state_bytes ready_ms first_token_ms peak_memory_bytes threads
    memory_precision on_gpu perplexity baseline_p50_ms change regressed best baseline_perplexity
    parity_tolerance agreement changed accuracy reference_accuracy least_cosine
""".split()  # noqa: SIM905

_NOISE_BETWEEN_RUNS = 0.1  # even when each is steady in itself
_SAME_QUALITY = 1.001  # a ratio that rounding can explain
_FINEST_FIRST = (None, "fp32", "fp16", "bf16", "int8", "int4")


@dataclass
class BenchReport:
    """Holds a benchmark's `rows`, each a dict as `bench --json` prints it, and what they come to."""

    bundle: str
    task: str
    rows: list[BenchRow]
    machine: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    untimed: list[tuple[str, Exception]] = field(default_factory=list)  # settings that failed
    regressions: list[str] = field(default_factory=list)
    text_tokens: int | None = None  # how many the perplexity covers: all but the text's first
    text_id: str | None = None  # a digest of its ids
    unknown: int = 0  # its words that the vocabulary lacks
    baseline: str | None = None
    budget_ms: float | None = None

    @property
    def passed(self) -> bool:
        """Says whether there are no problems."""
        return not self.problems

    @property
    def best(self) -> BenchRow | None:
        """Gives the best model whose p99 fits the budget, at the settings where it is fastest.

        With no text or labels to measure it on, that has the longest memory, then the finest precision.
        """
        budget = self.budget_ms or 0
        rows = [row for row in self.rows if row["parity"] == "passed" and row["p99_ms"] <= budget]
        if rows and all(map(_loss, rows)):
            rows = [row for row in rows if _loss(row) <= min(map(_loss, rows)) * _SAME_QUALITY]
        else:
            rows = [row for row in rows if _rank(row) == min(map(_rank, rows))]
        return max(rows, key=lambda row: row["tokens_per_second"], default=None)

    @property
    def problems(self) -> list[TxlError]:
        """Lists all that keeps the run from passing, each with its exit status."""
        wrong = (f"Parity {r['parity_summary']}" for r in self.rows if r["parity"] != "passed")
        found: list[TxlError] = list(map(CheckError, [*dict.fromkeys(wrong), *self.regressions]))
        if self.budget_ms and not self.best:
            found.append(CheckError(f"No row's p99 fits the budget of {self.budget_ms:g} ms"))
        for settings, error in self.untimed:
            found.append(TxlError(f"Failed at {settings}: {_reason(error)}"))
            found[-1].exit_status = getattr(error, "exit_status", 1)
        if self.baseline and all(row["change"] is None for row in self.rows):
            remedy = "give the flags that made it"
            found.append(InputError(f"No row of {self.baseline} has these settings; {remedy}"))
        return found

    def compare(self, earlier: dict[str, BenchRow]) -> None:
        """Marks the best row, and each that is worse than the row of its settings in `earlier`."""
        best = self.best
        for row in self.rows:
            row["best"] = row is best if self.budget_ms else None
            if not (old := earlier.get(describe(row))):
                continue
            change, worse = row["p50_ms"] / old["p50_ms"] - 1, []
            # Each run's median may be off by half the range of its rounds.
            if change > (noise := _NOISE_BETWEEN_RUNS + (row["spread"] + old["spread"]) / 2):
                worse += [f"Slower than the baseline by {change:.0%}, with noise of {noise:.0%}"]
            if 0 < _loss(old) * _SAME_QUALITY < _loss(row):
                key, went = ("perplexity", "rose") if old["perplexity"] else ("accuracy", "fell")
                worse += [f"{key.title()} {went} from {old[key]:.5g} to {row[key]:.5g}"]
            row |= {"baseline_p50_ms": old["p50_ms"], "baseline_perplexity": old["perplexity"]}
            row |= {"change": change, "regressed": bool(worse)}
            self.regressions += [f"{how}: {describe(row)}" for how in worse]

    def conclusions(self) -> list[str]:
        """Returns the sentences that go below the tables."""
        lines = []
        if self.text_tokens:
            lines += [f"Perplexity is over all {self.text_tokens:,} predicted tokens of the text."]
        if judged := [row["regressed"] for row in self.rows if row["change"] is not None]:
            shared = f"{len(judged)} of {len(self.rows)} rows are in the baseline"
            lines += [f"{shared}, and {sum(judged)} got worse by more than the noise."]
        if best := self.best:
            lines += [f"Best within {self.budget_ms:g} ms at p99: {describe(best)}."]
        versions = ", ".join(" ".join(pair) for pair in self.machine["versions"].items())
        return [*lines, f"{describe_devices(self.rows)}; {self.machine['cpu']}; {versions}"]

    def tables(self, without: Container[str] = ()) -> dict[str, tuple[list[str], list[list[str]]]]:
        """Returns headers and cells by title. Columns that nothing measured are left out."""
        filled = {k for row in self.rows for k in row if row[k] is not None and k not in without}
        settings, tables = {key: (head, str) for key, (head, _) in SETTINGS.items()}, {}
        for title, columns in _TABLES.items():
            shown = {k: c for k, c in (settings | columns).items() if k in filled}
            cells = [
                ["-" if row[key] is None else show(row[key]) for key, (_, show) in shown.items()]
                for row in self.rows
            ]
            if filled & columns.keys():
                tables[title] = [head for head, _ in shown.values()], cells
        return tables

    def to_dict(self) -> dict[str, Any]:
        """Returns what `bench --json` prints."""
        untimed = [{"settings": name, "reason": _reason(error)} for name, error in self.untimed]
        plain = {"results" if key == "rows" else key: value for key, value in vars(self).items()}
        return plain | {"untimed": untimed, "passed": self.passed}

    def to_csv(self) -> str:
        """Returns the rows as CSV, in which no cell is a formula."""
        rows = ([self.bundle, self.task, *map(row.get, FIGURES)] for row in self.rows)
        writer = csv.writer(text := io.StringIO())
        writer.writerows([["bundle", "task", *FIGURES], *(map(as_cell, row) for row in rows)])
        return text.getvalue()

    def to_markdown(self) -> str:
        """Returns the tables, conclusions, notes and problems as Markdown."""
        tables = [f"{title}:\n\n{_markdown_table(*each)}" for title, each in self.tables().items()]
        *conclusions, machine = self.conclusions()
        first = _escaped(f"Bundle {self.bundle}, task {self.task}, on {machine}")
        rest = map(_escaped, (*conclusions, *self.notes, *map(str, self.problems)))
        return "\n\n".join([first, *tables, *rest]) + "\n"


def read_baseline(path: Path, report: BenchReport, has_table: bool) -> dict[str, BenchRow]:
    """Returns an earlier report's rows by their settings, if it measured what `report` will."""
    remedy = "make one with: txl-export bench BUNDLE --json > FILE"
    if path.suffix.lower() in (".csv", ".md"):
        raise InputError(f"{path} is a table, and a baseline is JSON; {remedy}")
    earlier, report.baseline, rows = read_json(path), str(path), {}
    try:
        for row in earlier["results"]:
            numbers = {k: row.get(k) and float(row[k]) for k in ("perplexity", "accuracy")}
            numbers |= {k: float(row[k]) for k in ("p50_ms", "spread")}
            if not (0 < numbers["p50_ms"] < math.inf and 0 <= numbers["spread"] < math.inf):
                raise ValueError("a timing is not a positive number")
            # Reports from before thread counts could be swept give theirs once, with the machine.
            rows[describe({"threads": earlier["machine"]["threads"]} | row)] = numbers
        task, cpu = earlier["task"], earlier["machine"]["cpu"]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a report of bench ({error!r}); {remedy}") from error
    if task != report.task:
        raise InputError(f"{path} timed the task {task!r:.20}; give the same --task")
    text = earlier.get("text_tokens"), earlier.get("text_id") or report.text_id
    lacks_table = not has_table and any(row["accuracy"] for row in rows.values())
    if lacks_table or (text[0] and text != (report.text_tokens, report.text_id)):
        raise InputError(f"{path} measured quality too; give the --text or --ids that made it")
    if cpu != report.machine["cpu"]:
        report.notes.append("The baseline was timed on another kind of CPU.")
    return rows


def describe(row: BenchRow) -> str:
    """Names the settings that a row has."""
    return ", ".join(SETTINGS[k][1].format(row[k]) for k in SETTINGS if row.get(k) is not None)


def describe_devices(rows: Iterable[BenchRow]) -> str:
    """Says once what several rows' devices share."""
    return ", ".join(dict.fromkeys(part for row in rows for part in row["device"].split(", ")))


def _markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_escaped, headers), ["---"] * len(headers), *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def three_figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def megabytes(n_bytes: int | None) -> str:
    return three_figures(n_bytes / 1e6) if n_bytes else "-"


def _loss(row: BenchRow) -> float:
    """Returns a row's quality as a number that is lower for a better model, or 0 if it has none."""
    return row["perplexity"] or (0 if row["accuracy"] is None else 1 / max(row["accuracy"], 1e-9))


def _rank(row: BenchRow) -> tuple[int, int, int]:
    weights, memory = map(_FINEST_FIRST.index, (row["precision"], row["memory_precision"]))
    return -row["mem_len"], weights, max(weights, memory)


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, TxlError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())


def _escaped(text: str) -> str:
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(text.split()))


_TABLES: dict[str, dict[str, tuple[str, Any]]] = {
    "Milliseconds for each step, with the memory full": {
        **{f"{p}_ms": (p, three_figures) for p in ("p50", "p90", "p99")},
        "device_p50_ms": ("p50 on device", three_figures),
        "tokens_per_second": ("tokens/s", three_figures),
        "eager_p50_ms": ("eager p50", three_figures),
        "speedup": ("speed-up", "{:.1f}x".format),
        "perplexity": ("perplexity", "{:.5g}".format),
        "parity": ("parity", str),
        "change": ("vs. baseline", "{:+.0%}".format),
        "best": ("budget", lambda best: "best" * best),
    },
    "On the table, beside fp32": {
        "agreement": ("same result", "{:.2%}".format),
        "changed": ("rows changed", "{:,}".format),
        "accuracy": ("accuracy", "{:.2%}".format),
        "reference_accuracy": ("fp32's accuracy", "{:.2%}".format),
        "least_cosine": ("least cosine", "{:.4f}".format),
    },
    "Start-up and size": {
        "ready_ms": ("loaded, ms", three_figures),
        "first_token_ms": ("first token, ms", three_figures),
        "peak_memory_bytes": ("peak host MB", megabytes),
        "state_bytes": ("MB a stream", megabytes),
    },
}
