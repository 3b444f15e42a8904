"""Scores documents, and ranks candidates for what follows one context."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.cursor import Cursor, read_pieces
from txl_export.streams.inputs import Encoded, Piece, as_text, check_many, encode
from txl_export.streams.sampling import check_number
from txl_export.streams.segments import Row, check_finite, pad, read_rows

DOCUMENTS_AT_ONCE = 8

_TOKENS_AT_ONCE = 512  # of candidates: enough to read the weights rarely
# <unk> stands for all of these, and a candidate names one. It then costs about what a vocabulary's
# rarest words do, so that a misspelling seldom beats the word that was meant.
_UNLISTED_WORDS = 1_000_000

# Gets losses, and their place among all documents' losses laid end to end.
Sink = Callable[[int, Floats], None]


@dataclass(frozen=True)
class Score:
    """Says how likely a text is. Its means are None where no token was scored."""

    tokens: int  # a document's first counts only after a context
    total_nll: float
    characters: float | None = None  # the share of the text that those tokens stand for
    unknown: int = 0
    per_token: Floats | None = field(default=None, repr=False, compare=False)

    @property
    def nll(self) -> float | None:
        """Gives the mean loss of a token, in nats."""
        return self.total_nll / self.tokens if self.tokens else None

    @property
    def perplexity(self) -> float | None:
        """Raises e to the mean loss."""
        return None if self.nll is None else math.exp(self.nll) if self.nll < 700 else math.inf

    @property
    def bits_per_token(self) -> float | None:
        """Gives the mean loss of a token, in bits."""
        return None if self.nll is None else self.nll / math.log(2)

    @property
    def bits_per_character(self) -> float | None:
        """Gives the total loss in bits, over the characters of the text."""
        return self.total_nll / math.log(2) / self.characters if self.characters else None

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures that `score --json` prints."""
        means = ("nll", "perplexity", "bits_per_token", "bits_per_character")
        return {name: getattr(self, name) for name in ("tokens", "total_nll", *means, "unknown")}

    @classmethod
    def total(cls, scores: Iterable[Score]) -> Score:
        """Adds up several scores."""
        tokens, nll, characters, unknown = 0, 0.0, 0.0, 0
        for own in scores:
            tokens, nll, unknown = tokens + own.tokens, nll + own.total_nll, unknown + own.unknown
            characters += math.nan if own.characters is None else own.characters
        return cls(tokens, nll, None if math.isnan(characters) else characters, unknown)


@dataclass(frozen=True)
class Ranking:
    """Says which candidate is best: the one with the highest of the combined `scores`."""

    best: int
    text: str | None  # the winner, unless it was given as ids
    scores: list[float]  # -inf for an empty candidate
    candidates: list[Score]  # the language model's part
    unknown: int = 0  # words of the context that the vocabulary lacks

    def to_dict(self) -> dict[str, Any]:
        """Returns what `score --json` prints for a line of candidates."""
        pairs = zip(self.candidates, self.scores, strict=True)
        each = [own.to_dict() | {"score": s if own.tokens else None} for own, s in pairs]
        return {"best": self.best, "text": self.text, "unknown": self.unknown, "candidates": each}


class _Document(Row):
    encoded: Encoded
    sink: Sink | None
    offset: int  # of its first loss
    scored, total = 0, 0.0

    def add(self, values: Floats) -> None:
        self.total += float(check_finite(values).sum(dtype=np.float64))
        if self.sink:
            self.sink(self.offset + self.scored, values)
        else:
            super().add(values)
        self.scored += len(values)


def score_documents(
    start: Cursor, documents: Iterable[Encoded], batch: int, sink: Sink | None = None
) -> Iterator[Score]:
    """Yields scores in order. Each document follows `start`, which lets its first token be scored."""
    model, pool = start.model, start.slot.pool
    model.check_language_model()

    def rows() -> Iterator[_Document]:
        offset = 0
        for each in documents:
            row = _Document(each.inputs[:-1], each.inputs[1:])
            row.encoded, row.sink, row.offset = each, sink, offset
            row.add(start.first_loss(each.inputs))
            row.slot = pool.fork(start.slot) if start.slot.seen and row.left else None
            offset += row.scored + row.left
            yield row

    batch = model.backend.contract.check_batch(batch)
    for row in read_rows(pool, rows(), model.segment_len, "nll", batch):
        losses = None if sink else np.concatenate(row.parts)
        yield _score(row.encoded, row.scored, row.total, losses)


