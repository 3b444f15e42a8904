"""Scores documents in a batch whose rows are refilled as documents end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import numpy as np

from txl_export.backends import Backend
from txl_export.backends.pool import Slot
from txl_export.bundle.memory import Floats
from txl_export.errors import CheckError, InputError
from txl_export.progress import Progress, no_progress
from txl_export.streams.corpus import Corpus, Document
from txl_export.streams.stepping import pad

# Gets losses, and their place among all documents' losses laid end to end.
Sink = Callable[[int, Floats], None]


@dataclass(frozen=True)
class Score:
    """Means are None where no token was scored."""

    tokens: int  # every token but each document's first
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
        names = ("tokens", "nll", "perplexity", "bits_per_token", "bits_per_character", "unknown")
        return {name: getattr(self, name) for name in names}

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


def score_corpus(
    backend: Backend,
    corpus: Corpus,
    documents: Sequence[Document],
    *,
    batch: int,
    segment_len: int,
    sink: Sink = lambda offset, losses: None,
    progress: Progress = no_progress,
) -> list[Score]:
    """Each document starts from a fresh memory, and is cut at multiples of `segment_len`."""
    contract = backend.contract
    if (contract.input, contract.output) != ("tokens", "log_probs"):
        raise InputError(
            "scoring needs tokens in and log-probabilities out; export without --input-kind and --output-kind"
        )
    counts = [max(document.length - 1, 0) for document in documents]
    offsets, totals, done = [0, *accumulate(counts)], [0.0] * len(documents), 0
    waiting = (index for index, count in enumerate(counts) if count)
    contract.check_batch(batch)
    pool = backend.pool
    active: dict[int, Slot] = {}
    while active := active | {i: pool.take() for i in islice(waiting, batch - len(active))}:
        starts = [slot.seen for slot in active.values()]
        windows = [
            corpus.read(documents[i], at, at + segment_len + 1)
            for i, at in zip(active, starts, strict=True)
        ]
        ids, lengths = pad(windows)
        inputs, targets = np.ascontiguousarray(ids[:, :-1]), np.ascontiguousarray(ids[:, 1:])
        losses = pool.step(list(active.values()), inputs, lengths - 1, targets).nll()
        if not np.isfinite(losses).all():
            raise CheckError(
                "a loss is not finite; run txl-export parity on this backend, or use a higher precision"
            )
        for index, start, length, row in zip(active, starts, lengths - 1, losses, strict=True):
            totals[index] += float(row.sum(dtype=np.float64))
            sink(offsets[index] + start, row[:length])
            done += int(length)
        progress(done, offsets[-1])
        active = {index: slot for index, slot in active.items() if slot.seen < counts[index]}
    return [
        Score(count, total, d.characters and d.characters * count / max(d.length, 1), d.unknown)
        for d, count, total in zip(documents, counts, totals, strict=True)
    ]
