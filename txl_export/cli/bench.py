"""txl-export bench"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_json, print_table, printable, stages

if TYPE_CHECKING:
    from txl_export.bench import BenchReport

_NUMBERS = options.CommaList(click.INT, "n")


@click.command()
@options.bundle_argument
@click.option(
    "--backend",
    "backends",
    type=options.CommaList(click.STRING, "name"),
    default=(),
    help=f"Of {options.BACKENDS_HELP}.",
)
@click.option(
    "--precision",
    "precisions",
    type=options.CommaList(click.Choice(options.PRECISIONS), "name"),
    default=(),
    help="Export these for the run.  [default: the bundle's]",
)
@click.option(
    "--mem-len",
    "mem_lens",
    type=_NUMBERS,
    default=(),
    help="Export these for the run.  [default: the bundle's]",
)
@click.option(
    "--batch", "batches", type=_NUMBERS, default=(), help="Streams in each step.  [default: 1]"
)
@click.option(
    "--segment-len",
    "segment_lens",
    type=_NUMBERS,
    default=(),
    help="Tokens in each step.  [default: the bundle's, and 1]",
)
@click.option(
    "--task",
    type=click.Choice(["score", "sample"]),
    default="score",
    show_default=True,
    help="End each step with losses, or with a sampled token.",
)
@click.option("--steps", type=int, default=50, show_default=True, help="Timed steps for each row.")
@click.option(
    "--eager/--no-eager", default=True, show_default=True, help="Time the PyTorch reference too."
)
@click.option(
    "--cold-start/--no-cold-start",
    default=True,
    show_default=True,
    help="Measure start-up and peak memory in a new process.",
)
@options.machine_options
@click.option("--csv", type=options.PATH, help="Also write the results to this CSV file.")
@click.option("--markdown", type=options.PATH, help="Also write the tables to this Markdown file.")
@click.option("--plot", type=options.PATH, help="Draw the latencies to this .png, .svg or .pdf.")
@json_option
def bench(
    bundle: Path,
    csv: Path | None,
    markdown: Path | None,
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure latency beside eager PyTorch, with the memory full.

    Lists such as --batch 1,8,32 sweep every combination.
    """
    from txl_export import plots
    from txl_export.atomic import new_file
    from txl_export.bench import run_benchmark

    if plot:
        plots.check_destination(plot)
    with stages() as progress:
        report = run_benchmark(bundle, progress=progress, **settings)
    if as_json:
        print_json(report.to_dict())
    else:
        show_bench(report)
    for text in report.notes:
        note(f"Note: {text}")
    for path, render in (csv, report.to_csv), (markdown, report.to_markdown):
        if path:
            with new_file(path) as draft:
                draft.write_bytes(render().encode(errors="replace"))
    if plot:
        plots.plot_bench(report.to_dict(), plot)
    for summary in dict.fromkeys(
        row.parity.summary for row in report.rows if not row.parity.passed
    ):
        note(f"Parity {summary}")
    if not report.passed:
        raise SystemExit(1)


def show_bench(report: BenchReport) -> None:
    for title, table in report.tables().items():
        print_table(title, *table)
    click.echo(printable(report.describe_machine()))
