"""Prints a benchmark's table, and puts it between its markers in the docs or the README."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from txl_export.backends.cpu.binding import instruction_sets
from txl_export.machine import describe_machine

ROOT = Path(__file__).parents[1]

write_option = click.option(
    "--write/--no-write", default=True, show_default=True, help="Update the table in the docs."
)


def publish(
    name: str,
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    write: bool,
    note: str = "",
    *,
    machine: bool = True,
) -> None:
    lines = [headers, ["---"] * len(headers), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    text = f"{table}\n\n{_machine() if machine else ''} {note}".strip()
    click.echo(text)
    if not write:
        return
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    pages = [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if start in p.read_text()]
    if len(pages) != 1:
        raise click.ClickException(
            f"{len(pages)} pages have a place marked {start.strip()}; mark one"
        )
    place = re.compile(f"{start}.*?{end}", re.DOTALL)
    pages[0].write_text(place.sub(lambda _: f"{start}{text}\n{end}", pages[0].read_text()))


def _machine() -> str:
    machine = describe_machine()
    return (
        f"On {machine['cores']} cores of {machine['cpu'].split(' (')[0]} ({instruction_sets()[0]})."
    )
