"""What the reports' plots share: the file, the style, an axis and the legend."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from txl_export.errors import InputError
from txl_export.optional import require
from txl_export.storage.atomic import new_file

_FORMATS = (".png", ".svg", ".pdf")


def check_picture(path: Path) -> None:
    """Call it before the work, so that a bad name doesn't cost the result."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"can't draw to {path}; end its name with one of {', '.join(_FORMATS)}")
    require("matplotlib", "drawing a plot")


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    check_picture(path)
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


def add_legend(drawing: Any) -> None:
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
