"""Steps any set of streams as one batch, each in its own slot of the backend's pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend, Distribution
from txl_export.backends.pool import Slot
from txl_export.bundle import Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError

Want = Literal["nothing", "nll", "hidden"]


@dataclass(eq=False)
class Cursor:
    """Where a stream has got to: the slot that holds its memory, and what comes next."""

    slot: Slot
    upcoming: Callable[[], Distribution] | None = None
    mid_piece: bool = False  # still set afterwards only if reading was interrupted

    def check_whole(self) -> None:
        if self.mid_piece:
            raise InputError(
                "this stream was interrupted in the middle of a piece; reset it, or restore a saved state"
            )

    @property
    def seen(self) -> int:
        return self.slot.seen

    def memory(self) -> Memory:
        self.check_whole()
        return self.slot.pool.memory(self.slot)

    def fork(self) -> Cursor:
        self.check_whole()
        return Cursor(self.slot.pool.fork(self.slot), self.upcoming)


def advance(
    backend: Backend,
    cursors: Sequence[Cursor],
    pieces: Sequence[NDArray[Any]],
    want: Want,
    segment_len: int,
) -> list[Floats]:
    """Feed each cursor its checked ids or embeddings. Returns what is wanted, for each piece.

    The caller clears `mid_piece` once its own records have caught up.
    """
    empty = np.empty((0, backend.contract.config.d_model) if want == "hidden" else 0, np.float32)
    results = [[empty] for _ in cursors]
    for cursor, piece, result in zip(cursors, pieces, results, strict=True):
        if want == "nll" and len(piece) and cursor.upcoming:
            result.append(np.array([-cursor.upcoming().log_prob(int(piece[0]))], np.float32))

    for start in range(0, max(map(len, pieces), default=0), segment_len):
        active = [i for i, piece in enumerate(pieces) if len(piece) > start]
        segment, lengths = pad([pieces[i][start : start + segment_len] for i in active])
        targets = None
        if want == "nll":
            following = [pieces[i][start + 1 : start + segment_len + 1] for i in active]
            targets, counts = pad(following, segment.shape[1])
            targets = targets if counts.any() else None
        for i in active:
            cursors[i].mid_piece = True
        prediction = backend.pool.step([cursors[i].slot for i in active], segment, lengths, targets)
        if targets is not None or want == "hidden":
            values, counts = (
                (prediction.hidden(), lengths) if targets is None else (prediction.nll(), counts)
            )
            for row, i in enumerate(active):
                results[i].append(values[row, : counts[row]].copy())
        for row, i in enumerate(active):
            if len(pieces[i]) <= start + segment_len and backend.contract.output == "log_probs":
                cursors[i].upcoming = prediction.next_token_later(row)
    return [np.concatenate(result) for result in results]


def pad(parts: Sequence[NDArray[Any]], width: int | None = None) -> tuple[NDArray[Any], Ints]:
    """The parts as rows of a zero-padded batch, and each row's length."""
    lengths = np.array([len(part) for part in parts], np.int64)
    padded = np.zeros((len(parts), width or lengths.max(), *parts[0].shape[1:]), parts[0].dtype)
    for row, part in enumerate(parts):
        padded[row, : len(part)] = part
    return padded, lengths
