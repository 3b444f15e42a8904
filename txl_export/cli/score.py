"""txl-export score"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.context import (
    check_state_flags,
    may_be_raw,
    open_stream,
    state_option,
    text_pieces,
)
from txl_export.cli.output import json_option, note, stages
from txl_export.errors import InputError
from txl_export.progress import StageProgress

if TYPE_CHECKING:
    from txl_export.streams.corpus import Choice, Corpus, Document, Spool
    from txl_export.streams.cursor import Cursor
    from txl_export.streams.scoring import Sink


@click.command()
@options.bundle_argument
@click.argument("texts", nargs=-1, metavar="[TEXT_FILE]...")
@click.option("--ids", type=options.PATH, help="Score a .npy file of ids, [n] or [rows, n].")
@click.option("--jsonl", is_flag=True, help="Each line is a JSON document.  [default: for *.jsonl]")
@click.option(
    "--field",
    metavar="KEY",
    help="The key of each document's text; implies --jsonl.  [default: text]",
)
@click.option("--context", help="Text that comes before each document, and isn't scored.")
@click.option("--context-file", metavar="PATH", help="The same, from a file of any length.")
@state_option
@options.segment_option
@click.option(
    "--streams",
    type=options.BATCH,
    help="Cut one text into this many equal runs and drop the remainder, as the authors' "
    "evaluation does. With several documents, the batch size.",
)
@click.option(
    "--per-token",
    type=options.PATH,
    help="Write each token's loss in nats to this .npy file: [rows, tokens] for runs and rows of "
    "ids, and otherwise end to end.",
)
@options.raw_option
@options.backend_options
@json_option
def score(
    bundle: Path, texts: tuple[str, ...], ids: Path | None, jsonl: bool, field: str | None, context: str | None,
    context_file: str | None, load_state: Path | None, streams: int | None, per_token: Path | None,
    raw: bool | None, as_json: bool, **running: Any,
) -> None:  # fmt: skip
    """Give the loss, perplexity and bits per character of text or ids, or rescore candidates.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document. A line is {"text": ...}, {"ids": [...]} or {"context": ..., "candidates":
    [...]}, and an "id" names it. A first token is scored only after a context or a saved stream.
    """
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.cli.score_report import report_choices, report_documents
    from txl_export.streams import load, sources
    from txl_export.streams.corpus import Choice, Spool, open_corpus, scratch_file
    from txl_export.streams.model import DOCUMENTS_AT_ONCE
    from txl_export.streams.rescoring import score_choices
    from txl_export.streams.scoring import score_corpus
    from txl_export.streams.stream import released_cursor

    paths = texts or (() if ids else (sources.STANDARD_INPUT,))
    if ids and texts:
        raise click.UsageError("Give text files or --ids, not both.")
    if ids and (jsonl or field or (raw is not None and not (context or context_file))):
        raise click.UsageError("--jsonl, --field, --raw and --tokenized are for text, not --ids.")
    if context is not None and context_file is not None:
        raise click.UsageError("Give --context or --context-file, not both.")
    if [*paths, context_file].count(sources.STANDARD_INPUT) > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not ids and not texts and sys.stdin and sys.stdin.isatty():
        raise click.UsageError(
            "There is nothing to score: give a text file or --ids, or pipe text in."
        )
    check_state_flags(load_state, raw)
    opened = Bundle(bundle)
    check_destinations({"--per-token": per_token}, opened, [*texts, ids, context_file, load_state])
    model = load(opened, **running)
    model.runner.check_language_model()
    pieces = text_pieces(model, context, context_file)
    start = released_cursor(open_stream(model, load_state, raw, pieces))
    unscored = int(start.upcoming is None)  # each document's first token
    with open_corpus(opened, start.held.continues) as corpus, scratch_file() as file:
        items: Spool[Any] = Spool(file)
        many, rows = False, 0
        if ids:
            whole, id_shape = sources.add_id_file(corpus, ids)
            rows = id_shape[0] if len(id_shape) == 2 else 0
            items.extend(whole.rows(rows) if rows else whole.split(streams or 1))
        else:
            many = bool(len(paths) > 1 or jsonl or field or _is_json_lines(paths[0]))
            with stages() as update:
                read = _read_texts(corpus, paths, jsonl, field, start, update)
                items.extend(read if many else _only(read).split(streams or 1, 1 + unscored))
        count, kinds = _count(items, unscored)
        in_rows = rows or (not many and len(items) > 1)
        shape = (len(items), count // len(items)) if in_rows else (count,)
        # A bar would be drawn over the results, which are printed as they come.
        quiet = many and bool(sys.stdout) and sys.stdout.isatty()
        with _per_token_file(per_token, shape) as write, stages(not quiet) as update:
            sink = _with_progress(write, count, update)
            if Choice in kinds:
                summary = report_choices(score_choices(start, corpus, items, sink), model, as_json)
            else:
                batch = min(streams or DOCUMENTS_AT_ONCE, len(items))
                after = None if unscored else start
                results = score_corpus(
                    model.runner, corpus, items, batch=batch, sink=sink, context=after
                )
                summary = report_documents(results, model, as_json, each=many)
    summary.finish(start.unknown, may_be_raw(opened, raw, load_state))


def _only(documents: Iterator[Document]) -> Document:
    (document,) = documents
    return document


def _is_json_lines(path: str) -> bool:
    return path.lower().endswith((".jsonl", ".ndjson"))


def _read_texts(
    corpus: Corpus, paths: Sequence[str], jsonl: bool, field: str | None, start: Cursor, update: StageProgress,
) -> Iterator[Any]:  # fmt: skip
    from txl_export.streams.records import add_json_lines
    from txl_export.streams.sources import add_text_file

    for done, path in enumerate(paths):
        update("Reading", done, len(paths))
        if jsonl or field or _is_json_lines(path):
            yield from add_json_lines(corpus, path, field, start, _warn)
        else:
            yield add_text_file(corpus, path, start.raw, _warn)


def _warn(message: str) -> None:
    note(f"Note: {message}.")


def _count(items: Spool[Document | Choice], unscored: int) -> tuple[int, set[type]]:
    """How many losses there will be, and the kinds of item."""
    from txl_export.streams.corpus import Choice

    count, kinds = 0, set[type]()
    for item in items:
        kinds.add(type(item))
        if len(kinds) > 1:
            raise InputError(
                f"{item.name} mixes candidates with plain documents; score each kind in a run of its own"
            )
        if isinstance(item, Choice):
            skipped = 0 if item.context.length else unscored
            count += sum(max(each.length - skipped, 0) for each in item.candidates)
        else:
            count += max(item.length - unscored, 0)
    if not count and unscored and Choice in kinds:
        raise InputError("a candidate's first token is scored only after a 'context'; give one")
    if not count:
        need = "the 2 tokens that scoring needs" if unscored else "a token"
        raise InputError(f"no document has {need}; give more text")
    return count, kinds


def _with_progress(write: Sink, count: int, update: StageProgress) -> Sink:
    done = 0

    def sink(offset: int, losses: Any) -> None:
        nonlocal done
        write(offset, losses)
        done += len(losses)
        update("Scoring", done, count)

    return sink


@contextmanager
def _per_token_file(path: Path | None, shape: tuple[int, ...]) -> Iterator[Sink]:
    """Losses go straight to their place in the file, so that they never pile up in memory."""
    import numpy as np

    from txl_export.storage.atomic import new_file

    if path is None:
        yield lambda offset, losses: None
        return
    with new_file(path) as draft, draft.open("wb") as file:
        if not file.seekable():
            raise InputError(
                f"--per-token writes out of order, so {path} can't be a pipe; name a file"
            )
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        start = file.tell()

        def write(offset: int, losses: Any) -> None:
            file.seek(start + 4 * offset)
            file.write(losses.astype("<f4").tobytes())

        yield write
