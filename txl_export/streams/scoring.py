"""Scores documents in a batch whose rows are refilled as documents end."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from txl_export.backends.pool import Slot
from txl_export.bundle.memory import Floats
from txl_export.streams.corpus import Corpus, Document
from txl_export.streams.cursor import Cursor
from txl_export.streams.runner import Runner
from txl_export.streams.stepping import check_finite, first_loss, pad

_MOST_BEGUN = 16_384  # results that may wait behind one long document

# Gets losses, and their place among all documents' losses laid end to end.
Sink = Callable[[int, Floats], None]


@dataclass(frozen=True)
class Score:
    """Means are None where no token was scored."""

    tokens: int  # a document's first counts only after a context
    total_nll: float
    characters: float | None = None  # the share of the text that those tokens stand for
    unknown: int = 0
    per_token: Floats | None = field(default=None, repr=False, compare=False)

    @property
    def nll(self) -> float | None:
        return self.total_nll / self.tokens if self.tokens else None

    @property
    def perplexity(self) -> float | None:
        if self.nll is None:
            return None
        return math.exp(self.nll) if self.nll < 700 else math.inf

    @property
    def bits_per_token(self) -> float | None:
        return None if self.nll is None else self.nll / math.log(2)

    @property
    def bits_per_character(self) -> float | None:
        return self.total_nll / math.log(2) / self.characters if self.characters else None

    def to_dict(self) -> dict[str, Any]:
        means = ("nll", "perplexity", "bits_per_token", "bits_per_character")
        return {name: getattr(self, name) for name in ("tokens", "total_nll", *means, "unknown")}

    @classmethod
    def total(cls, scores: Sequence[Score]) -> Score:
        counts = [score.characters for score in scores if score.characters is not None]
        characters = sum(counts) if len(counts) == len(scores) else None
        nll = math.fsum(score.total_nll for score in scores)
        return cls(
            sum(score.tokens for score in scores),
            nll,
            characters,
            sum(score.unknown for score in scores),
        )


def score_of(document: Document, tokens: int, total_nll: float) -> Score:
    share = document.characters and document.characters * tokens / max(document.length, 1)
    return Score(tokens, total_nll, share, document.unknown)


@dataclass(eq=False)
class _Row:
    document: Document
    count: int  # of its losses
    offset: int  # of its next loss, among all documents'
    read: int = 0
    total: float = 0.0
    slot: Slot | None = None

    def add(self, losses: Floats, sink: Sink) -> None:
        self.total += float(check_finite(losses).sum(dtype=np.float64))
        sink(self.offset, losses)
        self.offset += len(losses)


def score_corpus(
    runner: Runner, corpus: Corpus, documents: Iterable[Document], *, batch: int, sink: Sink,
    context: Cursor | None = None,
) -> Iterator[tuple[Document, Score]]:  # fmt: skip
    """Results in order, as they come. A document is cut at multiples of the segment length.

    Each starts from a fresh memory or from the context's, which lets its first token be scored.
    """
    contract, pool = runner.backend.contract, runner.backend.pool
    runner.check_language_model()
    contract.check_batch(batch)
    waiting, offset = iter(documents), 0
    begun: deque[_Row] = deque()
    active: list[_Row] = []
    while True:
        while len(active) < batch and len(begun) < _MOST_BEGUN and (new := next(waiting, None)):
            first = first_loss(context, corpus.read(new, 0, 1)) if context else np.empty(0, "f4")
            row = _Row(new, max(new.length - 1, 0) + len(first), offset)
            row.add(first, sink)
            offset += row.count
            begun.append(row)
            if new.length > 1:
                row.slot = pool.fork(context.slot) if context else pool.take()
                active.append(row)
        if not begun:
            return
        if active:
            _step(runner, corpus, active, sink)
            active = [row for row in active if row.slot]
        while begun and not begun[0].slot:
            row = begun.popleft()
            yield row.document, score_of(row.document, row.count, row.total)


def _step(runner: Runner, corpus: Corpus, rows: Sequence[_Row], sink: Sink) -> None:
    span = runner.segment_len + 1
    ids, lengths = pad([corpus.read(row.document, row.read, row.read + span) for row in rows])
    inputs, targets = np.ascontiguousarray(ids[:, :-1]), np.ascontiguousarray(ids[:, 1:])
    slots = [row.slot for row in rows if row.slot]
    losses = runner.backend.pool.step(slots, inputs, lengths - 1, targets).nll()
    for row, length, own in zip(rows, (lengths - 1).tolist(), losses, strict=True):
        row.add(own[:length], sink)
        row.read += length
        if row.read == row.document.length - 1:
            row.slot = None
