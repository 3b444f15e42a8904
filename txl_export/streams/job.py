"""One request to the scheduler, and its results so far."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from txl_export.bundle.memory import Floats
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import Generation, Token, Top
from txl_export.streams.runner import Encoded

Scoring = Literal["nothing", "losses", "top"]
Outcome = Literal["done", "failed", "abandoned"]


@dataclass(eq=False)
class Job:
    """Read a prompt, then generate. Its functions are called on the scheduler's thread."""

    open: Callable[[], Cursor]  # called when its turn comes, so a waiting job holds no slot
    prompt: Encoded
    generation: Generation | None = None
    scoring: Scoring = "nothing"  # of the prompt; "top" adds each position's likeliest tokens
    top_k: int = 0
    keep: bool = False  # whether the cursor is wanted afterwards, and so must read the last token
    on_token: Callable[[Job], None] | None = None
    on_end: Callable[[Job], None] | None = None
    abandoned: Callable[[], bool] = lambda: False

    cursor: Cursor | None = None
    read: int = 0
    losses: list[Floats] = field(default_factory=list)
    tops: list[Top] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    outcome: Outcome | None = None
    error: Exception | None = None

    def nll(self) -> Floats:
        return np.concatenate([np.empty(0, np.float32), *self.losses])

    def end(self, outcome: Outcome, error: Exception | None = None) -> None:
        if self.outcome:
            return
        if outcome != "done" or not self.keep:
            self.cursor = None  # which frees its slot now
        if error:
            traceback.clear_frames(error.__traceback__)  # they would keep slots taken
        self.error, self.outcome = error, outcome
        on_end, self.on_end, self.on_token = self.on_end, None, None
        try:
            if on_end:
                on_end(self)
        except Exception:
            logging.getLogger(__name__).exception("a reply could not be sent")