def equal_runs(name: str, document: Encoded, count: int, fewest: int = 2) -> Iterator[Encoded]:
    """Cuts a text as the authors' evaluation does, dropping the remainder."""
    ids, total = document.inputs, len(document.inputs)
    if (length := total // count) < fewest:
        remedy = f" in each of {count} streams; give fewer --streams" * (count > 1) or "; give more"
        has = f"{total} token{'s' * (total != 1)}"
        raise InputError(f"{name} has {has}, and scoring needs {fewest}{remedy}")
    characters = document.characters and document.characters * length / total
    run = Encoded(ids[:length], unknown=document.unknown, characters=characters)
    rest = (ids[i * length : (i + 1) * length] for i in range(1, count))
    return chain([run], (Encoded(each, characters=characters) for each in rest))


def score_candidates(cursor: Cursor, pieces: Sequence[Piece]) -> list[Score]:
    """Scores each piece after the cursor, whose memory they all read and none copies."""
    model, held = cursor.model, cursor.held
    model.check_language_model()
    candidates = [encode(model.bundle, piece, cursor.raw, held) for piece in pieces]
    if not cursor.slot.seen:
        cursor = replace(cursor, held=held._replace(text="")).released()
    cursor.distribution()
    contract, ids = model.backend.contract, [candidate.inputs for candidate in candidates]
    losses = list(map(cursor.first_loss, ids))
    # Without same_length, results depend on where a piece is cut, so cut where a fork would.
    longest = contract.max_segment_len if contract.config.same_length else model.segment_len
    # A last token is only a target. Rows of like lengths go together, so that little is padding.
    waiting = sorted((i for i, own in enumerate(ids) if len(own) > 1), key=lambda i: len(ids[i]))
    while waiting and len(ids[waiting[-1]]) - 1 > longest:
        index = waiting.pop()
        (losses[index],) = read_pieces([cursor.fork()], [candidates[index]], "nll")
    while waiting:
        count = max(1, _TOKENS_AT_ONCE // (len(ids[waiting[-1]]) - 1))
        waiting, rows = waiting[:-count], waiting[-count:]
        segment, lengths = pad([ids[i][:-1] for i in rows])
        targets, _ = pad([ids[i][1:] for i in rows])
        found = model.backend.pool.peek(cursor.slot, segment, lengths, targets)
        for index, row, length in zip(rows, found, lengths, strict=True):
            losses[index] = np.concatenate([losses[index], row[:length]])
    scores = []
    for piece, candidate, own in zip(pieces, candidates, losses, strict=True):
        if as_text(piece) is not None:
            own[candidate.inputs == model.tokenizer.unknown] += math.log(_UNLISTED_WORDS)
        total = float(check_finite(own).sum(dtype=np.float64))
        scores.append(_score(candidate, len(own), total, own))
    return scores


def check_ranking(
    pieces: Iterable[Piece], first_pass: Iterable[float] | None
) -> tuple[list[Piece], list[float]]:
    check_many(pieces, "candidates")
    check_many(() if first_pass is None else first_pass, "scores")
    pieces = list(pieces)
    scores = [0.0] * len(pieces) if first_pass is None else list(first_pass)
    if len(scores) != len(pieces):
        raise InputError(f"give one score for each candidate, not {len(scores)} for {len(pieces)}")
    for score in scores:
        check_number("a candidate's score", score, -1e30, 1e30)
    return pieces, list(map(float, scores))


def rescore(
    cursor: Cursor,
    candidates: Iterable[Piece],
    first_pass: Iterable[float] | None,
    context: Piece | None,
    weight: float,
    bonus: float,
) -> Ranking:
    check_number("the language model's weight", weight, 0)
    check_number("the length bonus", bonus)
    (pieces, scores), unknown = check_ranking(candidates, first_pass), 0
    if context is not None:
        read_pieces([cursor := cursor.fork()], [cursor.encode(context)])
        unknown = cursor.unknown
    found = score_candidates(cursor, pieces)
    if not any(own.tokens for own in found):
        raise InputError("no candidate has anything to score; give at least one with some text")
    for index, (piece, own) in enumerate(zip(pieces, found, strict=True)):
        length = len(piece.split()) if isinstance(piece, str) else own.tokens
        scores[index] += bonus * length - weight * own.total_nll if own.tokens else -math.inf
    winner = pieces[best := scores.index(max(scores))]
    return Ranking(best, winner if isinstance(winner, str) else None, scores, found, unknown)


def _score(piece: Encoded, tokens: int, total_nll: float, losses: Floats | None) -> Score:
    share = piece.characters and piece.characters * tokens / max(len(piece.inputs), 1)
    return Score(tokens, total_nll, share, piece.unknown, losses)
