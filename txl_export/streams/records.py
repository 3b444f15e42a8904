"""What a line of JSON Lines asks to have scored: a document, or candidates after a context."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from txl_export.errors import InputError
from txl_export.streams.corpus import Choice, Corpus, Document
from txl_export.streams.cursor import Cursor
from txl_export.streams.sources import records


def add_json_lines(
    corpus: Corpus, path: str, field: str | None, start: Cursor, warn: Callable[[str], None]
) -> Iterator[Document | Choice]:
    """Each line's text follows what `start` has read. Its "id" names it."""
    warned = False
    for place, record in records(path):
        item: Document | Choice
        if field is None and "candidates" in record and not {"text", "ids"} & record.keys():
            item = _choice(corpus, place, record, start)
        else:
            item = _document(corpus, place, record, field, start.raw)
            unread = [key for key in ("context", "candidates") if record.get(key)]
            if unread and field is None and not warned:
                warned = True
                warn(
                    f"{place} is scored as a document, so its {unread[0]!r} is ignored; to score "
                    "text after a context, give only 'context' and a list of 'candidates'"
                )
        yield item if record.get("id") is None else replace(item, name=str(record["id"]))


def _document(
    corpus: Corpus, place: str, record: dict[str, Any], field: str | None, raw: bool | None
) -> Document:
    key = field or "text"
    if isinstance(record.get(key), str):
        return corpus.add_text(place, [record[key]], raw)
    # If the named key is missing and there are others, it is probably misspelt.
    misspelt = field and key not in record and record.keys() - {"id", "ids"}
    if isinstance(record.get("ids"), list) and not misspelt:
        return corpus.add_ids(place, [record["ids"]])
    if key in record:
        raise InputError(f"{place} has {json.dumps(record[key]):.40} under {key!r}; give a string")
    nor = "" if misspelt else " and no list under 'ids'"
    raise InputError(
        f"{place} has no text under {key!r}{nor} (its keys are {list(record)!r:.80}); "
        "name the key with --field"
    )


def _choice(corpus: Corpus, place: str, record: dict[str, Any], start: Cursor) -> Choice:
    context, candidates = record.get("context") or [], record["candidates"]
    if not isinstance(candidates, list) or not candidates:
        raise InputError(f"{place} has no list under 'candidates'; give at least one, in a list")
    if not all(isinstance(piece, str | list) for piece in [context, *candidates]):
        raise InputError(f"{place} has a context or a candidate that is neither text nor ids")
    # With nothing to follow, other text on the line is probably the context under another name.
    others = [key for key, value in record.items() if key != "id" and isinstance(value, str)]
    if others and "context" not in record and start.upcoming is None:
        raise InputError(
            f"{place} has no 'context' for its candidates, but has text under {others!r:.80}; "
            'rename the key, or add "context": "" if there is none'
        )
    try:
        before = start.encode(context)
        after = [start.runner.encode(piece, start.raw, before.held) for piece in candidates]
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    added = [corpus.add_encoded(place, piece) for piece in [before, *after]]
    return Choice(place, added[0], added[1:])
