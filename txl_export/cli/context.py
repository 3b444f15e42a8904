"""The stream that `score`, `suggest` and `generate` carry on from."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from txl_export.cli import options

if TYPE_CHECKING:
    from txl_export.bundle import Bundle
    from txl_export.streams import Model, Stream
    from txl_export.streams.runner import Piece

state_option = click.option("--load-state", type=options.PATH, help="Carry on from a saved stream.")


def check_state_flags(load_state: Path | None, raw: bool | None) -> None:
    if load_state and raw is not None:
        raise click.UsageError("A saved stream keeps its own --raw or --tokenized; leave it out.")


def open_stream(
    model: Model, load_state: Path | None, raw: bool | None, pieces: Iterable[Piece] = ()
) -> Stream:
    stream = model.restore(load_state) if load_state else model.stream(raw=raw)
    for piece in pieces:
        stream.feed(piece)
    return stream


def text_pieces(model: Model, text: str | None, path: str | None) -> Iterable[str | bytes]:
    from txl_export.streams.sources import read_text

    if path is not None:
        return read_text(path, model.bundle.require_tokenizer())
    return [] if text is None else [text]


def may_be_raw(bundle: Bundle, raw: bool | None, load_state: Path | None) -> bool:
    """Whether text is taken as tokenised only because that is the vocabulary's habit."""
    from txl_export.text import WordTokenizer

    words = bundle.tokenizer
    return raw is None and not load_state and isinstance(words, WordTokenizer) and not words.raw
