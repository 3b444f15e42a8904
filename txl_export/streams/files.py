"""Scores users' files: text, ids in .npy, and JSON Lines of documents or of candidates."""

from __future__ import annotations

import json
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.progress import StageProgress, no_stages
from txl_export.storage.atomic import new_file
from txl_export.storage.jsonfile import from_json
from txl_export.streams import scoring
from txl_export.streams.cursor import Cursor
from txl_export.streams.inputs import Corpus, Encoded, check_many, encode, naming
from txl_export.streams.scoring import Ranking, Score, Sink
from txl_export.streams.stream import Stream, cursor_of
from txl_export.text import TextFile


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """Holds one line of a candidates file."""

    id: Any = None
    context: str | list[int] = field(default_factory=list)
    candidates: list[Any] = field(default_factory=list)
    scores: list[float] | None = None

    def check(self, start: Cursor) -> int:
        """Refuses what can't be ranked, and returns the number of the candidates' tokens."""
        pieces, _ = scoring.check_ranking(self.candidates, self.scores)
        if not all(isinstance(piece, str | list) for piece in pieces):
            raise InputError(
                "a candidate is neither text nor ids; put first-pass scores in 'scores'"
            )
        context = start.encode(self.context)
        if not start.slot.seen:
            start.model.or_start(context)
        count = sum(
            len(encode(start.model.bundle, p, start.raw, context.held).inputs) for p in pieces
        )
        if not count:
            raise InputError(
                "there is nothing under 'candidates'; give at least one with some text"
            )
        return count

    def rank(self, stream: Stream, lm_weight: float, length_bonus: float) -> Ranking:
        twin = stream.fork()
        twin.feed(self.context)
        return twin.rescore(
            self.candidates, self.scores, lm_weight=lm_weight, length_bonus=length_bonus
        )


