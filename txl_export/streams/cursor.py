"""Where a stream has got to. A `Stream` is this and a lock; the scheduler's jobs use it bare."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from txl_export.backends import Distribution
from txl_export.backends.pool import Slot
from txl_export.bundle import Memory
from txl_export.errors import InputError
from txl_export.streams.runner import NOTHING_HELD, Encoded, Piece, Runner
from txl_export.streams.snapshot import RECENT, Snapshot
from txl_export.text.tokenizer import HeldText

NO_PROMPT = "a stream predicts nothing before its first token; give a prompt"

_ONE_TOKEN = np.ones(1, np.int64)


@dataclass(eq=False, slots=True)
class Cursor:
    runner: Runner
    slot: Slot
    raw: bool | None = None
    upcoming: Callable[[], Distribution] | None = None
    held: HeldText = NOTHING_HELD
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT))
    unknown: int = 0
    mid_piece: bool = False  # still set afterwards only if reading was interrupted

    @classmethod
    def fresh(cls, runner: Runner, raw: bool | None = None) -> Cursor:
        return cls(runner, runner.backend.pool.take(), raw)

    @classmethod
    def restore(cls, runner: Runner, saved: Snapshot) -> Cursor:
        upcoming = saved.upcoming
        return cls(
            runner,
            runner.backend.pool.take(saved.memory),
            saved.raw,
            None if upcoming is None else lambda: upcoming,
            saved.held,
            deque(saved.recent, RECENT),
        )

    def snapshot(self) -> Snapshot:
        memory, upcoming = self.memory(), self.upcoming() if self.upcoming else None
        return Snapshot(memory, upcoming, list(self.recent), self.held, self.raw)

    def memory(self) -> Memory:
        self.check_whole()
        return self.slot.pool.memory(self.slot)

    def fork(self) -> Cursor:
        self.check_whole()
        slot = self.slot.pool.fork(self.slot)
        return replace(self, slot=slot, recent=self.recent.copy(), unknown=0)

    def check_whole(self) -> None:
        if self.mid_piece:
            raise InputError(
                "this stream was interrupted in the middle of a piece; reset it, or restore a saved state"
            )

    def encode(self, piece: Piece, flush: bool = True) -> Encoded:
        """It changes nothing."""
        self.check_whole()
        return self.runner.encode(piece, self.raw, self.held, flush=flush)

    def settle(self, piece: Encoded) -> None:
        """The slot has read the whole of this piece."""
        self.held = piece.held
        self.unknown += piece.unknown
        if piece.inputs.ndim == 1:
            self.recent.extend(piece.inputs[-RECENT:].tolist())
        self.mid_piece = False

    def distribution(self) -> Distribution:
        """What follows the last token read. Held text doesn't count."""
        if self.mid_piece or self.upcoming is None:
            self.check_whole()
            self.runner.check_predicts()
            raise InputError(NO_PROMPT)
        return self.upcoming()

    def read_token(self, token: int) -> None:
        """The short path for a sampled token, which needs no check and no padding."""
        slot, self.mid_piece = self.slot, True
        prediction = slot.pool.step((slot,), np.array(token, np.int64, ndmin=2), _ONE_TOKEN)
        self.upcoming = prediction.next_token_later(0)
        self.recent.append(token)
        self.mid_piece = False
