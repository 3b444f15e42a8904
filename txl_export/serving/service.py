"""Streams by id, served in batches. It knows nothing of the server around it."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from txl_export import limits
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError, TxlError, UnavailableError
from txl_export.serving.protocol import MAX_REQUEST_TOKENS, MAX_TEXT_BYTES, Options, Reply, Request
from txl_export.streams import Model, Sampler, Stream
from txl_export.streams.generation import Writer


@dataclass(eq=False)
class _Job:
    key: Hashable
    options: Options
    stream: Stream
    piece: str | bytes | Ints
    flush: bool
    sampler: Sampler
    reply: Reply = field(default_factory=Reply)
    writer: Writer | None = None


@dataclass
class _Entry:
    stream: Stream
    used_at: float


class StreamService:
    def __init__(
        self,
        model: Model,
        max_streams: int,
        idle_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._model, self._max_streams = model, max_streams
        self._idle_seconds, self._clock = idle_seconds, clock
        self._streams: OrderedDict[Hashable, _Entry] = OrderedDict()  # the longest idle first
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._streams)

    def free_idle(self) -> None:
        with self._lock:
            oldest = self._clock() - self._idle_seconds
            while self._streams and next(iter(self._streams.values())).used_at < oldest:
                self._streams.popitem(last=False)

    def handle(self, requests: Sequence[Request]) -> list[Reply | TxlError]:
        """At most one request for each stream. A bad one gets an error and changes nothing.

        The exception is `end`: the server ends that stream whatever the answer, so this does too.
        """
        with self._lock:
            self.free_idle()
            outcomes: list[_Job | TxlError] = []
            for request in requests:
                try:
                    outcomes.append(self._admit(request))
                except TxlError as error:
                    outcomes.append(error)
            jobs = [job for job in outcomes if isinstance(job, _Job)]
            try:
                self._read(jobs)
                self._generate([job for job in jobs if job.options.max_tokens])
            except BaseException:
                # These streams may have moved on without their clients hearing of it.
                for job in jobs:
                    self._streams.pop(job.key, None)
                raise
            for request in requests:
                if (entry := self._streams.pop(request.stream, None)) and not request.end:
                    self._streams[request.stream] = _Entry(entry.stream, self._clock())
            return [job.reply if isinstance(job, _Job) else job for job in outcomes]

    def _admit(self, request: Request) -> _Job:
        known = self._streams.get(request.stream)
        if request.start:
            if not known and len(self._streams) >= self._max_streams:
                raise UnavailableError(
                    f"this server holds its maximum of {self._max_streams} streams; end one, or use another replica"
                )
            stream = self._model.stream()
        elif known:
            stream = known.stream
        else:
            raise InputError(
                f"stream {request.stream!r} is unknown: it ended, idled for {self._idle_seconds:g} s "
                "or never started; start it again and resend its text"
            )
        options, piece = Options.parse(request.options), self._piece(request)
        flush = options.flush or request.end or options.max_tokens > 0
        count = len(stream.prepare(piece, flush)[0])
        limits.check_range("the number of tokens in a request", count, 0, MAX_REQUEST_TOKENS)
        if options.max_tokens and not count + stream.tokens_seen:
            raise InputError("a stream predicts nothing before its first token; send a prompt")
        if options.stop:
            self._model.bundle.require_tokenizer()
        sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
        self._streams[request.stream] = _Entry(stream, self._clock())
        return _Job(request.stream, options, stream, piece, flush, sampler)

    def _piece(self, request: Request) -> str | bytes | Ints:
        if request.text and len(request.ids):
            raise InputError("a request has both text and ids; leave one of them empty")
        # An empty request counts as text, because ids would release a half-read word.
        if len(request.ids) or not (request.text or self._model.bundle.tokenizer):
            return request.ids
        limits.check_range("the length of the text", len(request.text), 0, MAX_TEXT_BYTES)
        if self._model.bundle.require_tokenizer().kind == "bytes":
            return request.text
        try:
            return request.text.decode()
        except UnicodeDecodeError as error:
            raise InputError("the text is not UTF-8; cut it between characters") from error

    def _read(self, jobs: list[_Job]) -> None:
        for score in (True, False):
            group = [job for job in jobs if job.options.score == score]
            results = self._model.step(
                [job.stream for job in group],
                [job.piece for job in group],
                "nll" if score else "nothing",
                flush=[job.flush for job in group],
            )
            for job, losses in zip(group, results, strict=True):
                job.reply.nll = losses

    def _generate(self, jobs: list[_Job]) -> None:
        for job in jobs if self._model.bundle.tokenizer else ():
            job.writer = job.stream.writer(job.options.stop)
        going = jobs
        while going:
            tokens = [job.sampler.sample(job.stream.next_token()) for job in going]
            self._model.step([job.stream for job in going], [[token] for token in tokens])
            for job, token in zip(going, tokens, strict=True):
                job.reply.ids.append(token)
                job.reply.text += job.writer.write(token) if job.writer else ""
            going = [
                j
                for j in going
                if len(j.reply.ids) < j.options.max_tokens and not (j.writer and j.writer.stopped)
            ]
        for job in jobs:
            job.reply.text += job.writer.finish() if job.writer else ""
