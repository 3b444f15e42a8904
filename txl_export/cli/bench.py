"""txl-export bench"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.measuring import compare_two_models, measuring_options, take_table
from txl_export.cli.output import json_option, note, print_json, print_table, printable, stages

if TYPE_CHECKING:
    from txl_export.bench import BenchReport


@click.command()
@options.bundle_argument
@click.argument("other", required=False, metavar="[OTHER.onnx]")
@measuring_options
@click.option(
    "--backend",
    "backends",
    type=options.CommaList(click.STRING, "name"),
    default=(),
    help=f"Any of {options.BACKENDS_HELP}.  [default: onnxruntime and fused]",
)
@click.option(
    "--precision",
    "precisions",
    type=options.CommaList(click.Choice(options.PRECISIONS), "name"),
    default=(),
    help=f"Any of {', '.join(options.PRECISIONS)}, exported for the run.  [default: the bundle's]",
)
@click.option(
    "--memory-precision",
    "memory_precisions",
    type=options.CommaList(click.Choice(options.MEMORY_PRECISIONS), "name"),
    default=(),
    help=f"Any of {', '.join(options.MEMORY_PRECISIONS)}, for the fused backend's memory.  "
    "[default: by precision]",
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
@click.option(
    "--threads",
    type=options.CommaList(options.THREADS, "n"),
    default=(),
    help="CPU threads.  [default: one for each core]",
)
@options.engine_option
@options.source_option
@click.option(
    "--text",
    metavar="FILE",
    help="Add each row's perplexity on all of this text. For a classifier, give a table, "
    "to add its agreement with fp32 and its accuracy.",
)
@click.option("--ids", type=options.PATH, help="As --text, from the ids in this .npy file.")
@options.raw_option
@click.option(
    "--baseline",
    type=options.PATH,
    help="An earlier run's --json output. Exit 1 if a row's p50 has slowed by more than the noise: "
    "10%, plus half of each run's spread; or if its perplexity has risen by over 0.1%.",
)
@click.option(
    "--budget",
    "budget_ms",
    type=float,
    metavar="MS",
    help="Mark the best row whose p99 fits: the lowest perplexity (with no text, the longest memory "
    "and finest precision), then the most tokens a second. Exit 1 if none fits.",
)
@click.option("--csv", type=options.PATH, help="Also write the results to this CSV file.")
@click.option("--markdown", type=options.PATH, help="Also write the tables to this Markdown file.")
@click.option("--plot", type=options.PATH, help="Draw the latencies to this .png, .svg or .pdf.")
@json_option
def bench(
    bundle: Path,
    other: str | None,
    inputs: Path | None,
    text: str | None,
    ids: Path | None,
    raw: bool | None,
    csv: Path | None,
    markdown: Path | None,
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure latency beside eager PyTorch, with the memory full.

    Lists such as --batch 1,8,32 sweep every combination. Given two .onnx files and --inputs, it
    measures those instead.
    """
    from txl_export.bench import plot_bench, run_benchmark
    from txl_export.bundle import Bundle
    from txl_export.cli.context import read_tokens
    from txl_export.cli.destinations import check_destinations
    from txl_export.storage.atomic import new_file
    from txl_export.storage.figures import check_picture

    if other or inputs:
        given = {"steps": settings["steps"], "threads": max(settings["threads"], default=None)}
        compare_two_models(bundle, other, inputs, as_json, ("--steps", "--threads"), **given)
        return
    opened = Bundle(bundle)
    if plot:
        check_picture(plot)
    outputs = {"--csv": csv, "--markdown": markdown, "--plot": plot}
    check_destinations(outputs, opened, [text, ids, settings["baseline"]])
    table = take_table(opened, text, settings)
    tokens = None if table else read_tokens(opened, text, ids, raw)
    with stages() as progress:
        report = run_benchmark(opened, text=tokens, table=table, progress=progress, **settings)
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
            plot_bench(report, plot)
    for remark in report.notes:
        note(f"Note: {remark}")
    for problem in report.problems:
        note(str(problem))
    if report.problems:
        raise SystemExit(report.problems[0].exit_status)


def show_bench(report: BenchReport) -> None:
    """What all rows share is said once, so that the tables fit a terminal."""
    from txl_export.bench.row import describe

    shared = report.shared_settings()
    click.echo(", ".join(filter(None, (f"Timed task {report.task}", describe(shared)))))
    for title, table in report.tables(without=shared).items():
        print_table(title, *table)
    for line in (*report.conclusions(), report.describe_machine()):
        click.echo(printable(line))
