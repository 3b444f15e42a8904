"""The pictures of parity and bench reports, drawn from their JSON form."""

import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.bench.report import BenchReport, BenchRow, describe_devices
from txl_export.errors import InputError
from txl_export.optional import require
from txl_export.parity.report import ParityReport
from txl_export.storage import Location
from txl_export.storage.atomic import new_file

_FORMATS = (".png", ".svg", ".pdf")
_SWEPT = {"mem_len": "memory length", "batch": "batch", "segment_len": "segment length"}
_SWEPT["threads"] = "threads"
_FEWEST_FOR_A_CURVE = 3


def check_picture(path: Path) -> None:
    """Fails before the work, so that a bad name doesn't cost the result."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"can't draw to {path}; end its name with one of {', '.join(_FORMATS)}")
    require("matplotlib", "drawing a plot")


def plot_parity(result: ParityReport | Mapping[str, Any], path: Location) -> None:
    """Draws error against segment, for a `ParityReport` or its JSON."""
    report = result if isinstance(result, Mapping) else result.to_dict()
    title = "{backend}, {precision}, against the {reference} reference: ".format(**report)
    title += "passed" if report["passed"] else "FAILED"
    with _figure(Path(path), 9, 4.2, title) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        _draw_errors(left, report, "output", title="Output", ylabel="relative error")
        _draw_errors(right, report, "memory", title="Memory, worst layer")
        _label_log_axis(left.yaxis, lambda value: f"{value:.0e}".replace("e-0", "e-"))


def plot_bench(result: BenchReport | Mapping[str, Any], path: Location) -> None:
    """Draws curves against the setting that varies most, or bars where none varies enough."""
    report = result if isinstance(result, Mapping) else result.to_dict()
    rows, panels = report["results"], defaultdict(list)
    counts = {key: len({row[key] for row in rows}) for key in _SWEPT if key in rows[0]}
    most = max(counts, key=counts.__getitem__)
    swept = most if counts[most] >= _FEWEST_FOR_A_CURVE else None
    for row in rows:
        panels[_settings(row, [k for k in counts if counts[k] > 1 and k != swept])].append(row)
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(map(_series, rows)))}
    columns = min(len(panels), 3 if swept and len(panels) != 4 else 2)
    lines, height = -(-len(panels) // columns), 3.3 if swept else 1.3 + 0.35 * len(colours)
    name = "".join(c if c.isprintable() else "?" for c in Path(report["bundle"]).name)[:40]
    shared = _settings(rows[0], [k for k in counts if counts[k] == 1 and k != "threads"])
    facts = f"Task {report['task']}", name, shared, describe_devices(rows)
    heading = ", ".join(filter(None, facts))
    with _figure(Path(path), max(4.6 * columns, 7), 1 + height * lines, heading) as figure:
        for place, (title, members) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(lines, columns, place, title=title)
            if swept:
                _draw_curves(axes, members, swept, colours)
            else:
                _draw_bars(axes, members, colours)


@contextmanager
def _figure(path: Path, width: float, height: float, title: str) -> Iterator[Any]:
    """Yields a figure to draw on, and then saves it with one legend below all its panels."""
    check_picture(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style), warnings.catch_warnings(), new_file(path) as draft:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script
        yield (figure := Figure((width, height), dpi=110, layout="constrained"))
        pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
        marks = {label: handle for each in pairs for handle, label in each}
        count = 6 if max(map(len, marks)) < 20 else 3 if width > 8 else 2
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=count, frameon=False)
        figure.suptitle(textwrap.fill(title, int(10 * width)))
        figure.savefig(draft, format=path.suffix[1:].lower())


def _label_log_axis(axis: Any, label: Callable[[float], str] = "{:g}".format) -> None:
    low, high = axis.get_view_interval()
    minor = "25" if high < 100 * low else ""
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_minor_formatter(lambda value, _: label(value) if f"{value:e}"[0] in minor else "")
    axis.grid(alpha=0.3)


def _draw_errors(axes: Any, report: Mapping[str, Any], key: str, **labels: str) -> None:
    segments, tolerance, failure = report["segments"], report["tolerance"], report["failure"]
    # A decade of room, which is also the axis's range when no error can be drawn.
    axes.update_datalim([(0, tolerance / 10), (0, tolerance * 2)])
    axes.set(yscale="log", xlabel="segment", xlim=(-0.5, len(segments) - 0.5), **labels)
    axes.axhline(tolerance, color="firebrick", linestyle="--", label="tolerance")
    edge = {"color": "black", "clip_on": False, "transform": axes.get_xaxis_transform()}
    for kind, label in ("drift", "accumulated drift"), ("one_step", "one step"):
        if segments[0][kind] is None:
            continue
        errors = np.array([np.array(segment[kind][key], float).max() for segment in segments])
        axes.plot(np.where(errors > 0, errors, np.nan), marker=".", label=label)
        # Neither of these has a place on a logarithmic axis, so they go on its edges.
        if len(at := np.flatnonzero(~np.isfinite(errors))):
            axes.plot(at, 0 * at + 0.98, "x", label="not finite", **edge)
        if len(at := np.flatnonzero(errors == 0)):
            axes.plot(at, 0 * at + 0.02, "v", label="exactly 0", **edge)
    if failure and failure["kind"] != "divergence":
        axes.axvline(failure["segment"], color="black", linestyle=":", label="first miss")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(axis="y", alpha=0.3)


def _draw_bars(axes: Any, rows: Sequence[BenchRow], colours: Mapping[str, str]) -> None:
    baselines = _baselines(rows)
    bars = [(_series(r), r["p50_ms"], r["p99_ms"], baselines.get(_eager_series(r))) for r in rows]
    bars += [(name, p50, p99, None) for name, (p50, p99) in baselines.items()]
    for place, (name, p50, p99, eager) in enumerate(bars):
        style = {"capsize": 3, "color": colours.get(name, "grey"), "label": name}
        bar = axes.barh(place, p50, 0.7, xerr=[[0], [p99 - p50]], **style)
        time = np.format_float_positional(p50, 3, fractional=False, trim="-")
        gain = f", {eager[0] / p50:.1f}x" if eager else ""
        axes.bar_label(bar, [f"{time} ms{gain}"], padding=6)
    axes.set(xlabel="ms for each step: p50, and a line to p99", yticks=[])
    axes.set_xlim(0, 1.35 * max(p99 for _, _, p99, _ in bars))
    axes.invert_yaxis()


def _draw_curves(axes: Any, rows: list[BenchRow], swept: str, colours: Mapping[str, str]) -> None:
    values, series = sorted({row[swept] for row in rows}), defaultdict(list)
    for value in values:
        here = [row for row in rows if row[swept] == value]
        points = {_series(row): (row["p50_ms"], row["p99_ms"]) for row in here} | _baselines(here)
        for name, times in points.items():
            series[name].append((value, *times))
    for name, curve in series.items():
        at, p50, p99 = np.array(curve).T
        style = {"capsize": 3, "color": colours.get(name, "grey"), "label": name}
        axes.errorbar(at, p50, [0 * p50, p99 - p50], marker="o", **style)
    axes.set(xlabel=_SWEPT[swept], ylabel="ms for each step: p50, up to p99", yscale="log")
    axes.set_xscale("log" if values[0] else "linear")
    axes.set_xticks(values, list(map(str, values)))
    axes.set_xticks([], minor=True)
    _label_log_axis(axes.yaxis)


def _baselines(rows: Sequence[BenchRow]) -> dict[str, tuple[float, float]]:
    """Each row has an eager timing of its own. One mark stands for all of those on one device."""
    timings: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if row["eager_p50_ms"] is not None:
            times = row["eager_p50_ms"], row["eager_p99_ms"]
            timings.setdefault(_eager_series(row), []).append(times)
    return {name: tuple(np.median(times, axis=0)) for name, times in timings.items()}


def _eager_series(row: BenchRow) -> str:
    return f"eager PyTorch{' on the GPU' * row.get('on_gpu', False)} (baseline)"


def _series(row: BenchRow) -> str:
    memory = f", {row['memory_precision']} memory" if row.get("memory_precision") else ""
    verdict = "" if row["parity"] == "passed" else " (parity FAILED)"
    return f"{row['backend']} {row['precision']}{memory}{verdict}"


def _settings(row: BenchRow, keys: Sequence[str]) -> str:
    return ", ".join(f"{_SWEPT[key]} {row[key]}" for key in keys)
