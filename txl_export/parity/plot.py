"""A parity report's picture, drawn from its JSON form."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.parity.report import ParityReport
from txl_export.storage.figures import add_legend, figure, log_axis


def plot_parity(result: ParityReport | Mapping[str, Any], path: str | os.PathLike[str]) -> None:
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
        add_legend(drawing)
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
    if report["failure"] and report["failure"]["kind"] != "divergence":
        axes.axvline(report["failure"]["segment"], color="black", linestyle=":", label="first miss")
    axes.set_xlim(-0.5, len(segments) - 0.5)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(axis="y", alpha=0.3)
