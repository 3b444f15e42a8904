"""txl-export parity"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.fuse import compare_two_models
from txl_export.cli.options import PATH, flag

_UNCHECKED = (
    "that your own code uses these settings and lengths, since parity's reference shares them; "
    "--against FILE.npz checks that"
)
_REFERENCES = click.Choice(["auto", "eager", "recorded"])
sample_options = options.combined(
    flag("--ids", PATH, "Use the ids in this .npy file, in place of a text."),
    options.raw_option,
    flag("--column", "NAME[,NAME]", "A table's column of text, as for run."),
    flag("--label", "NAME", "A table's column of true labels.", "label"),
    flag("--inputs", PATH, "Compare two .onnx files on the sample inputs in this .npz file."),
)


@click.command()
@options.bundle_argument
@click.argument("text", required=False, metavar="[TEXT_FILE]")
@flag("--segment-len", options.SEGMENT_LEN, "Tokens in each step.", "the bundle's maximum")
@flag("--turnovers", int, "How often to refill the memory.", 3)
@flag("--seed", int, "For the random ids and the ragged row's lengths.", 0)
@options.valued("--reference", "auto", "auto is eager, if it can run here.", type=_REFERENCES)
@flag("--tolerance", float, "The relative error to allow.", "by precision")
@flag("--plot", PATH, "Draw error against segment to this .png, .svg or .pdf.")
@flag("--save-failure", PATH, "Save a failing step to this folder, for Polygraphy.")
@sample_options
@options.against_option
@options.backend_options
@output.json_option
def parity(bundle: Path, plot: Path | None, as_json: bool, **flags: Any) -> None:
    """Check a bundle against the reference, segment by segment.

    With no --backend, it checks every form of the bundle that this machine's CPU can run. One
    stream takes the longest segments; the other is ragged, with lengths that include 0 and 1.
    For a classifier, TEXT_FILE is a table, and it reports how many of its labels change.
    Given two .onnx files and --inputs, it compares those instead.

    \b
    The columns, of which the last two decide:
      largest error  In any log-probability, in nats.
      top-1          The share of positions at which both favour the same token.
      output         The outputs' RMS error, over the reference's standard
                     deviation (or over 1, if that is more).
      memory         The worst state's RMS error, over the memory's RMS.
    """
    if flags.pop("inputs") or str(flags["text"]).endswith(".onnx"):
        given = options.take(flags, "threads tolerance")
        return compare_two_models(bundle, flags["text"], "--threads --tolerance", steps=1, **given)
    opened, folder = txl.Bundle(bundle), flags.pop("save_failure")
    ids, table = take_sample(opened, flags, {"--plot": plot}, flags["against"])
    with output.stages() as update:
        progress = partial(update, "Comparing")
        report = txl.check_parity(opened, ids=ids, table=table, progress=progress, **flags)
    if as_json:
        output.print_json(report.to_dict())
    else:
        _show_segments(report)
        show_parity(report)
    output.print_notes(report.notes, report.unknown)
    if plot:
        txl.plot_parity(report, plot)
    if report.failure and folder:
        from txl_export.parity.polygraphy_case import save_case

        command = save_case(opened, report.failure, folder, flags["engine"])
        output.note(f"To run the failing step again: {command}")
    if as_json and not report.passed:
        output.note(f"Parity {report.summary}")
    raise SystemExit(int(not report.passed))


def take_sample(
    bundle: txl.Bundle, flags: dict[str, Any], outputs: dict[str, Path | None], other_input: Any
) -> tuple[txl.TextFile | Path | None, txl.Table | None]:
    """Checks the files of `parity` or `bench`. Returns a text or ids, or a table for a classifier."""
    from txl_export.bench.plots import check_picture

    text, ids, column, label = options.take(flags, "text ids column label").values()
    options.refuse(text and ids, "Give a text file or --ids, not both.")
    if plot := outputs["--plot"]:
        check_picture(plot)
    options.check_destinations(outputs, bundle, [text, ids, other_input])
    if text and bundle.contract.output == "hidden":
        return None, txl.Table(text, column, label)
    options.refuse(column or label, "--column and --label are for a table, with a classifier.")
    return txl.TextFile(text) if text else ids, None


def show_parity(report: txl.ParityReport) -> None:
    fields = {
        "backend": f"{report.backend}, {report.precision}, {report.device}",
        "ran": ", ".join(report.files) or None,
        "reference": report.reference_detail,
        "tolerance": f"{report.tolerance:g}, on relative errors",
    }
    if (change := report.perplexity_change) is not None:
        total, covered = report.text_tokens, report.text_covered
        scope = f"{report.tokens:,} random ids"
        if total and covered == total:
            scope = f"all {total:,} tokens of the text, repeated to make {report.tokens:,}"
        elif total:
            scope = f"only {covered:,} of the text's {total:,} tokens; bench --text scores them all"
        fields["perplexity"] = f"{change:+.4%} against the reference, over {scope}"
    if likely := report.divergence:
        fields["likely text"] = (
            f"divergence {likely.nats:.1e} (limit {likely.limit:.2g}) and top-1 {likely.top1:.1%} "
            f"over {likely.tokens} tokens, with the same rounded weights"
        )
    if table := report.table:
        fields["table"] = f"{table.rows - table.failed:,} of {table.rows:,} rows ran"
        fields["least cosine"] = f"{table.least_cosine:.4f}, between a row's outputs and fp32's"
        if table.agreement is not None:
            fields["agreement"] = f"{table.agreement:.2%} with fp32; {table.changed:,} rows changed"
        if table.labelled:
            fields["accuracy"] = f"{table.accuracy:.2%}, and {table.reference_accuracy:.2%} in fp32"
    fields["weights"] = "random" if report.random_weights else None
    fields |= own_code_fields(report.against, report.assumed)
    output.print_fields(f"Parity {report.summary}", fields)
    if forms := {f"{other.backend} ({other.files[0]})": other.summary for other in report.others}:
        output.print_fields("The bundle's other forms", forms)


def own_code_fields(agreements: Sequence[Any], assumed: str | None) -> dict[str, str | None]:
    matches = [agreement.summary for agreement in agreements if agreement.passed]
    fields = dict(zip(("your code", "and"), matches, strict=False))
    return fields | {"assumed": assumed, "not checked": assumed and _UNCHECKED}


def _show_segments(report: txl.ParityReport) -> None:
    import numpy as np

    headers, rows = ["segment", "lengths", "largest\nerror", "top-1"], []
    headers += [f"{kind}:\n{of}" for kind in ("drift", "one step") for of in ("output", "memory")]
    for each in report.segments:
        row = [each.index, "+".join(map(str, each.lengths)), f"{each.drift.max_abs:.1e}"]
        rows.append([*row, f"{each.drift.top1:.0%}"])
        for errors in filter(None, (each.drift, each.one_step)):  # a recording has only drift
            layer = np.argmax(errors.memory)
            rows[-1] += [f"{errors.output:.1e}", f"{errors.memory[layer]:.1e} @{layer}"]
    title = "Errors by segment (memory: the worst, @ its layer; --json has every layer)"
    output.print_table(title, headers[: len(rows[0])], rows)
