"""The one text, or file of ids, that parity and bench may be given."""

from pathlib import Path

import click

from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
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
        else:
            return None
        return corpus.read(document, 0, MAX_TOKENS)
