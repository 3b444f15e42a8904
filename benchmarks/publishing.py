"""Prints a benchmark's table, and puts it in docs/benchmarks.md between its markers."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from txl_export.machine.description import describe_machine

DOCS = Path(__file__).parents[1] / "docs"

write_option = click.option(
    "--write/--no-write", default=True, show_default=True, help="Update docs/benchmarks.md."
)


def publish(
    name: str, headers: Sequence[str], rows: Sequence[Sequence[object]], write: bool, note: str = ""
) -> None:
    lines = [headers, ["---"] * len(headers), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    text = f"{table}\n\n{_machine()} {note}".strip()
    click.echo(text)
    if write:
        page = DOCS / "benchmarks.md"
        start, end = f"<!-- {name} -->\n", "<!-- end -->"
        place = re.compile(f"{start}.*?{end}", re.DOTALL)
        updated, found = place.subn(lambda _: f"{start}{text}\n{end}", page.read_text())
        if found != 1:
            raise click.ClickException(f"{page} has no place marked {start.strip()}; add one")
        page.write_text(updated)


def _machine() -> str:
    machine = describe_machine()
    versions = machine["versions"]
    runtime = versions.get("onnxruntime-gpu") or versions["onnxruntime"]
    return (
        f"Measured on {machine['cores']} cores of {machine['cpu']}, "
        f"with ONNX Runtime {runtime} and torch {versions['torch']}."
    )
