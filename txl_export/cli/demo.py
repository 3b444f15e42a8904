"""txl-export demo"""

from functools import partial
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options
from txl_export.cli.bench import show_bench
from txl_export.cli.build import show_build
from txl_export.cli.export import show_export
from txl_export.cli.output import json_option, print_fields, print_json, print_notes, stages
from txl_export.cli.parity import show_parity

_SHOW: dict[str, Any] = {"export": show_export, "parity": show_parity, "bench": show_bench}
_SHOW["generate"] = partial(print_fields, "Generated")


@click.command()
@options.flag("-o --output", options.PATH, "Keep the bundle and the engines in this folder.")
@options.force_option
@json_option
def demo(as_json: bool, **flags: Any) -> None:
    """Take a small trained model through export, parity, bench and build."""

    def show(name: str, result: Any) -> None:
        if not as_json:
            progress("", 0, 0)
            _SHOW.get(name, show_build)(result)
            click.echo()

    with stages() as progress:
        report = txl.run_demo(**flags, progress=progress, on_result=show)
    if as_json:
        print_json(report)
    print_notes(report["notes"])
    if not report["passed"]:
        raise SystemExit(1)
