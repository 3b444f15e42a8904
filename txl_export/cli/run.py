"""txl-export run"""

import sys
from pathlib import Path
from typing import Any

import click

from txl_export import limits
from txl_export.cli import options
from txl_export.cli.output import note, stages


@click.command()
@options.bundle_argument
@click.argument("inputs", nargs=-1, metavar="[FILE]...")
@click.option(
    "--field",
    "--column",
    metavar="NAME[,NAME]",
    help="The column or key of the text; or of a pair of texts, a question and its passage, or a "
    "text and each of its choices.  [default: text]",
)
@click.option("--lines", is_flag=True, help="Each line of a text file is a document.")
@click.option("--jsonl", is_flag=True, expose_value=False, help="JSON is recognised without this.")
@click.option(
    "--max-length",
    type=options.Bounded(1, limits.MAX_DOCUMENT_CHARACTERS),
    help="Cut each document to this many tokens.  [default: as the model was trained]",
)
@click.option(
    "--pooling",
    type=click.Choice(["last", "first", "mean", "max", "none"]),
    help="How a document's positions become one vector.  [default: the model's own; else mean]",
)
@click.option("--outputs", is_flag=True, help="Give the raw outputs beside the labels.")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="Write to this .csv, .tsv, .json or .jsonl file; a .npy file gets only the outputs.",
)
@click.option("--batch", type=options.BATCH, default=8, help="Documents at once.  [default: 8]")
@options.segment_option
@options.backend_options
def run(
    bundle: Path,
    inputs: tuple[str, ...],
    output: Path | None,
    max_length: int | None,
    **choices: Any,
) -> None:
    """Give each document's labels, outputs or embedding.

    A FILE is a CSV or TSV table, JSON, JSON Lines, a .npy array with a row of ids or vectors for
    each document, or a text. With no file, or with "-", it reads standard input. A row has "text"
    (and "text_pair", or "choices"), or "question" and "context". In JSON it may have "input_ids"
    (and "token_type_ids" and "attention_mask"), or "vectors".

    Each row is written again with its result, or with an "error" if it can't be read. --batch and
    --segment-len affect only the speed.
    """
    from txl_export.bundle import Bundle
    from txl_export.streams import load
    from txl_export.tasks import Predictor, run_files

    if inputs.count("-") > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not inputs and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("There is nothing to read: give a file, or pipe text in.")
    reading = {
        name: choices.pop(name) for name in ("field", "lines", "pooling", "outputs", "batch")
    }
    opened = Bundle(bundle)
    options.check_destinations({"--output": output}, opened, inputs)
    predictor = Predictor(load(opened, **choices), max_length)
    with stages(wanted=bool(output) or not sys.stdout.isatty()) as update:

        def progress(done: int, total: int) -> None:
            update("Running" if total else f"Row {done - done % 100:,}", done, total or 100 * done)

        summary = run_files(predictor, inputs or "-", output, progress=progress, **reading)
    of_all = f"of {summary.rows:,} rows"
    if output:
        note(f"Wrote {summary.rows:,} rows to {output}.")
    if summary.failed:
        note(f"Note: {summary.failed:,} {of_all} failed. The first: {summary.first_error}")
    if summary.truncated:
        note(f"Note: {summary.truncated:,} {of_all} were cut to {predictor.max_length} tokens.")
    if summary.unknown:
        note(f"Note: The vocabulary lacks {summary.unknown:,} of the words.")
    if opened.manifest.source.random_weights:
        note("Note: The weights are random, so these results mean nothing.")
