"""txl-export run"""

import itertools
import sys
from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import note
from txl_export.errors import InputError

POOLINGS = ("last", "first", "mean", "max", "none")


@click.command()
@options.bundle_argument
@click.argument("inputs", nargs=-1, metavar="[FILE]...")
@click.option("--lines", is_flag=True, help="Each line of text is a document.")
@click.option("--jsonl", is_flag=True, help="Each line is a JSON document.  [default: for *.jsonl]")
@click.option(
    "--field", metavar="KEY[,KEY]",
    help="The key of each document's text, or of its two texts; implies --jsonl.",
)  # fmt: skip
@click.option(
    "--pooling", type=click.Choice(POOLINGS),
    help="How a document's positions become one vector.  [default: the head's own; else mean]",
)  # fmt: skip
@click.option("--outputs", is_flag=True, help="Give the head's raw outputs beside its labels.")
@click.option(
    "-o", "--output", type=options.PATH,
    help="Write to this file: JSON Lines or, for *.npy, the outputs as one array.",
)  # fmt: skip
@click.option(
    "--batch", type=options.BATCH, help="Documents at once; affects only speed.  [default: 8]"
)
@options.segment_option
@options.backend_options
def run(
    bundle: Path, inputs: tuple[str, ...], lines: bool, jsonl: bool, field: str | None, pooling: Any,
    outputs: bool, output: Path | None, batch: int | None, **running: Any,
) -> None:  # fmt: skip
    """Give each document's labels, outputs or embedding, as a line of JSON.

    A text file is one document. A line of JSON Lines has "text" (and "text_pair"), "question" and
    "context", "input_ids" (and "token_type_ids" and "attention_mask"), or "vectors". A .npy file
    has a row of ids or of vectors for each document. With no file, or with "-", it reads standard
    input.
    """
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.storage.atomic import new_file
    from txl_export.streams import load, sources
    from txl_export.tasks import Predictor, files
    from txl_export.tasks.predictor import DOCUMENTS_AT_ONCE

    if lines and (jsonl or field):
        raise click.UsageError("--lines is for plain text; leave it out for JSON Lines.")
    if inputs.count(sources.STANDARD_INPUT) > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not inputs and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("There is nothing to read: give a file, or pipe text in.")
    opened = Bundle(bundle)
    check_destinations({"--output": output}, opened, inputs)
    predictor = Predictor(load(opened, **running))
    documents = itertools.chain.from_iterable(
        files.read_file(opened, path, lines=lines, jsonl=jsonl, field=field, pad_id=predictor.task.pad_id)
        for path in inputs or (sources.STANDARD_INPUT,)
    )  # fmt: skip
    if (first := next(documents, None)) is None:
        raise InputError("the input holds no documents; check the file")
    results = predictor.run(
        itertools.chain([first], documents), pooling, batch or DOCUMENTS_AT_ONCE
    )
    if output is None:
        files.write_lines(sys.stdout, results, outputs=outputs)
    elif output.suffix.lower() == ".npy":
        with new_file(output) as draft, draft.open("wb") as array:
            shape = files.write_array(array, results)
        note(f"Wrote {output}, of shape {list(shape)}.")
    else:
        with new_file(output) as draft, draft.open("w", encoding="utf-8", newline="\n") as text:
            files.write_lines(text, results, outputs=outputs)
    if opened.manifest.source.random_weights:
        note("Note: The weights are random, so these results mean nothing.")
