"""txl-export fuse"""

from pathlib import Path

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_fields, print_json, stages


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
