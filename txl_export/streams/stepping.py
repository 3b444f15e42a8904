"""Steps any set of cursors as one batch, each in its own slot of the backend's pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Distribution, Prediction
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import CheckError
from txl_export.streams.cursor import Cursor
from txl_export.streams.runner import Encoded

Want = Literal["nothing", "nll", "hidden"]


def read_pieces(
    cursors: Sequence[Cursor],
    pieces: Sequence[Encoded],
    want: Want = "nothing",
    token_types: Sequence[Ints] | None = None,
) -> list[Floats]:
    """Give each cursor its piece. Returns what is wanted, for each piece."""
    runner = cursors[0].runner
    segment_len, width = runner.segment_len, runner.backend.contract.hidden_width
    results = [[np.empty((0, width) if want == "hidden" else 0, np.float32)] for _ in cursors]
    inputs = [piece.inputs for piece in pieces]
    if want == "nll":
        for cursor, ids, result in zip(cursors, inputs, results, strict=True):
            result.append(first_loss(cursor, ids))
    for start in range(0, max(map(len, inputs)), segment_len):
        active = [i for i, rest in enumerate(inputs) if len(rest) > start]
        rests = [inputs[i][start:] for i in active]
        types = token_types and [token_types[i][start:] for i in active]
        prediction, losses = read_segment([cursors[i] for i in active], rests, want == "nll", types)
        hidden = prediction.hidden() if want == "hidden" else None
        for row, i in enumerate(active):
            count = len(rests[row])
            results[i].append(losses[row] if hidden is None else hidden[row, :count].copy())
    for cursor, piece in zip(cursors, pieces, strict=True):
        cursor.settle(piece)
    return [check_finite(np.concatenate(result)) for result in results]


def read_segment(
    cursors: Sequence[Cursor],
    rests: Sequence[NDArray[Any]],
    score: bool,
    token_types: Sequence[Ints] | None = None,
) -> tuple[Prediction, list[Floats]]:
    """One step over the start of what each cursor has left to read. The caller settles them.

    With `score`, each row's losses are those of the tokens that follow the ones just read.
    """
    runner = cursors[0].runner
    length = runner.segment_len
    segment, lengths = pad([rest[:length] for rest in rests])
    types = pad([row[:length] for row in token_types])[0] if token_types else None
    targets, counts = None, np.zeros_like(lengths)
    if score and any(len(rest) > 1 for rest in rests):
        targets, counts = pad([rest[1 : length + 1] for rest in rests], segment.shape[1])
    for cursor in cursors:
        cursor.mid_piece = True
    slots = [cursor.slot for cursor in cursors]
    prediction = runner.backend.pool.step(slots, segment, lengths, targets, types)
    if runner.backend.contract.output == "log_probs":
        for row, (cursor, rest) in enumerate(zip(cursors, rests, strict=True)):
            if len(rest) <= length:
                cursor.upcoming = prediction.next_token_later(row)
    losses = np.empty((len(rests), 0), np.float32) if targets is None else prediction.nll()
    return prediction, [row[:count].copy() for row, count in zip(losses, counts, strict=True)]


def read_tokens(cursors: Sequence[Cursor], tokens: Sequence[int]) -> None:
    """One sampled token for each cursor. The rows share one pass over the head."""
    if len(cursors) == 1:
        cursors[0].read_token(tokens[0])
        return
    for cursor in cursors:
        cursor.mid_piece = True
    slots, segment = [cursor.slot for cursor in cursors], np.array(tokens, np.int64)[:, None]
    prediction = slots[0].pool.step(slots, segment, np.ones(len(slots), np.int64))
    distributions = prediction.next_tokens(range(len(slots)))
    for cursor, token, distribution in zip(cursors, tokens, distributions, strict=True):
        cursor.upcoming, cursor.mid_piece = _known(distribution), False
        cursor.recent.append(token)


def released(cursor: Cursor) -> Cursor:
    """The cursor itself or, if it holds text back, a fork that has read that text."""
    if not cursor.held.text:
        return cursor
    twin = cursor.fork()
    read_pieces([twin], [twin.encode("")])
    return twin


def first_loss(cursor: Cursor, ids: Ints) -> Floats:
    """The loss of the first of these ids, or none if the cursor has read nothing."""
    if not len(ids) or cursor.upcoming is None:
        return np.empty(0, np.float32)
    return np.array([-cursor.upcoming().log_prob(int(ids[0]))], np.float32)


def check_finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise CheckError(
            "a result is not finite; run txl-export parity on this backend, or use a higher precision"
        )
    return values


def pad(parts: Sequence[NDArray[Any]], width: int | None = None) -> tuple[NDArray[Any], Ints]:
    """The parts as rows of a zero-padded batch, and each row's length."""
    lengths = np.array([len(part) for part in parts], np.int64)
    padded = np.zeros((len(parts), width or lengths.max(), *parts[0].shape[1:]), parts[0].dtype)
    for row, part in enumerate(parts):
        padded[row, : len(part)] = part
    return padded, lengths


def _known(distribution: Distribution) -> Callable[[], Distribution]:
    return lambda: distribution
