"""Streams that outlive a request. Only the event loop's thread uses them."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from txl_export.serving.http.settings import Refusal, ServerLimits
from txl_export.streams.cursor import Cursor


@dataclass(eq=False)
class Session:
    """A request runs on a fork, which replaces the cursor only if that request succeeds."""

    id: str = field(default_factory=lambda: f"sess-{secrets.token_urlsafe(24)}")
    cursor: Cursor | None = None  # until it has read something
    used_at: float = field(default_factory=time.monotonic)
    busy: bool = False

    def describe(self) -> dict[str, Any]:
        seen = self.cursor.slot.seen if self.cursor else 0
        return {"id": self.id, "object": "session", "tokens_seen": seen}


class Sessions:
    def __init__(self, caps: ServerLimits) -> None:
        self._caps = caps
        self._open: dict[str, Session] = {}

    def __len__(self) -> int:
        return len(self._open)

    def create(self) -> Session:
        self.free_idle()
        if len(self._open) >= self._caps.max_sessions:
            raise Refusal(
                429,
                "too_many_sessions",
                f"this server holds its maximum of {self._caps.max_sessions} sessions; delete one, or try later",
            )
        session = Session()
        self._open[session.id] = session
        return session

    def find(self, key: str) -> Session:
        session = self._open.get(key)
        if session is None or self._has_idled(session):
            raise Refusal(
                404,
                "session_not_found",
                f"this session is unknown: it was deleted, idled for {self._caps.idle_seconds} s "
                "or never began; create another and resend its text",
            )
        return session

    def delete(self, key: str) -> None:
        del self._open[self.find(key).id]

    @contextmanager
    def use(self, key: str) -> Iterator[Session]:
        session = self.find(key)
        if session.busy:
            raise Refusal(
                409, "session_busy", "this session is in another request; wait for its reply"
            )
        session.busy = True
        try:
            yield session
        finally:
            session.busy, session.used_at = False, time.monotonic()

    def free_idle(self) -> None:
        self._open = {key: each for key, each in self._open.items() if not self._has_idled(each)}

    def _has_idled(self, session: Session) -> bool:
        return not session.busy and time.monotonic() - session.used_at > self._caps.idle_seconds
