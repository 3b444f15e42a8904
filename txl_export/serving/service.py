"""Triton's streams, by id, on the scheduler. It knows nothing of the server around it."""

from __future__ import annotations

import functools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from txl_export import limits
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError, UnavailableError
from txl_export.serving.protocol import (
    MAX_REQUEST_TOKENS,
    MAX_TEXT_BYTES,
    Options,
    Reply,
    Request,
    controls_of,
)
from txl_export.streams import Completion, Model, Sampler
from txl_export.streams.cursor import NO_PROMPT, Cursor
from txl_export.streams.generation import Generation
from txl_export.streams.job import Job, Scoring
from txl_export.streams.scheduler import Scheduler


@dataclass(eq=False)
class Call:
    """A request and its way back. With `streamed`, each token is a reply of its own."""

    request: Request
    respond: Callable[[Reply | Exception], None]
    abandoned: Callable[[], bool] = lambda: False
    streamed: bool = False
    sent: int = 0  # tokens


class StreamService:
    def __init__(
        self, model: Model, max_streams: int, idle_seconds: float, max_batch: int = 16,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self.scheduler = Scheduler(model.runner, max_batch, max_running=max_streams)
        self._runner, self._max_streams = model.runner, max_streams
        self._idle_seconds, self._clock = idle_seconds, clock
        # With the time of their last use, the longest idle first.
        self._idle: OrderedDict[Hashable, tuple[Cursor, float]] = OrderedDict()
        self._busy: set[Hashable] = set()
        # A stream's calls take turns. The first in each line is being served.
        self._lines: dict[Hashable, deque[Call]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._idle) + len(self._busy)

    def free_idle(self) -> None:
        with self._lock:
            oldest = self._clock() - self._idle_seconds
            while self._idle and next(iter(self._idle.values()))[1] < oldest:
                self._idle.popitem(last=False)

    def submit(self, call: Call) -> None:
        """A bad request gets an error and changes nothing.

        The exception is `end`: the server ends that stream whatever the answer, so this does too.
        """
        self.free_idle()
        with self._lock:
            line = self._lines.setdefault(call.request.stream, deque())
            line.append(call)
            first = len(line) == 1
        self._begin(call if first else None)

    def _begin(self, call: Call | None) -> None:
        while call:
            cursor = None
            try:
                cursor = self._claim(call.request)
                job = self._job(call.request, cursor)
            except Exception as error:
                call = self._answer(call, cursor, error)
                continue
            job.abandoned, job.on_end = call.abandoned, functools.partial(self._ended, call)
            job.on_token = functools.partial(_send_part, call) if call.streamed else None
            self.scheduler.submit([job])
            return

    def _ended(self, call: Call, job: Job) -> None:
        """A stream that stopped midway is forgotten, since its client can't know how far it got."""
        failure = job.error or InputError("the request was cancelled; start its stream again")
        reply = _reply(call, job, final=True) if job.outcome == "done" else failure
        self._begin(self._answer(call, job.cursor, reply))

    def _answer(self, call: Call, cursor: Cursor | None, reply: Reply | Exception) -> Call | None:
        """Returns the stream's next call."""
        key = call.request.stream
        with self._lock:
            self._busy.discard(key)
            if cursor and not call.request.end:
                self._idle[key] = cursor, self._clock()
            line = self._lines[key]
            line.popleft()
            following = line[0] if line else None
            if not line:
                del self._lines[key]
        call.respond(reply)
        return following

    def _claim(self, request: Request) -> Cursor | None:
        with self._lock:
            cursor, _ = self._idle.pop(request.stream, (None, 0))
            if not cursor and not request.start:
                raise InputError(
                    f"stream {request.stream!r} is unknown: it ended, idled for {self._idle_seconds:g} s "
                    "or never started; start it again and resend its text"
                )
            if len(self) >= self._max_streams:
                raise UnavailableError(
                    f"this server holds its maximum of {self._max_streams} streams; end one, or use another replica"
                )
            self._busy.add(request.stream)
            return cursor

    def _job(self, request: Request, known: Cursor | None) -> Job:
        runner, options = self._runner, Options.parse(request.options)
        cursor = known if known and not request.start else Cursor.fresh(runner)
        flush = options.flush or request.end or options.max_tokens > 0
        prompt = runner.encode(
            self._piece(request), cursor.raw, cursor.held, flush=flush, most=MAX_REQUEST_TOKENS
        )
        ids = prompt.inputs
        if len(ids) > MAX_REQUEST_TOKENS:
            raise InputError(
                f"the tokens in a request are over the limit of {MAX_REQUEST_TOKENS:,}; send it in parts"
            )
        sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
        if options.stop:
            runner.bundle.require_tokenizer()
        generation = None
        if options.max_tokens:
            if not len(ids) and not cursor.recent:
                raise InputError(NO_PROMPT)
            last = int(ids[-1]) if len(ids) else cursor.recent[-1]
            generation = Generation(
                runner, last, options.max_tokens, sampler, options.stop, controls_of(options)
            )
        scoring: Scoring = "losses" if options.score else "nothing"
        return Job(lambda: cursor, prompt, generation, scoring, keep=not request.end)

    def _piece(self, request: Request) -> str | bytes | Ints:
        bundle = self._runner.bundle
        if request.text and len(request.ids):
            raise InputError("a request has both text and ids; leave one of them empty")
        # An empty request counts as text, because ids would release a half-read word.
        if len(request.ids) or not (request.text or bundle.tokenizer):
            return request.ids
        limits.check_range("the length of the text", len(request.text), 0, MAX_TEXT_BYTES)
        if bundle.require_tokenizer().kind == "bytes":
            return request.text
        try:
            return request.text.decode()
        except UnicodeDecodeError as error:
            raise InputError("the text is not UTF-8; cut it between characters") from error


def _send_part(call: Call, job: Job) -> None:
    call.respond(_reply(call, job, final=False))


def _reply(call: Call, job: Job, final: bool) -> Reply:
    """What hasn't been sent yet. The losses go with the first reply."""
    part, nll = (
        Completion(job.tokens[call.sent :]),
        np.empty(0, np.float32) if call.sent else job.nll(),
    )
    call.sent = len(job.tokens)
    return Reply(nll, part.ids, part.text, final)
