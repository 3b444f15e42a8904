"""One request to OpenAI's /v1/completions, from its body to its last byte."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import re
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiohttp import web

from txl_export import limits
from txl_export.errors import InputError, TxlError, UnavailableError
from txl_export.serving.sessions import JobOptions, Refusal, Session
from txl_export.streams import Completion, Token
from txl_export.streams.generation import decoder_after
from txl_export.streams.scheduler import Job

if TYPE_CHECKING:
    from txl_export.serving.app import Server

MAX_CHOICES, MAX_LOGPROBS = 128, 5

_SEND_SECONDS = 60  # for a client that stops reading without leaving
_NEVER_WAITS_BYTES = 2**14  # well under what asyncio buffers before it pauses a writer
_NEXT_WORD = re.compile(r"\s*(\S*)")


@dataclass(frozen=True, kw_only=True)
class CompletionBody(JobOptions):
    prompt: str | list[Any] = ""
    max_tokens: int = 16
    n: int = 1
    logprobs: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: dict[str, Any] = field(default_factory=dict)
    best_of: int = 1
    suffix: str = ""
    session: str | None = None

    def __post_init__(self) -> None:
        limits.check_range("logprobs", self.logprobs or 0, 0, MAX_LOGPROBS)
        count = len(self.prompts) * self.n
        limits.check_range("the number of prompts times n", count, 1, MAX_CHOICES)
        if not all(isinstance(prompt, str | list) for prompt in self.prompts):
            raise InputError("the prompt is neither text nor ids; give one, or a list of them")
        if self.session is not None and count > 1:
            raise InputError("a session is one stream; give it one prompt, with n at 1")
        if self.best_of not in (1, self.n) or self.suffix:
            raise InputError("best_of and suffix aren't offered; leave them out")

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        return list(given) if several else [given]


class Waker:
    """Sets events from the scheduler's thread, with one system call for all of a step's."""

    def __init__(self) -> None:
        self._events: deque[asyncio.Event] = deque()
        self._called = False

    def set(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._called:
            self._called = True
            loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._called = False
        while self._events:
            self._events.popleft().set()


class Exchange:
    """Runs a request's jobs. A session's request runs on a copy, which it keeps only on success."""

    def __init__(self, server: Server, body: CompletionBody, session: Session) -> None:
        model, raw, most, after = server.model, server.raw, server.caps.max_tokens, session.cursor
        self._server, self._body, self._session = server, body, session
        self._tokenizer = model.bundle.tokenizer
        self._recent = list(after.recent) if after else []
        self._jobs = body.jobs(model, [prompt or [] for prompt in body.prompts], after, raw, most)
        for job in self._jobs:
            job.resumes = body.session is not None
            if body.echo and body.logprobs is not None:
                job.want = "log_probs" if body.logprobs else "nll"
        self._sent = dict.fromkeys(range(len(self._jobs)), 0)  # tokens, of each unfinished choice
        self._echoed: dict[int, int] = {}  # characters

    async def answer(self, request: web.Request) -> web.StreamResponse:
        loop, transport, news = asyncio.get_running_loop(), request.transport, asyncio.Event()
        head: Any = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion"}
        head |= {"created": int(time.time()), "model": self._server.name}

        def has_left() -> bool:
            return not self._jobs or transport is None or transport.is_closing()

        def wake(job: Job) -> None:
            if self._jobs:
                self._server.waker.set(loop, news)

        async def take() -> list[dict[str, Any]]:
            """Waits for parts to send. Without `stream`, there are none until every job is done."""
            await news.wait()
            news.clear()
            if has_left():
                raise ConnectionResetError
            if error := next((job.error for job in self._jobs if job.error), None):
                raise error
            if not self._body.stream and not all(job.outcome == "done" for job in self._jobs):
                return []
            # An echo decodes the whole prompt, which would hold up the other clients.
            return await asyncio.to_thread(self._parts) if self._body.echo else self._parts()

        for job in self._jobs:
            job.on_token = wake if self._body.stream else None
            job.on_end, job.abandoned = wake, has_left
        self._server.scheduler.submit(self._jobs)
        try:
            if not self._body.stream:
                while not (choices := await take()):
                    pass
                return web.json_response(head | {"choices": choices, "usage": self._commit()})
            headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            response, events = web.StreamResponse(headers=headers), list[Any]()
            await response.prepare(request)
            try:
                while self._sent:
                    await _send(request, response, events)
                    events = [head | {"choices": [part]} for part in await take()]
                usage = self._commit()
                if self._body.stream_options.get("include_usage"):
                    events.append(head | {"choices": [], "usage": usage})
            except ConnectionError:
                raise
            except Exception as error:  # the status has gone out already
                events = [describe_error(error)[1]]
            await _send(request, response, events, b"data: [DONE]\n\n")
            return response
        finally:
            self._jobs = []

    def _commit(self) -> dict[str, int]:
        """Moves the session on, and returns the request's usage."""
        if self._body.session is not None:
            self._session.cursor = self._jobs[0].cursor
        prompts = [job.prompt for job in self._jobs[:: self._body.n]]
        read, made = sum(len(p.inputs) for p in prompts), sum(len(j.tokens) for j in self._jobs)
        usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return usage | {"unknown_words": sum(prompt.unknown for prompt in prompts)}

    def _parts(self) -> list[dict[str, Any]]:
        """Returns what is new of each choice. The scheduler's thread only ever appends to a job."""
        parts, body, jobs = [], self._body, self._jobs
        for index, sent in list(self._sent.items()) if jobs else ():
            done = jobs[index].outcome == "done"  # before the tokens, so that none is missed
            new = Completion(jobs[index].tokens[sent:])
            # A session's last token is read after it is chosen, and its end waits for that.
            if not done and (not new.tokens or new.tokens[-1].finish_reason):
                continue
            text, echo = self._echo(index, jobs[index]) if body.echo and not sent else ("", [])
            part = {"index": index, "text": text + new.text, "token_ids": new.ids, "logprobs": None}
            if body.logprobs is not None:
                part["logprobs"] = self._log_probs(echo, new.tokens, self._echoed.get(index, 0))
            parts.append(part | {"finish_reason": new.finish_reason if done else None})
            self._sent[index] += len(new.tokens)
            if done:
                del self._sent[index]
        return parts

    def _echo(self, index: int, job: Job) -> tuple[str, list[Token]]:
        text, ids = self._body.prompts[index // self._body.n], job.prompt.inputs.tolist()
        pieces, raw = [""] * len(ids), self._server.raw
        if self._tokenizer:
            pieces = list(map(decoder_after(self._tokenizer, self._recent, raw).feed, ids))
        text = text if isinstance(text, str) else "".join(pieces)
        self._echoed[index], losses = len(text), (-job.nll()).tolist()
        log_probs = [None] * (len(ids) - len(losses)) + losses  # a stream's first token has none
        tops = [()] * (len(ids) - len(job.tops)) + job.tops
        return text, list(map(Token, ids, pieces, _offsets(text, pieces), log_probs, tops))

    def _log_probs(self, echo: list[Token], new: list[Token], start: int) -> dict[str, Any]:
        name, tokens = self._tokenizer.token_of if self._tokenizer else str, echo + new
        # The chosen token is always among the likeliest, with the very same number.
        listed = ([] if t.log_prob is None else [*t.top, (t.id, t.log_prob)] for t in tokens)
        return {
            "tokens": [name(token.id) for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "top_logprobs": [{name(i): p for i, p in t if p > -math.inf} or None for t in listed],
            "text_offset": [token.offset for token in echo] + [start + t.offset for t in new],
        }


def _offsets(text: str, pieces: Sequence[str]) -> Iterator[int]:
    """Yields where each token starts in a prompt, whose spacing, case and rare words it lacks."""
    at = 0
    for piece in pieces:
        yield at
        if text.startswith(piece, at):
            at += len(piece)
        elif (word := piece.strip().lower()) and (found := _NEXT_WORD.match(text, at)):
            known = found[1].lower().startswith(word)
            at = found.start(1) + len(word if known else found[1].rstrip(".,;:!?") or found[1])


async def _send(
    request: web.Request, response: web.StreamResponse, events: list[Any], end: bytes = b""
) -> None:
    data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + end
    transport = request.transport
    if transport and transport.get_write_buffer_size() + len(data) > _NEVER_WAITS_BYTES:
        timer = asyncio.get_running_loop().call_later(_SEND_SECONDS, transport.abort)
        try:
            await response.write(data)
        finally:
            timer.cancel()
    elif data:
        await response.write(data)  # a timer would cost more than the token


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns a status, and a body in OpenAI's form."""
    status, code, message = 500, None, str(error)
    if isinstance(error, Refusal):
        status, code = error.status, error.code
    elif isinstance(error, web.HTTPException):
        status, message = error.status, error.text or error.reason
    elif isinstance(error, InputError | UnavailableError):
        status = 400 if isinstance(error, InputError) else 503
    elif not isinstance(error, TxlError):
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        message = "the server failed on this request; see its log"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
