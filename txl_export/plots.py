"""Pictures of parity and benchmark reports, drawn from their JSON form."""

import os
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from txl_export.errors import InputError
from txl_export.optional import require
from txl_export.storage.atomic import new_file

_FORMATS = (".png", ".svg", ".pdf")
_SWEPT = {"mem_len": "memory length", "batch": "batch", "segment_len": "segment length"}
_EAGER = "eager PyTorch (baseline)"
_FEWEST_FOR_A_CURVE = 3

Row = Mapping[str, Any]


class Reportable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def check_destination(path: Path) -> None:
    """Call it before the work, so that a bad name doesn't cost the result."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"can't draw to {path}; end its name with one of {', '.join(_FORMATS)}")
    require("matplotlib", "drawing a plot")


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    check_destination(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # a name in a script that the font lacks
        drawing = Figure((width, height), dpi=110, layout="constrained")
        yield drawing
        with new_file(path) as draft:
            drawing.savefig(draft, format=path.suffix[1:].lower())


def log_axis(axis: Any, label: Callable[[float], str] = "{:g}".format) -> None:
    """Plain numbers on a logarithmic axis."""
    low, high = axis.get_view_interval()
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_minor_formatter(
        lambda value, _: label(value) if high < 100 * low and f"{value:e}"[0] in "25" else ""
    )
    axis.grid(alpha=0.3)


def plot_parity(result: Reportable | Row, path: str | os.PathLike[str]) -> None:
    """Error against segment, for a `ParityReport` or its JSON."""
    report = result if isinstance(result, Mapping) else result.to_dict()
    with figure(Path(path), 9, 4.2) as drawing:
        panels = drawing.subplots(1, 2, sharey=True)
        titles = {"output": "Output", "memory": "Memory, worst layer"}
        for axes, (key, title) in zip(panels, titles.items(), strict=True):
            _draw_errors(axes, report, key)
            axes.set(title=title, xlabel="segment")
        panels[0].set_ylabel("relative error")
        log_axis(panels[0].yaxis, lambda value: f"{value:.0e}".replace("e-0", "e-"))
        _legend(drawing)
        verdict = "passed" if report["passed"] else "FAILED"
        drawing.suptitle(
            f"{report['backend']}, {report['precision']}, against the {report['reference']} reference: {verdict}"
        )


def _draw_errors(axes: Any, report: Mapping[str, Any], key: str) -> None:
    segments = report["segments"]
    tolerance = report["tolerance"]
    # A decade of room, which is also the axis's range when no error can be drawn.
    axes.update_datalim([(0, tolerance / 10), (0, tolerance * 2)])
    axes.set_yscale("log")
    axes.axhline(tolerance, color="firebrick", linestyle="--", label="tolerance")
    for kind, label in ("drift", "accumulated drift"), ("one_step", "one step"):
        if segments[0][kind] is None:
            continue
        errors = np.array([segment[kind][key] for segment in segments], float)
        errors = errors.reshape(len(segments), -1).max(axis=1)
        axes.plot(np.where(errors > 0, errors, np.nan), marker=".", label=label)
        # Neither has a place on a logarithmic axis, so they go on its edges.
        edges = (
            ("not finite", ~np.isfinite(errors), 0.98, "x"),
            ("exactly 0", errors == 0, 0.02, "v"),
        )
        for name, found, height, marker in edges:
            if found.any():
                axes.plot(
                    np.flatnonzero(found), np.full(found.sum(), height), marker, color="black",
                    label=name, clip_on=False, transform=axes.get_xaxis_transform(),
                )  # fmt: skip
    if report["failure"]:
        axes.axvline(report["failure"]["segment"], color="black", linestyle=":", label="first miss")
    axes.set_xlim(-0.5, len(segments) - 0.5)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(axis="y", alpha=0.3)


def plot_bench(result: Reportable | Row, path: str | os.PathLike[str]) -> None:
    """Curves against the setting that varies most, or bars where none varies enough."""
    report, path = result if isinstance(result, Mapping) else result.to_dict(), Path(path)
    rows = report["results"]
    counts = {key: len({row[key] for row in rows}) for key in _SWEPT}
    swept = max(counts, key=counts.__getitem__)
    curves = counts[swept] >= _FEWEST_FOR_A_CURVE
    shared = [key for key in _SWEPT if counts[key] == 1]
    apart = [key for key in _SWEPT if key not in shared and not (curves and key == swept)]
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
        _legend(drawing)
        name = "".join(c if c.isprintable() else "?" for c in Path(report["bundle"]).name)
        facts = (
            name[:40],
            _settings(rows[0], shared),
            "; ".join(dict.fromkeys(r["device"] for r in rows)),
        )
        drawing.suptitle(
            textwrap.fill(", ".join(filter(None, facts)), int(10 * drawing.get_figwidth()))
        )


def _draw_bars(axes: Any, rows: Sequence[Row], colours: Mapping[str, str]) -> None:
    bars = [(_series(row), row["p50_ms"], row["p99_ms"], row["speedup"]) for row in rows]
    if rows[0]["eager_p50_ms"] is not None:
        # Each row has an eager timing of its own, taken in turns with it.
        eager = np.median([(row["eager_p50_ms"], row["eager_p99_ms"]) for row in rows], axis=0)
        bars.append((_EAGER, eager[0], eager[1], None))
    for place, (name, p50, p99, speedup) in enumerate(bars):
        bar = axes.barh(
            place, p50, 0.7, xerr=[[0], [p99 - p50]], capsize=3, color=colours.get(name, "grey"), label=name
        )  # fmt: skip
        gain = "" if speedup is None else f", {speedup:.1f}x"
        axes.bar_label(
            bar,
            [f"{np.format_float_positional(p50, 3, fractional=False, trim='-')} ms{gain}"],
            padding=6,
        )
    axes.set(xlabel="ms for each step: p50, and a line to p99", yticks=[])
    axes.set_xlim(0, 1.35 * max(p99 for _, _, p99, _ in bars))
    axes.invert_yaxis()


def _draw_curves(axes: Any, rows: Sequence[Row], swept: str, colours: Mapping[str, str]) -> None:
    series: dict[str, dict[int, tuple[float, float]]] = {}
    for row in rows:
        series.setdefault(_series(row), {})[row[swept]] = row["p50_ms"], row["p99_ms"]
    for row in rows:
        if row["eager_p50_ms"] is not None:
            series.setdefault(_EAGER, {})[row[swept]] = row["eager_p50_ms"], row["eager_p99_ms"]
    for name, points in series.items():
        p50, p99 = np.array([points[n] for n in sorted(points)]).T
        axes.errorbar(
            sorted(points), p50, [0 * p50, p99 - p50], marker="o", capsize=3, label=name,
            color=colours.get(name, "grey"),
        )  # fmt: skip
    values = sorted({row[swept] for row in rows})
    axes.set(xlabel=_SWEPT[swept], ylabel="ms for each step: p50, up to p99", yscale="log")
    axes.set_xscale("log" if values[0] else "linear")
    axes.set_xticks(values, list(map(str, values)))
    axes.set_xticks([], minor=True)
    log_axis(axes.yaxis)


def _series(row: Row) -> str:
    return f"{row['backend']} {row['precision']}" + " (parity FAILED)" * (row["parity"] != "passed")


def _settings(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(f"{_SWEPT[key]} {row[key]}" for key in keys)


def _legend(drawing: Any) -> None:
    """One for all the panels, below them, where it hides nothing."""
    entries = {
        label: handle
        for axes in drawing.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = 6 if max(map(len, entries)) < 20 else 3 if drawing.get_figwidth() > 8 else 2
    drawing.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
    )
