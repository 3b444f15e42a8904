"""Scores many continuations against one memory, which they all read and none copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from txl_export.bundle.memory import Floats, Ints
from txl_export.streams.corpus import Choice, Corpus
from txl_export.streams.cursor import Cursor
from txl_export.streams.runner import Encoded
from txl_export.streams.scoring import Score, Sink, score_of
from txl_export.streams.stepping import check_finite, first_loss, pad, read_pieces

_TOKENS_AT_ONCE = 512  # enough to read the weights rarely, and a small part of one state


def score_candidates(cursor: Cursor, candidates: Sequence[Ints]) -> list[Floats]:
    """Each candidate's losses, as a fork would give them. The cursor doesn't change."""
    contract = cursor.runner.backend.contract
    # Without same_length, results depend on where a piece is cut, so cut where a fork would.
    longest = contract.max_segment_len if contract.config.same_length else cursor.runner.segment_len
    losses = [first_loss(cursor, ids) for ids in candidates]
    # A last token is only a target. Rows of like lengths go together, so that little is padding.
    inputs = {i: len(ids) - 1 for i, ids in enumerate(candidates) if len(ids) > 1}
    waiting = sorted(inputs, key=inputs.__getitem__, reverse=True)
    while waiting:
        if inputs[waiting[0]] > longest:
            index = waiting.pop(0)
            (losses[index],) = read_pieces(
                [cursor.fork()], [Encoded(candidates[index], cursor.held)], "nll"
            )
            continue
        count = max(1, _TOKENS_AT_ONCE // inputs[waiting[0]])
        rows, waiting = waiting[:count], waiting[count:]
        segment, lengths = pad([candidates[i][:-1] for i in rows])
        targets, _ = pad([candidates[i][1:] for i in rows])
        found = cursor.slot.pool.peek(cursor.slot, segment, lengths, targets)
        for index, row in zip(rows, found, strict=True):
            losses[index] = np.concatenate([losses[index], row[: inputs[index]]])
    return list(map(check_finite, losses))


def score_choices(
    start: Cursor, corpus: Corpus, choices: Iterable[Choice], sink: Sink
) -> Iterator[tuple[Choice, list[Score]]]:
    """Each choice's context follows what `start` has read."""
    start.runner.check_language_model()
    offset = 0
    for choice in choices:
        cursor = start
        if choice.context.length:
            cursor, ids = start.fork(), corpus.read(choice.context, 0, choice.context.length)
            read_pieces([cursor], [Encoded(ids, cursor.held)])
        candidates = [corpus.read(each, 0, each.length) for each in choice.candidates]
        scores = []
        for each, losses in zip(
            choice.candidates, score_candidates(cursor, candidates), strict=True
        ):
            sink(offset, losses)
            offset += len(losses)
            scores.append(score_of(each, len(losses), float(losses.sum(dtype=np.float64))))
        yield choice, scores
