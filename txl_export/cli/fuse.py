"""txl-export fuse"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_fields, print_json, print_table, stages
from txl_export.errors import InputError

two_models_option = click.option(
    "--inputs",
    type=options.PATH,
    metavar="SAMPLE.npz",
    help="Compare two .onnx files, given in place of the bundle, on these inputs.",
)


@click.command()
@click.argument("model", type=options.PATH)
@click.option(
    "--inputs",
    type=options.PATH,
    required=True,
    help="An .npz file with a sample array for each of the model's inputs, by name.",
)
@click.option("-o", "--output", type=options.PATH, required=True, help="The .onnx file to write.")
@click.option(
    "--tolerance",
    type=float,
    help="The largest difference to allow, relative to an output's largest value.  "
    "[default: 1e-4, or 0.01 in fp16]",
)
@json_option
def fuse(model: Path, inputs: Path, output: Path, tolerance: float | None, as_json: bool) -> None:
    """Replace the relative attention in any ONNX model with the fused operator.

    The result runs in stock ONNX Runtime, in memory that grows only in proportion to the length.
    It is written only if it agrees with the original. With nothing to fuse, the exit status is 1.
    """
    from txl_export.fuse import fuse_model

    with stages() as progress:
        report = fuse_model(model, inputs, output, tolerance=tolerance, progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        if report.fused:
            error, count = max(check.error for check in report.checks), len(report.checks)
            dense = f"{report.dense_masks} still take the model's own length by length mask"
            facts = {
                "fused": f"{report.fused} attention{'s' * (report.fused > 1)}",
                "checked": f"largest relative error {error:.1e}, on {count} sets of inputs",
                "masks": dense if report.dense_masks else None,
            }
            print_fields(f"Wrote {output}", facts)
        if report.skipped:
            print_fields("Left alone", {each["node"]: each["reason"] for each in report.skipped})
    if not report.fused:
        note(f"Nothing was written, because {model} has no relative attention that can be fused.")
        raise SystemExit(1)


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
