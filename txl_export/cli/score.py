"""txl-export score"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_fields, print_json, print_table, progress

if TYPE_CHECKING:
    from txl_export.streams.scoring import Sink


@click.command()
@options.bundle_argument
@click.argument("texts", nargs=-1, metavar="[TEXT_FILE]...")
@click.option("--ids", type=options.PATH, help="Score a .npy file of ids, [n] or [rows, n].")
@click.option("--jsonl", is_flag=True, help="Each line is a JSON document.  [default: for *.jsonl]")
@click.option(
    "--field", default="text", show_default=True, help="The key of a JSON document's text."
)
@options.segment_option
@click.option(
    "--streams",
    type=int,
    help="Cut one text into this many equal runs; or, of many documents, score this many at once.",
)
@click.option(
    "--per-token", type=options.PATH, help="Write each token's loss in nats to this .npy file."
)
@options.raw_option
@options.backend_options
@json_option
def score(
    bundle: Path, texts: tuple[str, ...], ids: Path | None, jsonl: bool, field: str, streams: int | None,
    per_token: Path | None, raw: bool | None, as_json: bool, **running: Any,
) -> None:  # fmt: skip
    """Give the loss, perplexity and bits per character of text or ids.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document.
    """
    from txl_export.streams import Score, load, sources
    from txl_export.streams.corpus import open_corpus
    from txl_export.streams.model import DOCUMENTS_AT_ONCE
    from txl_export.streams.scoring import score_corpus

    if ids and texts:
        raise click.UsageError("Give text files or --ids, not both.")
    if not ids and not texts and click.get_text_stream("stdin").isatty():
        raise click.UsageError(
            "There is nothing to score: give a text file or --ids, or pipe text in."
        )
    if (
        per_token
        and per_token.exists()
        and any(per_token.samefile(p) for p in (*texts, ids) if p and Path(p).exists())
    ):
        raise click.UsageError("--per-token would replace an input; name another file.")
    model = load(bundle, **running)
    with open_corpus(model.bundle) as corpus:
        documents, many, has_rows = [], len(texts) > 1, False
        if ids:
            documents, has_rows = sources.add_id_file(corpus, ids)
        for path in () if ids else texts or [sources.STANDARD_INPUT]:
            if jsonl or path.lower().endswith((".jsonl", ".ndjson")):
                documents += sources.add_json_lines(corpus, path, field, raw)
                many = True
            else:
                documents.append(sources.add_text_file(corpus, path, raw))
        if not many and not has_rows:
            documents = documents[0].split(1 if streams is None else streams)
        count = sum(max(document.length - 1, 0) for document in documents)
        if not count:
            raise click.UsageError("No document has the 2 tokens that scoring needs.")
        shape = (
            (len(documents), count // len(documents))
            if not many and (has_rows or len(documents) > 1)
            else (count,)
        )
        batch = DOCUMENTS_AT_ONCE if streams is None else streams
        with _per_token_file(per_token, shape) as sink, progress("Scoring") as update:
            scores = score_corpus(
                model.backend,
                corpus,
                documents,
                batch=batch,
                segment_len=model.segment_len,
                sink=sink,
                progress=update,
            )

    random_weights = model.bundle.manifest.source.random_weights
    total = Score.total(scores).to_dict()
    each = (
        [{"name": d.name, **s.to_dict()} for d, s in zip(documents, scores, strict=True)]
        if many
        else []
    )
    if as_json:
        context = {
            "segment_len": model.segment_len,
            "backend": model.backend.name,
            "random_weights": random_weights,
        }
        print_json(total | context | ({"documents": each} if many else {}))
    else:
        if many:
            print_table(
                "Documents",
                [_label(key) for key in each[0]],
                [map(_shown, row.values()) for row in each],
            )
        print_fields(
            f"Scored on {model.backend.name}",
            {_label(key): _shown(value) for key, value in total.items()},
        )
    if total["unknown"]:
        note(
            f"Note: {total['unknown']:,} words are not in the vocabulary, and were scored as its unknown word."
        )
    if random_weights:
        note("Note: The weights are random, so these figures mean nothing.")


def _label(key: str) -> str:
    return {"nll": "nll (nats)", "unknown": "unknown words"}.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    return f"{value:.6g}" if isinstance(value, float) else value


@contextmanager
def _per_token_file(path: Path | None, shape: tuple[int, ...]) -> Iterator[Sink]:
    """Losses go straight to their place in the file, so that they never pile up in memory."""
    import numpy as np

    from txl_export.atomic import new_file

    if path is None:
        yield lambda offset, losses: None
        return
    with new_file(path) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        start = file.tell()

        def write(offset: int, losses: Any) -> None:
            file.seek(start + 4 * offset)
            file.write(losses.astype("<f4").tobytes())

        yield write
