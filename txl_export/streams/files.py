"""Scores users' files: text, ids in .npy, and JSON Lines of documents or of candidates."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location
from txl_export.storage.atomic import new_file
from txl_export.storage.jsonfile import from_json
from txl_export.streams import scoring
from txl_export.streams.cursor import Cursor
from txl_export.streams.inputs import Corpus, Encoded, Piece, check_many, encode, naming
from txl_export.streams.scoring import DOCUMENTS_AT_ONCE, Ranking, Score, Sink
from txl_export.streams.stream import Stream, cursor_of
from txl_export.text import TextFile

_Item = tuple[str, Any, int]  # a name, a document or the arguments of `rescore`, and its losses


def score_file(
    stream: Stream,
    file: TextFile | Location,
    streams: int | None = None,
    per_token: Location | None = None,
    progress: StageProgress = no_stages,
) -> Score:
    """Scores a `TextFile`, or the path of a .npy file of ids, after what `stream` has read.

    It takes constant memory. The other arguments are like the flags of `txl-export score`.
    """
    start, rows = cursor_of(stream), 0
    unscored = int(start.upcoming is None)  # the first token of each run
    if isinstance(file, TextFile):
        name, document, _ = _item(start, file.name, file, Corpus())
    else:
        ids, shape = Corpus().add_id_file(Path(file), start.model.bundle.contract.config.vocab_size)
        name, document, rows = str(file), Encoded(ids), shape[0] * (len(shape) == 2)
    runs = rows or limits.check_range("the number of streams", streams or 1, 1, limits.MAX_BATCH)
    parts = scoring.equal_runs(name, document, runs, 1 + unscored)
    shape = (runs, len(document.inputs) // runs - unscored)[not rows and runs == 1 :]
    with _losses_file(per_token, shape, progress) as sink:
        batch = min(streams or DOCUMENTS_AT_ONCE, runs)
        return Score.total(scoring.score_documents(start, parts, batch, sink))


def score_files(
    stream: Stream,
    files: Sequence[TextFile | Location],
    streams: int | None = None,
    per_token: Location | None = None,
    progress: StageProgress = no_stages,
    *,
    jsonl: bool | None = None,
    field: str | None = None,
    lm_weight: float = 1.0,
    length_bonus: float = 0.0,
) -> Iterator[tuple[str, Score | Ranking]]:
    """Yields a name and a result for each text file, and for each line of JSON Lines.

    It is otherwise like `score_file`. All the input is checked before any is scored.
    """
    check_many(files, "files")
    start, corpus, kinds, documents, losses = cursor_of(stream), Corpus(), set[type](), 0, 0

    def counted(items: Iterable[_Item]) -> Iterator[_Item]:
        nonlocal documents, losses
        for name, item, count in items:
            kinds.add(type(item))
            if len(kinds) > 1:
                raise InputError(f"{name} mixes candidates with documents; score each kind apart")
            documents, losses = documents + 1, losses + count
            limits.check_range(f"the count at {name}", documents, 1, limits.MAX_DOCUMENTS)
            yield name, item, count

    sources: list[Iterable[_Item]] = []
    for done, file in enumerate(f if isinstance(f, TextFile) else TextFile(f) for f in files):
        progress("Reading", done, len(files))
        if is_json_lines(file, jsonl, field):
            items = (_record(start, place, record, field) for place, record in file.records())
            sources.append(corpus.add_items(counted(items)))
        else:
            sources.append(list(counted([_item(start, file.name, file, corpus)])))
    if not losses:
        need = "a token" if start.upcoming else "the 2 tokens that scoring needs"
        raise InputError(f"no document has {need}; give more text")
    if tuple not in kinds and (lm_weight, length_bonus) != (1, 0):
        raise InputError("--lm-weight and --length-bonus are for candidates; leave them out")
    with _losses_file(per_token, (losses,), progress) as sink:
        if tuple not in kinds:
            names, texts = tee(chain(*sources))
            batch = min(streams or DOCUMENTS_AT_ONCE, documents)
            scores = scoring.score_documents(start, (text for _, text, _ in texts), batch, sink)
            yield from zip((name for name, *_ in names), scores, strict=True)
            return
        offset = 0
        for name, (pieces, first_pass, context), count in chain(*sources):
            ranking = scoring.rescore(start, pieces, first_pass, context, lm_weight, length_bonus)
            sink(offset, np.concatenate([np.asarray(s.per_token) for s in ranking.candidates]))
            offset += count
            yield name, ranking


def is_json_lines(file: TextFile, jsonl: bool | None, field: str | None) -> bool:
    """A table or JSON that was scored as prose would give a figure that means nothing."""
    if jsonl is None and file.suffix in (".csv", ".tsv") and not file.exact:
        raise InputError(f"{file.name} is a table; save its text column as JSON Lines")
    return bool(field or jsonl or (jsonl is None and not file.exact and file.is_json()))


def _item(start: Cursor, name: str, piece: Piece, corpus: Corpus | None = None) -> _Item:
    with naming(name):
        ids = encode(start.model.bundle, piece, start.raw, start.held, end_line=True, corpus=corpus)
    return name, ids, max(len(ids.inputs) - (start.upcoming is None), 0)


def _record(start: Cursor, place: str, record: dict[str, Any], field: str | None) -> _Item:
    name = place if record.get("id") is None else str(record["id"])
    key, given = field or "text", {k: value for k, value in record.items() if k != "id"}
    # If the named key is missing and there are others, it is probably misspelt.
    misspelt = field and key not in given and given.keys() - {"ids"}
    with naming(place):
        if field is None and "candidates" in given:
            return name, *from_json(_candidates, given, start)
        if field is None and given.get("context"):
            raise InputError("a 'context' needs 'candidates'; to ignore it, give --field text")
        if isinstance(given.get(key), str):
            return name, *_item(start, place, given[key])[1:]
        if isinstance(given.get("ids"), list) and not misspelt:
            return name, *_item(start, place, given["ids"])[1:]
        if key in given:
            raise InputError(f"there is {json.dumps(given[key]):.40} under {key!r}; give a string")
        keys = f"its keys are {list(record)!r:.80}"
        raise InputError(f"there is no text under {key!r} ({keys}); name the key with --field")


def _candidates(
    start: Cursor,
    candidates: list[Any],
    context: str | list[int] | None = None,
    scores: list[float] | None = None,
) -> tuple[tuple[Any, ...], int]:
    """Refuses what can't be ranked, or returns it with the number of the candidates' tokens."""
    scoring.check_ranking(candidates, scores)
    if not all(isinstance(piece, str | list) for piece in candidates):
        raise InputError("a candidate is neither text nor ids; put first-pass scores in 'scores'")
    before, model = start.encode(context or []), start.model
    if not start.slot.seen:
        model.or_start(before)
    count = sum(len(encode(model.bundle, p, start.raw, before.held).inputs) for p in candidates)
    if not count:
        raise InputError("there is nothing under 'candidates'; give at least one with some text")
    return (candidates, scores, context), count


@contextmanager
def _losses_file(
    path: Location | None, shape: tuple[int, ...], progress: StageProgress
) -> Iterator[Sink]:
    """Losses go straight to their place in the file, so that they never pile up in memory."""
    done, count = 0, int(np.prod(shape))

    def sink(offset: int, losses: Floats) -> None:
        nonlocal done
        progress("Scoring", done := done + len(losses), count)
        if path is not None:
            file.seek(header + 4 * offset)
            file.write(losses.astype("<f4").tobytes())

    if path is None:
        yield sink
        return
    with new_file(Path(path)) as draft, draft.open("wb") as file:
        if not file.seekable():
            raise InputError(f"--per-token writes out of order, so {path} can't be a pipe")
        layout = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, layout)
        header = file.tell()
        yield sink
