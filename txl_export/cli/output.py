"""Reports go to standard output; notes and progress go to standard error."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import click

from txl_export.optional import installed
from txl_export.progress import StageProgress, no_stages

_LONGEST_ALIGNED_TABLE = 1000  # rows; aligning takes a millisecond for each
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters, so that a terminal shows them and obeys none."""
    return _CONTROLS.sub(lambda at: at[0] if at[0] in keep else ascii(at[0])[1:-1], text)


def print_json(document: Any) -> None:
    click.echo(json.dumps(_finite(document), indent=2, default=str))


def print_json_list(key: str, items: Iterable[Any], rest: Callable[[], Mapping[str, Any]]) -> None:
    """Prints one object, whose list goes out as it comes. Its other keys follow, and sum it up."""
    opening = f"{{\n  {json.dumps(key)}: ["
    for item in items:
        click.echo(f"{opening}\n    {json.dumps(_finite(item))}", nl=False)
        opening = ","
    click.echo(f"{opening.rstrip(',')}\n  ],{json.dumps(_finite(rest()), indent=2)[1:]}")


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_notes(notes: Iterable[str] = (), unknown: int = 0, bundle: Any = None) -> None:
    """Also says if there were `unknown` words, or if the bundle's weights are random."""
    if unknown:
        words = "1 word is" if unknown == 1 else f"{unknown:,} words are"
        note(f"Note: {words} not in the vocabulary, and became its unknown word.")
    if bundle and bundle.manifest.source.random_weights:
        note("Note: The weights are random, so the output means nothing.")
    for text in notes:
        note(f"Note: {text}")


def print_fields(title: str, fields: Mapping[str, Any]) -> None:
    """Prints plain lines that never wrap, so that paths and commands can be copied."""
    shown = {name: value for name, value in fields.items() if value is not None}
    click.secho(printable(title), bold=True)
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        click.echo(printable(f"  {name:<{width}}  {_cell(value)}"))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A very long table is printed as its rows come, with tabs."""
    coming = ([printable(_cell(value)) for value in row] for row in rows)
    cells = list(islice(coming, _LONGEST_ALIGNED_TABLE + 1))
    click.secho(printable(title), bold=True)
    if len(cells) > _LONGEST_ALIGNED_TABLE or not installed("rich"):  # a slim install lacks it
        for line in chain([headers], cells, coming):
            click.echo("\t".join(line).replace("\n", " "))
        return
    from rich import box, console, table

    drawn = table.Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in cells:
        drawn.add_row(*row)
    # Fitting a narrow terminal would cut numbers in two.
    screen = console.Console(width=10**4, markup=False, emoji=False, highlight=False)
    with screen.capture() as captured:
        screen.print(drawn)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def stages(wanted: bool = True) -> Iterator[StageProgress]:
    """Yields a progress bar that a stage with no name hides. Only a terminal gets one."""
    if not wanted or not sys.stderr.isatty() or not installed("rich"):
        yield no_stages
        return
    from rich import console, markup, progress

    # Drawn only when told, so that no thread of its own disturbs a timing.
    quiet: Any = {"transient": True, "auto_refresh": False, "redirect_stdout": False}
    bars = progress.Progress(console=console.Console(stderr=True), **quiet)
    task, drawn_at, drawn_stage = bars.add_task(""), 0.0, ""

    def update(stage: str, done: int, total: int) -> None:
        nonlocal drawn_at, drawn_stage
        if stage != drawn_stage:
            bars.reset(task, description=markup.escape(printable(drawn_stage := stage)))
            (bars.start if stage else bars.stop)()
        elif bars.get_time() - drawn_at < 0.1:
            return
        drawn_at = bars.get_time()
        bars.update(task, completed=done, total=total, refresh=bool(stage))

    with bars:
        yield update


def lengths(config: Mapping[str, Any]) -> str:
    """Names what a model's results depend on, besides its weights and the segment length."""
    clamp = config["clamp_len"] if config["clamp_len"] > 0 else "none"
    return f"memory {config['mem_len']}, clamp {clamp}, same_length {'on' if config['same_length'] else 'off'}"


def size(n_bytes: float) -> str:
    unit = min(int(math.log(max(n_bytes, 1), 1000)), 3)
    return f"{n_bytes / 1000**unit:,.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
