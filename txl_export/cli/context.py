"""What the commands that read text share: the stream that they carry on from, and their notes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import note, note_unknown

if TYPE_CHECKING:
    from txl_export.bundle import Bundle
    from txl_export.bundle.memory import Ints
    from txl_export.streams import Model, Stream

stream_options = options.combined(
    click.option("--load-state", type=options.PATH, help="Carry on from a saved stream."),
    options.segment_option,
    options.raw_option,
    options.backend_options,
)
bytes_option = click.option(
    "--bytes", "exact", is_flag=True, help="Read a file as bytes, not text."
)


def load_model(bundle: Bundle | Path, flags: dict[str, Any]) -> Model:
    """Takes from a command's flags those that are named like `load`'s arguments."""
    from txl_export.streams import load

    names = ["backend", "segment_len", "threads", "engine", "checkpoint", "memory_precision"]
    return load(bundle, **{name: value for name, value in flags.items() if name in names})


def open_stream(model: Model, load_state: Path | None, raw: bool | None) -> Stream:
    if load_state and raw is not None:
        raise click.UsageError("A saved stream keeps its own --raw or --tokenized; leave it out.")
    model.check_language_model()
    return model.restore(load_state) if load_state else model.stream(raw=raw)


def print_notes(bundle: Bundle, unknown: int = 0) -> None:
    note_unknown(unknown)
    if bundle.manifest.source.random_weights:
        note("Note: The weights are random, so the output means nothing.")


def read_tokens(
    bundle: Bundle, text: str | None, ids: Path | None, raw: bool | None
) -> Ints | None:
    """Reads the one text, or file of ids, that parity and bench may be given."""
    import numpy as np

    from txl_export.parity.scenario import MAX_TOKENS
    from txl_export.streams.inputs import Corpus, encode
    from txl_export.text import TextFile

    if text and ids:
        raise click.UsageError("Give a text file or --ids, not both.")
    if ids:
        stored, _ = Corpus().add_id_file(ids, bundle.contract.config.vocab_size)
    elif text:
        stored, _, unknown, _ = encode(bundle, TextFile(text), raw, end_line=True, corpus=Corpus())
        note_unknown(unknown)
    else:
        return None
    if len(stored) > MAX_TOKENS:
        note(f"Note: Only the first {MAX_TOKENS:,} tokens are read; score takes any length.")
    return np.asarray(stored[:MAX_TOKENS])
