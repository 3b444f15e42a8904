"""Steps any set of streams as one batch, copying memories only when that set changes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend, Distribution, State
from txl_export.bundle import Memory
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError

Want = Literal["nothing", "nll", "hidden"]


@dataclass(eq=False)
class _Batch:
    state: State
    # Streams that once stepped together may later be used from different threads.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Cursor:
    """Where a stream has got to: its memory, alone or as a row of a batch, and what comes next."""

    place: Memory | tuple[_Batch, int]
    upcoming: Callable[[], Distribution] | None = None
    mid_piece: bool = False  # still set afterwards only if reading was interrupted

    def check_whole(self) -> None:
        if self.mid_piece:
            raise InputError(
                "this stream was interrupted in the middle of a piece; reset it, or restore a saved state"
            )

    @property
    def seen(self) -> int:
        if isinstance(self.place, Memory):
            return self.place.seen
        batch, row = self.place
        return int(batch.state.seen[row])

    def memory(self) -> Memory:
        self.check_whole()
        return self.memory_so_far()

    def memory_so_far(self) -> Memory:
        if isinstance(self.place, Memory):
            return self.place
        batch, row = self.place
        with batch.lock:
            return batch.state.memory(row)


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
        parts = [pieces[i][start : start + segment_len] for i in active]
        with _together(backend, [cursors[i] for i in active]) as (state, rows):
            segment, lengths = pad(parts, rows, len(state.seen))
            targets = None
            if want == "nll":
                following = [pieces[i][start + 1 : start + segment_len + 1] for i in active]
                targets, counts = pad(following, rows, len(state.seen), segment.shape[1])
                targets = targets if counts.any() else None
            for i in active:
                cursors[i].mid_piece = True
            prediction = state.step(segment, lengths, targets)
            if targets is not None or want == "hidden":
                values, counts = (
                    (prediction.hidden(), lengths)
                    if targets is None
                    else (prediction.nll(), counts)
                )
                for i, row in zip(active, rows, strict=True):
                    results[i].append(values[row, : counts[row]].copy())
            for i, row in zip(active, rows, strict=True):
                if len(pieces[i]) <= start + segment_len and backend.contract.output == "log_probs":
                    cursors[i].upcoming = prediction.next_token_later(row)
    return [np.concatenate(result) for result in results]


def pad(
    parts: Sequence[NDArray[Any]], rows: Sequence[int], batch: int, width: int | None = None
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The parts as rows of a zero-padded batch, and each row's length."""
    lengths = np.zeros(batch, np.int64)
    lengths[list(rows)] = [len(part) for part in parts]
    padded = np.zeros((batch, width or lengths.max(), *parts[0].shape[1:]), parts[0].dtype)
    for row, part in zip(rows, parts, strict=True):
        padded[row, : len(part)] = part
    return padded, lengths


@contextmanager
def _together(backend: Backend, cursors: list[Cursor]) -> Iterator[tuple[State, list[int]]]:
    """One state that holds all the cursors. Idle rows cost time too, so at most half may be."""
    places = [cursor.place for cursor in cursors if not isinstance(cursor.place, Memory)]
    batches = {batch for batch, _ in places}
    if (
        len(places) < len(cursors)
        or len(batches) > 1
        or 2 * len(places) <= len(places[0][0].state.seen)
    ):
        batch = _Batch(backend.load([cursor.memory_so_far() for cursor in cursors]))
        places = [(batch, row) for row in range(len(cursors))]
        for cursor, place in zip(cursors, places, strict=True):
            cursor.place = place
    batch = places[0][0]
    with batch.lock:
        yield batch.state, [row for _, row in places]
