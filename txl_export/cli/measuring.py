"""What `parity` and `bench` share: their text or table, and their form for two ONNX models."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import print_fields, print_json, print_table, stages
from txl_export.errors import InputError

if TYPE_CHECKING:
    from txl_export.bundle import Bundle
    from txl_export.parity import Table

measuring_options = options.combined(
    click.option("--column", metavar="NAME[,NAME]", help="A table's column of text, as for run."),
    click.option(
        "--label", metavar="NAME", help="A table's column of true labels.  [default: label]"
    ),
    click.option(
        "--inputs",
        type=options.PATH,
        metavar="SAMPLE.npz",
        help="Compare two .onnx files, given in place of the bundle, on these inputs.",
    ),
)


def take_table(bundle: Bundle, text: str | None, flags: dict[str, Any]) -> Table | None:
    """Returns the text as a table, if the model gives labels or embeddings instead of tokens."""
    from txl_export.parity import Table

    column, label = flags.pop("column"), flags.pop("label")
    if text and bundle.contract.output == "hidden":
        return Table(text, column, label)
    if column or label:
        raise InputError(
            "--column and --label are for a table, with a model that gives labels; drop them"
        )
    return None


def compare_two_models(
    first: Path,
    second: object,
    inputs: Path | None,
    as_json: bool,
    flags: Collection[str],
    **given: Any,
) -> None:
    """Does the work of `parity` and `bench` for two ONNX files. `flags` are those that apply."""
    from txl_export.bench.graphs import benchmark_models
    from txl_export.bench.report import three_figures

    context = click.get_current_context()
    if not (second and inputs):
        raise InputError("two ONNX models are compared on a sample; give both files, and --inputs")
    for option in (each for each in context.command.params if isinstance(each, click.Option)):
        is_given = (
            context.get_parameter_source(str(option.name)) != click.core.ParameterSource.DEFAULT
        )
        if is_given and option.opts[0] not in ("--inputs", "--json", *flags):
            raise InputError(
                f"{option.opts[0]} is for a bundle; drop it to compare two ONNX models"
            )
    with stages() as progress:
        report = benchmark_models(first, str(second), inputs, progress=progress, **given)
    comparison = report.comparison
    if as_json:
        print_json(report.to_dict())
    else:
        rows = [
            [cost.model, three_figures(cost.timing.p50_ms)]
            + [
                three_figures(n / 1e6) if n else "-"
                for n in (cost.loaded_memory_bytes, cost.peak_memory_bytes)
            ]
            for cost in report.costs
        ]
        print_table("On ONNX Runtime", ["model", "p50, ms", "loaded, MB", "peak, MB"], rows)
        error = f"{comparison.error:.1e} of the largest output (limit {comparison.tolerance:g})"
        verdict = "The outputs agree" if comparison.passed else "The outputs DIFFER"
        print_fields(verdict, {"largest error": error, "speed-up": f"{report.speedup:.2f}x"})
    if not comparison.passed:
        raise SystemExit(1)