def score_files(
    stream: Stream,
    files: Sequence[TextFile | str | os.PathLike[str]] = (),
    *,
    ids: str | os.PathLike[str] | None = None,
    jsonl: bool | None = None,
    key: str | None = None,
    streams: int | None = None,
    lm_weight: float = 1.0,
    length_bonus: float = 0.0,
    per_token: str | os.PathLike[str] | None = None,
    progress: StageProgress = no_stages,
) -> Iterator[tuple[str | None, Score | Ranking]]:
    """Yields each document's name and result, as `txl-export score` does with flags of these names.

    Each document follows what `stream` has read, and `key` is --field. One text, or a file of ids,
    has one result with no name. All the input is checked before any is scored, in constant memory.
    """
    check_many(files, "files")
    start, corpus, tally = cursor_of(stream), Corpus(), Counter[str]()
    start.model.check_language_model()
    texts = [file if isinstance(file, TextFile) else TextFile(file) for file in files]
    unscored, rows = int(start.upcoming is None), 0  # each document's first token
    if bool(texts) == (ids is not None):
        raise InputError("there is nothing to score, or both text and ids; give one of them")

    def counted(items: Iterable[tuple[str, Any, int]]) -> Iterator[tuple[str, Any]]:
        for name, item, tokens in items:
            kind = "candidates" if isinstance(item, Candidates) else "documents"
            tally.update({kind: 1, "losses": max(tokens - unscored * (kind == "documents"), 0)})
            limits.check_range(f"the number of documents at {name}", tally[kind], 1, limits.MAX_DOCUMENTS)
            if tally["candidates"] and tally["documents"]:
                raise InputError(
                    f"{name} mixes candidates with plain documents; score each kind apart"
                )
            yield name, item

    sources: list[Iterable[tuple[str, Any]]] = []
    for done, file in enumerate(texts):
        progress("Reading", done, len(texts))
        if is_json_lines(file, jsonl, key):
            sources.append(corpus.add_items(counted(_records(file, key, start))))
        else:
            with naming(file.name):
                text = encode(
                    start.model.bundle, file, start.raw, start.held, end_line=True, corpus=corpus
                )
            sources.append(list(counted([(file.name, text, len(text.inputs))])))
    items: Iterator[tuple[Any, Any]] = chain.from_iterable(sources)
    alone = len(sources) < 2 and all(isinstance(source, list) for source in sources)
    if alone:
        if ids is None:
            name, text = next(items)
        else:
            stored, shape = corpus.add_id_file(
                Path(ids), start.model.bundle.contract.config.vocab_size
            )
            name, text, rows = str(ids), Encoded(stored), shape[0] * (len(shape) == 2)
        if not rows:
            scoring.check_runs(name, text, streams or 1, 1 + unscored)
        runs = tally["documents"] = rows or streams or 1
        tally["losses"], rows = (
            runs * (len(text.inputs) // runs - unscored),
            rows or runs * (runs > 1),
        )
        items = ((None, run) for run in scoring.equal_runs(text, runs))
    if not tally["losses"]:
        need = "the 2 tokens that scoring needs" if unscored else "a token"
        raise InputError(f"no document has {need}; give more text")
    if not tally["candidates"] and (lm_weight, length_bonus) != (1, 0):
        raise InputError("--lm-weight and --length-bonus rank candidates; drop them for documents")

    with _losses_file(per_token, tally["losses"], rows, progress) as sink:
        if tally["candidates"]:
            offset = 0
            for name, candidates in items:
                ranking = candidates.rank(Stream(start), lm_weight, length_bonus)
                for score in ranking.candidates:
                    sink(offset, score.per_token)
                    offset += score.tokens
                yield name, ranking
            return
        names: deque[str | None] = deque()
        documents = (names.append(name) or document for name, document in items)  # type: ignore[func-returns-value]
        batch = min(streams or scoring.DOCUMENTS_AT_ONCE, tally["documents"])
        total = Score(0, 0.0, 0.0)
        for score in scoring.score_documents(start, documents, batch, sink):
            name, total = names.popleft(), Score.total([total, score])
            if not alone:
                yield name, score
    if alone:
        yield None, total


def is_json_lines(file: TextFile, jsonl: bool | None, key: str | None) -> bool:
    """A table or JSON that was scored as prose would give a figure that means nothing."""
    if jsonl is None and file.suffix in (".csv", ".tsv") and not file.exact:
        raise InputError(f"{file.name} is a table; save its text column as JSON Lines")
    return bool(key or jsonl or (jsonl is None and not file.exact and file.is_json()))


def _records(file: TextFile, key: str | None, start: Cursor) -> Iterator[tuple[str, Any, int]]:
    for place, record in file.records():
        name = place if record.get("id") is None else str(record["id"])
        found: tuple[str, Any, int]
        with naming(place):
            if key is None and "candidates" in record:
                candidates = from_json(Candidates, record)
                found = name, candidates, candidates.check(start)
            else:
                text = encode(
                    start.model.bundle, _text(record, key), start.raw, start.held, end_line=True
                )
                found = name, text, len(text.inputs)
        yield found


def _text(record: dict[str, Any], given: str | None) -> Any:
    key = given or "text"
    if given is None and record.get("context"):
        raise InputError("a 'context' needs 'candidates' after it; to ignore it, give --field text")
    if isinstance(record.get(key), str):
        return record[key]
    # If the named key is missing and there are others, it is probably misspelt.
    misspelt = given and key not in record and record.keys() - {"id", "ids"}
    if isinstance(record.get("ids"), list) and not misspelt:
        return record["ids"]
    if key in record:
        raise InputError(f"there is {json.dumps(record[key]):.40} under {key!r}; give a string")
    nor = "" if misspelt else " and no list under 'ids'"
    raise InputError(
        f"there is no text under {key!r}{nor} (its keys are {list(record)!r:.80}); "
        "name the key with --field"
    )


@contextmanager
def _losses_file(
    path: str | os.PathLike[str] | None, count: int, rows: int, progress: StageProgress
) -> Iterator[Sink]:
    """Losses go straight to their place in the file, so that they never pile up in memory."""
    done = 0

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
        shape = (rows, count // rows) if rows else (count,)
        layout = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, layout)
        header = file.tell()
        yield sink
