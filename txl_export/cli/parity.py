"""txl-export parity"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.measuring import compare_two_models, measuring_options, take_table
from txl_export.cli.output import json_option, note, print_fields, print_json, print_table, progress

if TYPE_CHECKING:
    from txl_export.parity import ParityReport
    from txl_export.parity.report import Agreement, Errors
    from txl_export.tasks import TableComparison


@click.command()
@options.bundle_argument
@click.argument("text", required=False, metavar="[TEXT_FILE]")
@click.option(
    "--ids", type=options.PATH, help="Use the ids in this .npy file.  [default: seeded ids]"
)
@click.option(
    "--segment-len",
    type=options.SEGMENT_LEN,
    help="Tokens in each step.  [default: the bundle's maximum]",
)
@click.option("--turnovers", type=int, help="How often to refill the memory.  [default: 3]")
@click.option("--seed", type=int, help="For the ids and the ragged row's lengths.  [default: 0]")
@click.option(
    "--reference",
    type=click.Choice(["auto", "eager", "recorded"]),
    default="auto",
    show_default=True,
    help="auto: eager if torch and the checkpoint are here.",
)
@click.option(
    "--tolerance", type=float, help="The relative error to allow.  [default: by precision]"
)
@click.option(
    "--plot", type=options.PATH, help="Draw error against segment to this .png, .svg or .pdf."
)
@click.option(
    "--save-failure", type=options.PATH, help="Save a failing step to this folder, for Polygraphy."
)
@measuring_options
@options.against_option
@options.raw_option
@options.backend_options
@json_option
def parity(
    bundle: Path,
    text: str | None,
    ids: Path | None,
    plot: Path | None,
    save_failure: Path | None,
    inputs: Path | None,
    raw: bool | None,
    as_json: bool,
    **checking: Any,
) -> None:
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
    from txl_export.bundle import Bundle
    from txl_export.cli.context import read_tokens
    from txl_export.cli.destinations import check_destinations
    from txl_export.parity import check_parity, plot_parity
    from txl_export.storage.figures import check_picture

    if inputs or str(text).endswith(".onnx"):
        given = {name: checking[name] for name in ("threads", "tolerance")}
        compare_two_models(
            bundle, text, inputs, as_json, ("--threads", "--tolerance"), steps=1, **given
        )
        return
    opened = Bundle(bundle)
    if plot:
        check_picture(plot)
    check_destinations({"--plot": plot}, opened, [text, ids, checking["against"]])
    table = take_table(opened, text, checking)
    tokens = None if table else read_tokens(opened, text, ids, raw)
    with progress("Comparing") as update:
        report = check_parity(opened, ids=tokens, table=table, progress=update, **checking)
    document = report.to_dict()
    if as_json:
        print_json(document)
    else:
        _show_segments(report)
        show_parity(report)
    for remark in report.notes:
        note(f"Note: {remark}")
    if plot:
        plot_parity(document, plot)
    if report.failure and save_failure:
        from txl_export.parity.polygraphy_case import save_case

        command = save_case(opened, report.failure, save_failure, checking["engine"])
        note(f"To run the failing step again: {command}")
    if not report.passed:
        if as_json:
            note(f"Parity {report.summary}")
        raise SystemExit(1)


def show_parity(report: ParityReport) -> None:
    likely = report.divergence and (
        f"divergence {report.divergence.nats:.1e} (limit {report.divergence.limit:.2g}) and top-1 "
        f"{report.divergence.top1:.1%} over {report.divergence.tokens} tokens, with the same rounded weights"
    )
    print_fields(
        f"Parity {report.summary}",
        {
            "backend": f"{report.backend}, {report.precision}, {report.device}",
            "ran": ", ".join(report.files) or None,
            "reference": report.reference_detail,
            "tolerance": f"{report.tolerance:g}, on relative errors",
            "perplexity": _perplexity(report),
            "likely text": likely,
            **_table_fields(report.table),
            "weights": "random" if report.random_weights else None,
            **own_code_fields(report.against, report.assumed),
        },
    )
    if report.others:
        forms = {f"{o.backend} ({o.files[0]})": o.summary for o in report.others}
        print_fields("The bundle's other forms", forms)


def own_code_fields(agreements: Sequence[Agreement], assumed: str | None) -> dict[str, str | None]:
    from txl_export.parity.agreement import UNCHECKED

    matches = [agreement.summary for agreement in agreements if agreement.passed]
    return {
        **dict(zip(("your code", "and"), matches, strict=False)),
        "assumed": assumed,
        "not checked": assumed and UNCHECKED,
    }


def _table_fields(table: TableComparison | None) -> dict[str, str]:
    if table is None:
        return {}
    fields = {
        "table": f"{table.rows - table.failed:,} of {table.rows:,} rows ran; "
        f"the least cosine with fp32's outputs is {table.least_cosine:.4f}"
    }
    if table.agreement is not None:
        fields["agreement"] = f"{table.agreement:.2%} with fp32; {table.changed:,} rows changed"
    if table.labelled:
        fields["accuracy"] = f"{table.accuracy:.2%}, and {table.reference_accuracy:.2%} in fp32"
    return fields


def _perplexity(report: ParityReport) -> str | None:
    if report.perplexity_change is None:
        return None
    if report.text_tokens is None:
        scope = f"{report.tokens:,} random ids"
    elif report.text_covered == report.text_tokens:
        scope = f"all {report.text_tokens:,} tokens of the text, repeated to make {report.tokens:,}"
    else:
        scope = (
            f"only {report.text_covered:,} of the text's {report.text_tokens:,} tokens; "
            "bench --text scores them all"
        )
    return f"{report.perplexity_change:+.4%} against the reference, over {scope}"


def _show_segments(report: ParityReport) -> None:
    import numpy as np

    def cells(errors: Errors | None) -> list[str]:
        if errors is None:  # a recording has no one-step errors
            return []
        layer = int(np.argmax(errors.memory))
        return [f"{errors.output:.1e}", f"{errors.memory[layer]:.1e} @{layer}"]

    headers = [
        "segment",
        "lengths",
        "largest\nerror",
        "top-1",
        "drift:\noutput",
        "drift:\nmemory",
        "one step:\noutput",
        "one step:\nmemory",
    ]
    rows = [
        [
            s.index,
            "+".join(map(str, s.lengths)),
            f"{s.drift.max_abs:.1e}",
            f"{s.drift.top1:.0%}",
            *cells(s.drift),
            *cells(s.one_step),
        ]
        for s in report.segments
    ]
    print_table(
        "Errors by segment (memory: the worst, @ its layer; --json has every layer)",
        headers[: len(rows[0])],
        rows,
    )
