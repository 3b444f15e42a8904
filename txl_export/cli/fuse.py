"""txl-export fuse, and the form of `parity` and `bench` that compares two ONNX models."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import txl_export as txl
from txl_export.cli.options import PATH, flag, refuse
from txl_export.cli.output import json_option, note, print_fields, print_json, print_table, stages

_TOLERANCE = "The largest difference to allow, relative to an output's largest value."


@click.command()
@click.argument("model", type=PATH)
@flag("--inputs", PATH, "An .npz file with a sample array for each input, by name.", required=True)
@flag("-o --output", PATH, "The .onnx file to write.", required=True)
@flag("--tolerance", float, _TOLERANCE, "1e-4, or 0.01 in fp16")
@json_option
def fuse(model: Path, inputs: Path, output: Path, tolerance: float | None, as_json: bool) -> None:
    """Replace the relative attention in any ONNX model with the fused operator.

    The result runs in stock ONNX Runtime, in memory that grows only in proportion to the length.
    It is written only if it agrees with the original. With nothing to fuse, the exit status is 1.
    """
    with stages() as progress:
        report = txl.fuse_model(model, inputs, output, tolerance=tolerance, progress=progress)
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


def compare_two_models(first: Path, second: str | None, allowed: str, **given: Any) -> None:
    """Of the running command's flags, only those that are `allowed` apply to two ONNX files."""
    from txl_export.bench.report import megabytes, three_figures

    context = click.get_current_context()
    inputs = context.params["inputs"]
    refuse(not (second and inputs), "To compare two ONNX models, give both files, and --inputs.")
    for option in (each for each in context.command.params if isinstance(each, click.Option)):
        is_given = context.get_parameter_source(str(option.name)) != ParameterSource.DEFAULT
        if is_given and option.opts[0] not in ("--inputs", "--json", *allowed.split()):
            raise click.UsageError(f"{option.opts[0]} is for a bundle; drop it.")
    with stages() as progress:
        report = txl.benchmark_models(first, str(second), inputs, progress=progress, **given)
    found = report.to_dict()
    if context.params["as_json"]:
        print_json(found)
    else:
        sizes = "loaded_memory_bytes", "peak_memory_bytes"
        rows = [
            [row["model"], three_figures(row["p50_ms"]), *(megabytes(row[key]) for key in sizes)]
            for row in found["results"]
        ]
        print_table("On ONNX Runtime", ["model", "p50, ms", "loaded, MB", "peak, MB"], rows)
        error = "{error:.1e} of the largest output (limit {tolerance:g})".format(**found)
        verdict = "The outputs agree" if found["passed"] else "The outputs DIFFER"
        print_fields(verdict, {"largest error": error, "speed-up": f"{report.speedup:.2f}x"})
    if not found["passed"]:
        raise SystemExit(1)
