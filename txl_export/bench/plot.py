"""A benchmark's picture, drawn from its JSON form."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.bench.report import BenchReport
from txl_export.bench.row import describe_devices
from txl_export.storage.figures import add_legend, figure, log_axis

_SWEPT = {
    "mem_len": "memory length",
    "batch": "batch",
    "segment_len": "segment length",
    "threads": "threads",
}
_FEWEST_FOR_A_CURVE = 3

Row = Mapping[str, Any]


def plot_bench(result: BenchReport | Row, path: str | os.PathLike[str]) -> None:
    """Curves against the setting that varies most, or bars where none varies enough."""
    report, path = result if isinstance(result, Mapping) else result.to_dict(), Path(path)
    rows = report["results"]
    counts = {key: len({row[key] for row in rows}) for key in _SWEPT if key in rows[0]}
    swept = max(counts, key=counts.__getitem__)
    curves = counts[swept] >= _FEWEST_FOR_A_CURVE
    shared = [key for key in counts if counts[key] == 1]
    apart = [key for key in counts if key not in shared and not (curves and key == swept)]
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(_settings(row, apart), []).append(row)
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(map(_series, rows)))}

    columns = min(len(panels), 3 if curves and len(panels) != 4 else 2)
    lines = -(-len(panels) // columns)
    height = 3.3 if curves else 1.3 + 0.35 * len(colours)
    with figure(path, max(4.6 * columns, 7), 1 + height * lines) as drawing:
        for place, (title, members) in enumerate(panels.items(), start=1):
            axes = drawing.add_subplot(lines, columns, place, title=title)
            if curves:
                _draw_curves(axes, members, swept, colours)
            else:
                _draw_bars(axes, members, colours)
        add_legend(drawing)
        name = "".join(c if c.isprintable() else "?" for c in Path(report["bundle"]).name)
        facts = (
            f"Task {report['task']}",
            name[:40],
            _settings(rows[0], [key for key in shared if key != "threads"]),  # the device says it
            describe_devices(row["device"] for row in rows),
        )
        drawing.suptitle(
            textwrap.fill(", ".join(filter(None, facts)), int(10 * drawing.get_figwidth()))
        )


def _draw_bars(axes: Any, rows: Sequence[Row], colours: Mapping[str, str]) -> None:
    baselines = _baselines(rows)
    bars = [(_series(r), r["p50_ms"], r["p99_ms"], baselines.get(_eager_series(r))) for r in rows]
    bars += [(name, p50, p99, None) for name, (p50, p99) in baselines.items()]
    for place, (name, p50, p99, eager) in enumerate(bars):
        bar = axes.barh(
            place, p50, 0.7, xerr=[[0], [p99 - p50]], capsize=3, color=colours.get(name, "grey"), label=name
        )  # fmt: skip
        gain = "" if eager is None else f", {eager[0] / p50:.1f}x"
        axes.bar_label(
            bar,
            [f"{np.format_float_positional(p50, 3, fractional=False, trim='-')} ms{gain}"],
            padding=6,
        )
    axes.set(xlabel="ms for each step: p50, and a line to p99", yticks=[])
    axes.set_xlim(0, 1.35 * max(p99 for _, _, p99, _ in bars))
    axes.invert_yaxis()


def _draw_curves(axes: Any, rows: Sequence[Row], swept: str, colours: Mapping[str, str]) -> None:
    values = sorted({row[swept] for row in rows})
    series: dict[str, dict[int, tuple[float, float]]] = {}
    for row in rows:
        series.setdefault(_series(row), {})[row[swept]] = row["p50_ms"], row["p99_ms"]
    for value in values:
        for name, times in _baselines([row for row in rows if row[swept] == value]).items():
            series.setdefault(name, {})[value] = times
    for name, points in series.items():
        p50, p99 = np.array([points[n] for n in sorted(points)]).T
        axes.errorbar(
            sorted(points), p50, [0 * p50, p99 - p50], marker="o", capsize=3, label=name,
            color=colours.get(name, "grey"),
        )  # fmt: skip
    axes.set(xlabel=_SWEPT[swept], ylabel="ms for each step: p50, up to p99", yscale="log")
    axes.set_xscale("log" if values[0] else "linear")
    axes.set_xticks(values, list(map(str, values)))
    axes.set_xticks([], minor=True)
    log_axis(axes.yaxis)


def _baselines(rows: Sequence[Row]) -> dict[str, tuple[float, float]]:
    """Each row has an eager timing of its own. One mark stands for all of those on one device."""
    timings: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if row["eager_p50_ms"] is not None:
            times = row["eager_p50_ms"], row["eager_p99_ms"]
            timings.setdefault(_eager_series(row), []).append(times)
    return {name: tuple(np.median(times, axis=0)) for name, times in timings.items()}


def _eager_series(row: Row) -> str:
    return f"eager PyTorch{' on the GPU' * row.get('on_gpu', False)} (baseline)"


def _series(row: Row) -> str:
    memory = f", {row['memory_precision']} memory" if row.get("memory_precision") else ""
    verdict = "" if row["parity"] == "passed" else " (parity FAILED)"
    return f"{row['backend']} {row['precision']}{memory}{verdict}"


def _settings(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(f"{_SWEPT[key]} {row[key]}" for key in keys)
