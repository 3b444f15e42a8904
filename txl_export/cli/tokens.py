"""The one text, or file of ids, that parity and bench may be given."""

from pathlib import Path

import click

from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.cli.context import may_be_raw
from txl_export.cli.output import note, note_unknown
from txl_export.parity.scenario import MAX_TOKENS
from txl_export.streams import sources
from txl_export.streams.corpus import open_corpus


def read_tokens(
    bundle: Bundle, text: str | None, ids: Path | None, raw: bool | None
) -> Ints | None:
    if text and ids:
        raise click.UsageError("Give a text file or --ids, not both.")
    with open_corpus(bundle) as corpus:
        if ids:
            document, _ = sources.add_id_file(corpus, ids)
        elif text:
            document = sources.add_text_file(corpus, text, raw)
            note_unknown(document.unknown, may_be_raw(bundle, raw, None))
        else:
            return None
        if document.length > MAX_TOKENS:
            note(f"Note: Only the first {MAX_TOKENS:,} tokens are read; score takes any length.")
        return corpus.read(document, 0, MAX_TOKENS)
