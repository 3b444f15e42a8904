"""txl-export bench"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.fuse import compare_two_models
from txl_export.cli.options import PATH, CommaList, flag, valued
from txl_export.cli.parity import sample_options, take_sample

_MEMORY_TYPES = options.MEMORY_PRECISIONS
_BACKENDS, _TASKS = CommaList(click.STRING, "name"), click.Choice(["score", "sample"])


def _listed(names: str, item: Any, text: str, default: object = "the bundle's") -> Any:
    if isinstance(item, tuple):
        return flag(names, CommaList(item, "name"), f"{text}: any of {', '.join(item)}.", default)
    return flag(names, CommaList(item), f"{text}.", default)


@click.command()
@options.bundle_argument
@click.argument("other", required=False, metavar="[OTHER.onnx]")
@flag("--backend backends", _BACKENDS, f"Any of {options.BACKENDS_HELP}.", "onnxruntime and fused")
@_listed("--precision precisions", options.PRECISIONS, "Precisions, exported for the run")
@_listed("--memory-precision memory_precisions", _MEMORY_TYPES, "Fused memories", "by precision")
@_listed("--mem-len mem_lens", options.MEM_LEN, "Memory lengths, exported for the run")
@_listed("--batch batches", options.BATCH, "Streams in each step", 1)
@_listed("--segment-len segment_lens", options.SEGMENT_LEN, "Tokens a step", "the bundle's, and 1")
@_listed("--threads", options.THREADS, "CPU threads", "one for each core")
@valued("--task", "score", "End each step with losses, or with a sampled token.", type=_TASKS)
@valued("--steps", 50, "Timed steps for each row.")
@valued("--eager/--no-eager", True, "Time the PyTorch reference too.")
@valued("--cold-start/--no-cold-start", True, "Measure start-up and peak memory in a new process.")
@options.engine_option
@options.source_option
@flag("--text", "FILE", "Add each row's perplexity on all of this text, or see below for a table.")
@sample_options
@flag("--baseline", PATH, "An earlier run's --json output. Exit 1 if a row has got worse.")
@flag("--budget budget_ms", float, "Mark the best row whose p99 fits, or exit 1.", metavar="MS")
@flag("--csv", PATH, "Also write the results to this CSV file.")
@flag("--markdown", PATH, "Also write the tables to this Markdown file.")
@flag("--plot", PATH, "Draw the latencies to this .png, .svg or .pdf.")
@output.json_option
def bench(bundle: Path, other: str | None, as_json: bool, **flags: Any) -> None:
    """Measure latency beside eager PyTorch, with the memory full.

    Lists such as --batch 1,8,32 sweep every combination. For a classifier, --text is a table, which
    adds each row's agreement with fp32 and its accuracy. Given two .onnx files and --inputs, it
    measures those instead.

    A row is worse than its baseline if its p50 has slowed by more than 10% plus half of each run's
    spread, or if its perplexity or accuracy is over 0.1% worse. The best row has the best perplexity
    or accuracy (with no text, the longest memory and finest precision), then the most tokens a second.
    """
    from txl_export.storage.atomic import new_file

    if flags.pop("inputs") or other:
        given = {"steps": flags["steps"], "threads": max(flags["threads"] or [None])}
        return compare_two_models(bundle, other, "--steps --threads", **given)
    paths = {f"--{name}": flags.pop(name) for name in ("csv", "markdown", "plot")}
    text, table = take_sample(opened := txl.Bundle(bundle), flags, paths, flags["baseline"])
    with output.stages() as progress:
        report = txl.run_benchmark(opened, text=text, table=table, progress=progress, **flags)
    try:
        if as_json:
            output.print_json(report.to_dict())
        else:
            show_bench(report)
    finally:  # a reader that left early doesn't cost the files
        for name, render in ("--csv", report.to_csv), ("--markdown", report.to_markdown):
            if paths[name]:
                with new_file(paths[name]) as draft:
                    draft.write_bytes(render().encode(errors="replace"))
        if paths["--plot"]:
            txl.plot_bench(report, paths["--plot"])
    output.print_notes(report.notes, report.unknown)
    for problem in report.problems:
        output.note(str(problem))
    raise SystemExit(next((problem.exit_status for problem in report.problems), 0))


def show_bench(report: txl.BenchReport) -> None:
    """What all rows share is said once, so that the tables fit a terminal."""
    from txl_export.bench.report import SETTINGS, describe

    shared = {k: report.rows[0][k] for k in SETTINGS if len({row[k] for row in report.rows}) == 1}
    click.echo(", ".join(filter(None, (f"Timed task {report.task}", describe(shared)))))
    for title, table in report.tables(without=shared).items():
        output.print_table(title, *table)
    for line in report.conclusions():
        click.echo(output.printable(line))
