"""txl-export run"""

import sys
from pathlib import Path
from typing import Any

import click

import txl_export as txl
from txl_export import limits
from txl_export.cli import options
from txl_export.cli.options import flag, refuse, valued
from txl_export.cli.output import note, print_notes, stages

_FIELD = (
    "The column or key of the text; or of a pair of texts, a question and its passage, or a text "
    "and each of its choices."
)
_LENGTH = options.Bounded(1, limits.MAX_DOCUMENT_CHARACTERS)
_POOLINGS = ("last", "first", "mean", "max", "none")
_OUTPUT = "Write to this .csv, .tsv, .json or .jsonl file; a .npy file gets only the outputs."


@click.command()
@options.bundle_argument
@click.argument("inputs", nargs=-1, metavar="[FILE]...")
@flag("--field --column", "NAME[,NAME]", _FIELD, "text")
@flag("--lines", bool, "Each line of a text file is a document.")
@flag("--jsonl", bool, "JSON is recognised without this.", expose_value=False)
@flag("--max-length", _LENGTH, "Cut each document to this many tokens.", "as in training")
@flag("--pooling", _POOLINGS, "How positions become one vector.", "the model's own; else mean")
@flag("--outputs", bool, "Give the raw outputs beside the labels.")
@flag("-o --output", options.PATH, _OUTPUT)
@valued("--batch", 8, "Documents at once.", type=options.BATCH)
@options.segment_option
@options.backend_options
def run(bundle: Path, inputs: tuple[str, ...], output: Path | None, **flags: Any) -> None:
    """Give each document's labels, outputs or embedding.

    A FILE is a CSV or TSV table, JSON, JSON Lines, a .npy array with a row of ids or vectors for
    each document, or a text. With no file, or with "-", it reads standard input. A row has "text"
    (and "text_pair", or "choices"), or "question" and "context". In JSON it may have "input_ids"
    (and "token_type_ids" and "attention_mask"), or "vectors".

    Each row is written again with its result, or with an "error" if it can't be read. --batch and
    --segment-len affect only the speed.
    """
    refuse(inputs.count("-") > 1, 'Standard input can be read once; give "-" once.')
    is_typed = not inputs and sys.stdin and sys.stdin.isatty()
    refuse(is_typed, "There is nothing to read: give a file, or pipe text in.")
    options.check_destinations({"--output": output}, opened := txl.Bundle(bundle), inputs)
    predictor = txl.Predictor(options.load_model(opened, flags), flags.pop("max_length"))
    with stages(wanted=bool(output) or not sys.stdout.isatty()) as update:

        def progress(done: int, total: int) -> None:
            update("Running" if total else f"Row {done - done % 100:,}", done, total or 100 * done)

        summary = txl.run_files(predictor, inputs or "-", output, progress=progress, **flags)
    of_all = f"of {summary.rows:,} rows"
    if output:
        note(f"Wrote {summary.rows:,} rows to {output}.")
    if summary.failed:
        note(f"Note: {summary.failed:,} {of_all} failed. The first: {summary.first_error}")
    if summary.truncated:
        note(f"Note: {summary.truncated:,} {of_all} were cut to {predictor.max_length} tokens.")
    print_notes((), summary.unknown, opened)
