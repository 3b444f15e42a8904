"""What both servers share: the table of sessions, and the way that a request becomes jobs."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from txl_export import limits
from txl_export.errors import InputError
from txl_export.streams import Controls, Model, Sampler
from txl_export.streams.cursor import RECENT, Cursor
from txl_export.streams.generation import Generation, stop_strings
from txl_export.streams.inputs import Piece, encode
from txl_export.streams.scheduler import Job
from txl_export.text.tokenizer import NOTHING_HELD

_MAX_STOPS, _MAX_STOP_LENGTH, _MAX_LISTED = 64, 256, 4_096


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """Bounds what clients can make a server do. `txl-export serve --help` explains each limit."""

    max_batch: int = 32
    max_queue: int = 256
    max_tokens: int = 65_536
    max_sessions: int = 32
    idle_seconds: int = 600
    drain_seconds: int = 30

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            limits.check_range(name, value, int(name not in ("max_queue", "max_sessions")), 2**31)


class Refusal(InputError):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(eq=False)
class Session:
    """A stream that outlives a request."""

    cursor: Cursor | None = None  # until it has read something
    requests: deque[Any] = field(default_factory=deque)  # in hand; the first is being served
    used_at: float = field(default_factory=lambda: time.monotonic())


class Sessions(dict[Hashable, Session]):
    """Holds sessions by id. Threads that share it need a lock."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self._idle_seconds = most, idle_seconds

    def open(self, key: Hashable) -> Session:
        if key not in self and len(self) >= self._most:
            self.free_idle()
            if len(self) >= self._most:
                problem = f"this server holds its maximum of {self._most} sessions"
                raise Refusal(429, "too_many_sessions", f"{problem}; end one, or try later")
        return self.setdefault(key, Session())

    def find(self, key: Hashable) -> Session:
        if key not in self or self._has_idled(self[key]):
            raise self.unknown()
        return self[key]

    def unknown(self) -> Refusal:
        causes = f"it ended, idled for {self._idle_seconds:g} s or never began"
        message = f"this session is unknown: {causes}; start again and resend its text"
        return Refusal(404, "session_not_found", message)

    def free_idle(self) -> None:
        for key in [key for key, session in self.items() if self._has_idled(session)]:
            del self[key]

    def _has_idled(self, session: Session) -> bool:
        return not session.requests and time.monotonic() - session.used_at > self._idle_seconds


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Holds what a request to either server may ask. The sampler and controls check their own."""

    max_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = field(default_factory=dict)
    banned: list[int | str] = field(default_factory=list)
    stop_tokens: list[int | str] = field(default_factory=list)

    # Each of these is a key of one server's requests only.
    n, logprobs, flush = 1, cast(int | None, None), True

    def jobs(
        self, model: Model, pieces: list[Piece], after: Cursor | None, raw: bool | None, most: int
    ) -> list[Job]:
        """Returns `n` jobs for each piece, which follows `after`. Job j has the seed plus j."""
        stops, controls, n = stop_strings(self.stop or None), self._controls(), self.n
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            raise InputError(f"give at most {_MAX_STOPS} stops, of {_MAX_STOP_LENGTH} characters")
        held, recent = (after.held, list(after.recent)) if after else (NOTHING_HELD, [])
        start = after.fork if after else lambda: model.cursor(raw)
        jobs, left, flush = [], most, self.flush or self.max_tokens > 0
        for piece in pieces:
            prompt = encode(model.bundle, piece, raw, held, flush=flush, most=left)
            left -= n * (len(prompt.inputs) + self.max_tokens)
            check_tokens(most - left, most)
            if self.max_tokens and not recent:
                prompt = model.or_start(prompt)
            for j in range(n):
                seed = None if self.seed is None else (self.seed + j) % 2**64
                sampler = Sampler(self.temperature, self.top_k, self.top_p, seed)
                generation = Generation(model.bundle, self.max_tokens, sampler, stops, controls)
                if self.max_tokens:
                    generation.start(recent + prompt.inputs[-RECENT:].tolist(), raw)
                jobs.append(Job(start, prompt, generation))
        return jobs

    def _controls(self) -> Controls:
        if max(map(len, (self.logit_bias, self.banned, self.stop_tokens))) > _MAX_LISTED:
            raise InputError(f"a list of tokens is over the limit of {_MAX_LISTED:,}; send fewer")
        if not all(re.fullmatch(r"[0-9]{1,9}", token) for token in self.logit_bias):
            raise InputError('logit_bias has a key that is no id; give one like {"50": -1.5}')
        return Controls(
            **{name: value for name, value in vars(self).items() if name.endswith("_penalty")},
            bias={int(token): value for token, value in self.logit_bias.items()},
            banned=self.banned,
            stop_tokens=self.stop_tokens,
            log_probs=self.logprobs,
        )


def check_tokens(count: int, most: int) -> None:
    if count > most:
        message = f"this request is over the limit of {most:,} tokens; send less at a time"
        raise Refusal(400, "context_length_exceeded", message)
