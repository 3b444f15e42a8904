"""txl-export bench"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_json, print_table, printable, stages

if TYPE_CHECKING:
    from txl_export.bench import BenchReport

_SHARED = {"mem_len": "memory {}", "batch": "batch {}", "segment_len": "segment {}"}


@click.command()
@options.bundle_argument
@click.option(
    "--backend",
    "backends",
    type=options.CommaList(click.STRING, "name"),
    default=(),
    help=f"Any of {options.BACKENDS_HELP}.",
)
@click.option(
    "--precision",
    "precisions",
    type=options.CommaList(click.Choice(options.PRECISIONS), "name"),
    default=(),
    help=f"Any of {', '.join(options.PRECISIONS)}, exported for the run.  [default: the bundle's]",
)
@click.option(
    "--mem-len",
    "mem_lens",
    type=options.CommaList(options.MEM_LEN, "n"),
    default=(),
    help="Memory lengths, exported for the run.  [default: the bundle's]",
)
@click.option(
    "--batch",
    "batches",
    type=options.CommaList(options.BATCH, "n"),
    default=(),
    help="Streams in each step.  [default: 1]",
)
@click.option(
    "--segment-len",
    "segment_lens",
    type=options.CommaList(options.SEGMENT_LEN, "n"),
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
    from txl_export.bench import run_benchmark
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.storage.atomic import new_file

    opened = Bundle(bundle)
    if plot:
        plots.check_destination(plot)
    check_destinations({"--csv": csv, "--markdown": markdown, "--plot": plot}, opened)
    with stages() as progress:
        report = run_benchmark(opened, progress=progress, **settings)
    try:
        if as_json:
            print_json(report.to_dict())
        else:
            show_bench(report)
    finally:  # a reader that left early doesn't cost the files
        for path, render in (csv, report.to_csv), (markdown, report.to_markdown):
            if path:
                with new_file(path) as draft:
                    draft.write_bytes(render().encode(errors="replace"))
        if plot:
            plots.plot_bench(report.to_dict(), plot)
    for text in report.notes:
        note(f"Note: {text}")
    for summary in dict.fromkeys(
        row.parity.summary for row in report.rows if not row.parity.passed
    ):
        note(f"Parity {summary}")
    if not report.passed:
        raise SystemExit(1)


def show_bench(report: BenchReport) -> None:
    """What all rows share is said once, so that the tables fit a terminal."""
    shared = report.shared_settings()
    said = ", ".join(_SHARED.get(key, "{}").format(value) for key, value in shared.items())
    if said:
        click.echo(f"Timed {said}")
    for title, table in report.tables(without=shared).items():
        print_table(title, *table)
    click.echo(printable(report.describe_machine()))
