"""Where a stream has got to. A `Stream` is this and a lock; the scheduler's jobs use it bare."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from txl_export.backends import Distribution
from txl_export.backends.head import prepare_batch
from txl_export.backends.pool import Slot
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.streams.inputs import Corpus, Encoded, Piece, encode
from txl_export.streams.segments import Row, Sliceable, Want, check_finite, read_rows, read_segment
from txl_export.text import TextFile
from txl_export.text.tokenizer import NOTHING_HELD, HeldText

if TYPE_CHECKING:
    from txl_export.streams.model import Model

RECENT = 256  # the ids that a stream keeps, for the repetition penalty
NO_PROMPT = "this model predicts nothing before its first token; give a prompt"

_ONE_TOKEN = np.ones(1, np.int64)
_WORTH_A_COPY = 64  # segments; a copy of a memory takes about as long as one or two


@dataclass(eq=False, slots=True)
class Cursor:
    model: Model
    slot: Slot
    raw: bool | None = None
    upcoming: Distribution | None = None
    held: HeldText = NOTHING_HELD
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT))
    unknown: int = 0
    reading: tuple[Row, Encoded] | None = None  # still set afterwards only by an interruption

    def fork(self) -> Cursor:
        slot = self.slot.pool.fork(self.slot)
        return replace(self, slot=slot, recent=self.recent.copy(), unknown=0)

    def encode(self, piece: Piece, flush: bool = True) -> Encoded:
        corpus = Corpus() if isinstance(piece, TextFile) else None
        return encode(self.model.bundle, piece, self.raw, self.held, flush=flush, corpus=corpus)

    def settle(self) -> Cursor:
        """Takes in the piece that was being read, all of it or none.

        If an interruption left the cursor's own memory part of the way through, it reads the rest.
        """
        if self.reading:
            row, piece = self.reading
            if row.left and (not row.read or row.slot is not self.slot):
                self.reading = None
                return self
            while row.left:
                read_segment(self.slot.pool, [row], self.model.segment_len, "nothing")
            recent, last = self.recent.copy(), np.asarray(piece.inputs[-RECENT:])
            recent.extend(last.tolist() if last.ndim == 1 else ())
            # Nothing is called from here on, so Python won't stop between these.
            self.slot, self.upcoming = row.slot or self.slot, row.upcoming or self.upcoming
            self.held, self.recent, self.reading = piece.held, recent, None
            self.unknown += piece.unknown
        return self

    def release(self) -> Cursor:
        """Reads the text that it holds back or, if it has none at all, the token before any text."""
        if self.held.text or not self.slot.seen:
            piece = self.encode("") if self.held.text else Encoded(np.empty(0, np.int64), self.held)
            read_pieces([self], [piece if self.slot.seen else self.model.or_start(piece)])
        return self

    def released(self) -> Cursor:
        """Returns a cursor that can say what comes next, without changing this one."""
        return self.fork().release() if self.held.text or not self.slot.seen else self

    def distribution(self) -> Distribution:
        """Returns what follows the last token read. Held text doesn't count."""
        if self.upcoming is None:
            self.model.check_predicts()
            raise InputError(NO_PROMPT)
        return self.upcoming

    def first_loss(self, ids: Sliceable) -> Floats:
        """Returns the loss of the first of these ids, or none if the cursor has read nothing."""
        if not len(ids) or self.upcoming is None:
            return np.empty(0, np.float32)
        return np.array([-self.upcoming.log_prob(np.asarray(ids[:1]).item())], np.float32)


def read_pieces(
    cursors: Sequence[Cursor],
    pieces: Sequence[Encoded],
    want: Want = "nothing",
    token_types: Sequence[Ints | None] = (),
) -> list[Floats]:
    """Gives each cursor its piece, as one batch, and returns what is wanted for each."""
    model, rows = cursors[0].model, []
    pool, width = model.backend.pool, model.backend.contract.hidden_width
    for index, (cursor, piece) in enumerate(zip(cursors, pieces, strict=True)):
        row = Row(piece.inputs, slot=cursor.slot, keep=True)
        row.token_types = token_types[index] if token_types else None
        if row.left > _WORTH_A_COPY * model.segment_len:  # so that an interruption can drop it
            row.slot = pool.fork(cursor.slot)
        if want == "nll":
            row.targets, row.parts = piece.inputs[1:], [cursor.first_loss(piece.inputs)]
        else:
            row.parts = [np.empty((0, width) if want == "hidden" else 0, np.float32)]
        rows.append(row)
    for cursor, row, piece in zip(cursors, rows, pieces, strict=True):
        cursor.reading = row, piece
    list(read_rows(pool, rows, model.segment_len, want, len(rows)))
    for cursor in cursors:
        cursor.settle()
    if want == "nothing":
        return [row.parts[0] for row in rows]
    return [check_finite(np.concatenate(row.parts)) for row in rows]


def read_token(cursor: Cursor, token: int) -> None:
    """Takes the short path for a sampled token, which needs no check and no padding."""
    slot, seen = cursor.slot, cursor.slot.seen
    try:
        prediction = slot.pool.step((slot,), np.array(token, np.int64, ndmin=2), _ONE_TOKEN)
        cursor.upcoming = prediction.next_token(0)
    except BaseException:
        slot.pool.rewind(slot, seen)
        raise
    cursor.recent.append(token)


def read_tokens(cursors: Sequence[Cursor], tokens: Sequence[int]) -> None:
    """Gives each cursor one sampled token, as one batch. If it fails, they must be dropped."""
    slots, segment = [cursor.slot for cursor in cursors], np.array(tokens, np.int64)[:, None]
    prediction = slots[0].pool.step(slots, segment, np.ones(len(slots), np.int64))
    for row, (cursor, token) in enumerate(zip(cursors, tokens, strict=True)):
        cursor.upcoming = prediction.next_token(row)
        cursor.recent.append(token)


def branch(
    cursors: Sequence[Cursor], parents: Sequence[int], tokens: Sequence[int]
) -> list[Cursor]:
    """Returns a cursor for each child, which has read its token. A last child reuses its parent."""
    last = {parent: child for child, parent in enumerate(parents)}
    children = [
        cursors[parent] if last[parent] == child else cursors[parent].fork()
        for child, parent in enumerate(parents)
    ]
    if children:
        read_tokens(children, tokens)
        prepare_batch([child.distribution() for child in children])
    return children
