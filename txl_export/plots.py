"""Pictures of parity and benchmark reports, drawn from their JSON form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.atomic import new_file
from txl_export.errors import InputError
from txl_export.optional import require

_FORMATS = (".png", ".svg", ".pdf")
_SWEPT = {"mem_len": "memory length", "batch": "batch", "segment_len": "segment length"}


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

    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style):
        drawing = Figure((width, height), dpi=110, layout="constrained")
        yield drawing
        with new_file(path) as draft:
            drawing.savefig(draft, format=path.suffix[1:].lower())


def log_axis(axis: Any) -> None:
    """Plain numbers on a logarithmic axis."""
    low, high = axis.get_view_interval()
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(
        lambda value, _: f"{value:g}" if high < 40 * low and f"{value:e}"[0] in "25" else ""
    )
    axis.grid(alpha=0.3)


def plot_parity(report: Mapping[str, Any], path: Path) -> None:
    segments = report["segments"]
    with figure(path, 9, 3.8) as drawing:
        panels = drawing.subplots(1, 2, sharey=True)
        for axes, key, title in zip(
            panels, ("output", "memory"), ("Output", "Memory, worst layer"), strict=True
        ):
            for kind, label in ("drift", "accumulated drift"), ("one_step", "one step"):
                if segments[0][kind] is not None:
                    axes.plot(
                        [np.max(segment[kind][key]) for segment in segments],
                        marker=".",
                        label=label,
                    )
            axes.axhline(report["tolerance"], color="firebrick", linestyle="--", label="tolerance")
            if report["failure"]:
                axes.axvline(
                    report["failure"]["segment"], color="black", linestyle=":", label="first miss"
                )
            axes.set(title=title, xlabel="segment", yscale="log")
            axes.xaxis.get_major_locator().set_params(integer=True)
            log_axis(axes.yaxis)
        panels[0].set_ylabel("relative error")
        panels[0].legend(frameon=False)
        verdict = "passed" if report["passed"] else "FAILED"
        drawing.suptitle(
            f"{report['backend']}, {report['precision']}, against the {report['reference']} reference: {verdict}"
        )


def plot_bench(report: Mapping[str, Any], path: Path) -> None:
    """Latency against the setting that varies most, with a panel for each value of the others."""
    rows = report["results"]
    swept = max(_SWEPT, key=lambda key: len({row[key] for row in rows}))
    panels: dict[str, dict[str, dict[int, tuple[float, float]]]] = {}
    for row in rows:
        lines = panels.setdefault(
            ", ".join(f"{_SWEPT[key]} {row[key]}" for key in _SWEPT if key != swept), {}
        )
        label = f"{row['backend']} {row['precision']}" + (
            " (parity FAILED)" * (row["parity"] != "passed")
        )
        lines.setdefault(label, {})[row[swept]] = row["p50_ms"], row["p99_ms"]
        if row["eager_p50_ms"] is not None:
            lines.setdefault("eager baseline", {})[row[swept]] = (
                row["eager_p50_ms"],
                row["eager_p99_ms"],
            )
    columns = min(len(panels), 3)
    height = -(-len(panels) // columns)
    with figure(path, 2.5 + 3.5 * columns, 3.8 * height) as drawing:
        for place, (title, lines) in enumerate(panels.items(), start=1):
            axes = drawing.add_subplot(height, columns, place)
            for label, points in lines.items():
                x, (p50, p99) = sorted(points), np.array([points[n] for n in sorted(points)]).T
                colour = "grey" if label == "eager baseline" else None
                axes.errorbar(
                    x, p50, [0 * p50, p99 - p50], marker="o", capsize=3, label=label, color=colour
                )
            axes.set(
                title=title,
                xlabel=_SWEPT[swept],
                ylabel="ms for each step: p50, up to p99",
                yscale="log",
            )
            axes.set_xscale("log" if min(x) else "linear")
            axes.set_xticks(x, list(map(str, x)))
            axes.set_xticks([], minor=True)
            log_axis(axes.yaxis)
        drawing.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        drawing.suptitle(Path(report["bundle"]).name)
