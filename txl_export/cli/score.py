"""txl-export score"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import (
    json_option,
    lengths,
    note,
    note_unknown,
    print_fields,
    print_json,
    print_table,
    stages,
)
from txl_export.errors import InputError
from txl_export.progress import StageProgress

if TYPE_CHECKING:
    from txl_export.streams import Model, Score
    from txl_export.streams.corpus import Corpus, Document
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
@options.segment_option
@click.option(
    "--streams",
    type=options.BATCH,
    help="Cut one text into this many equal runs; or, of many documents, score this many at once.",
)
@click.option(
    "--per-token", type=options.PATH, help="Write each token's loss in nats to this .npy file."
)
@options.raw_option
@options.backend_options
@json_option
def score(
    bundle: Path, texts: tuple[str, ...], ids: Path | None, jsonl: bool, field: str | None, streams: int | None,
    per_token: Path | None, raw: bool | None, as_json: bool, **running: Any,
) -> None:  # fmt: skip
    """Give the loss, perplexity and bits per character of text or ids.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document.
    """
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams import load, sources
    from txl_export.streams.corpus import open_corpus
    from txl_export.streams.model import DOCUMENTS_AT_ONCE
    from txl_export.streams.scoring import score_corpus

    if ids and texts:
        raise click.UsageError("Give text files or --ids, not both.")
    if ids and (jsonl or field or raw is not None):
        raise click.UsageError("--jsonl, --field, --raw and --tokenized are for text, not --ids.")
    if texts.count(sources.STANDARD_INPUT) > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not ids and not texts and sys.stdin and sys.stdin.isatty():
        raise click.UsageError(
            "There is nothing to score: give a text file or --ids, or pipe text in."
        )
    opened = Bundle(bundle)
    check_destinations({"--per-token": per_token}, opened, [*texts, ids])
    model = load(opened, **running)
    with open_corpus(opened) as corpus, stages() as update:
        if ids:
            whole, id_shape = sources.add_id_file(corpus, ids)
            has_rows, many = len(id_shape) == 2, False
            documents = whole.rows(id_shape[0]) if has_rows else [whole]
        else:
            paths = texts or (sources.STANDARD_INPUT,)
            documents, many = _read_texts(corpus, paths, jsonl, field, raw, update)
            has_rows = False
        if not many and not has_rows:
            documents = documents[0].split(streams or 1)
        count = sum(max(document.length - 1, 0) for document in documents)
        if not count:
            raise InputError("no document has the 2 tokens that scoring needs; give more text")
        in_rows = has_rows or (not many and len(documents) > 1)
        shape = (len(documents), count // len(documents)) if in_rows else (count,)
        with _per_token_file(per_token, shape) as sink:
            scores = score_corpus(
                model.backend,
                corpus,
                documents,
                batch=min(streams or DOCUMENTS_AT_ONCE, len(documents)),
                segment_len=model.segment_len,
                sink=sink,
                progress=functools.partial(update, "Scoring"),
            )
    _report(model, scores, [document.name for document in documents] if many else None, as_json)


def _read_texts(
    corpus: Corpus, paths: Sequence[str], jsonl: bool, field: str | None, raw: bool | None, update: StageProgress,
) -> tuple[list[Document], bool]:  # fmt: skip
    """The documents, and whether each is to get a result of its own."""
    from txl_export.streams import sources

    documents: list[Document] = []
    many = len(paths) > 1
    for done, path in enumerate(paths):
        update("Reading", done, len(paths))
        if jsonl or field or path.lower().endswith((".jsonl", ".ndjson")):
            documents += sources.add_json_lines(corpus, path, field or "text", raw)
            many = True
            continue
        documents.append(sources.add_text_file(corpus, path, raw))
        if path.lower().endswith(".json"):
            note(f"Note: {path} is read as plain text; with --jsonl, each line is a document.")
    return documents, many


def _report(model: Model, scores: list[Score], names: list[str] | None, as_json: bool) -> None:
    from txl_export.streams import Score

    config = model.bundle.contract.config.to_dict()
    random_weights = model.bundle.manifest.source.random_weights
    total = Score.total(scores).to_dict()
    each = [{"name": name, **s.to_dict()} for name, s in zip(names or (), scores, strict=False)]
    if as_json:
        context = {
            "segment_len": model.segment_len,
            **{name: config[name] for name in ("mem_len", "clamp_len", "same_length")},
            "backend": model.backend.name,
            "random_weights": random_weights,
        }
        print_json(total | context | ({"documents": each} if each else {}))
    else:
        if each:
            headers = [_label(key).replace("per ", "per\n") for key in each[0]]
            print_table("Documents", headers, [list(map(_shown, row.values())) for row in each])
        fields = {_label(key): _shown(value) for key, value in total.items()}
        fields["lengths"] = f"segment {model.segment_len}, {lengths(config)}"
        print_fields(f"Scored on {model.backend.name}", fields)
    note_unknown(total["unknown"])
    if random_weights:
        note("Note: The weights are random, so these figures mean nothing.")


def _label(key: str) -> str:
    return {"nll": "nll (nats)", "unknown": "unknown words"}.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value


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
