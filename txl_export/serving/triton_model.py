"""The model that Triton Inference Server's Python backend loads, which serves sequences by id.

The server batches only requests that name the same inputs, so all three are required, and whatever
is optional travels as JSON in one of them.
"""

from __future__ import annotations

import functools
import importlib
import json
import logging
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_export import limits
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError, UnavailableError
from txl_export.serving.sessions import JobOptions, Session, Sessions
from txl_export.storage.jsonfile import from_json, parse_json
from txl_export.streams import Completion, Model, load
from txl_export.streams.cursor import Cursor
from txl_export.streams.scheduler import Job, Scheduler

MAX_REQUEST_TOKENS = 131_072  # read and generated
_MAX_TEXT_BYTES, _MAX_OPTIONS_BYTES = 2**20, 2**16
_SECONDS_BETWEEN_CHECKS = 0.25  # asking whether a client has left is a call to another process


class Reply(NamedTuple):
    nll: Floats
    ids: list[int]
    text: str
    unknown: int
    final: bool  # false for all but the last part of a streamed reply


@dataclass(eq=False)
class Request:
    """Holds a request and its way back. With `streamed`, each token is a reply of its own."""

    stream: Hashable
    respond: Callable[[Reply | Exception], None]
    start: bool = False
    end: bool = False
    text: bytes = b""
    ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    options: bytes = b""
    abandoned: Callable[[], bool] | None = None
    streamed: bool = False
    sent: int = 0  # tokens

    def reply(self, job: Job) -> Reply:
        """Returns what hasn't been sent yet. What the prompt gave goes with the first reply."""
        part, first, self.sent = Completion(job.tokens[self.sent :]), not self.sent, len(job.tokens)
        nll = job.nll() if first else np.empty(0, np.float32)
        return Reply(nll, part.ids, part.text, job.prompt.unknown * first, bool(job.outcome))


@dataclass(frozen=True, kw_only=True)
class _TritonOptions(JobOptions):
    flush: bool = True
    score: bool = True
    bytes: bool = False


class StreamService:
    """Knows nothing of the server around it."""

    def __init__(self, model: Model, max_streams: int, idle_seconds: float, max_batch: int) -> None:
        self.scheduler = Scheduler(model, max_batch, max_running=max_streams)
        self.sessions = Sessions(max_streams, idle_seconds)
        self._model, self._lock = model, threading.Lock()

    def free_idle(self) -> None:
        with self._lock:
            self.sessions.free_idle()

    def submit(self, request: Request) -> None:
        """Serves a stream's requests in order. A bad one gets an error and changes nothing.

        The exception is `end`: the server ends that stream whatever the answer, so this does too.
        """
        look_up = self.sessions.open if request.start else self.sessions.find
        try:
            with self._lock:
                session = look_up(request.stream)
                session.requests.append(request)
                is_next = len(session.requests) == 1
        except InputError as error:
            return request.respond(error)
        return self._begin(session, is_next)

    def _begin(self, session: Session, has_next: bool) -> None:
        while has_next:
            try:
                self.scheduler.submit([self._job(session, session.requests[0])])
                return
            except Exception as error:
                has_next = self._answer(session, session.cursor, error)

    def _job(self, session: Session, request: Request) -> Job:
        model = self._model
        if not (cursor := model.cursor() if request.start else session.cursor):
            raise self.sessions.unknown()
        limits.check_range("the length of the text", len(request.text), 0, _MAX_TEXT_BYTES)
        limits.check_range("the length of the options", len(request.options), 0, _MAX_OPTIONS_BYTES)
        values = parse_json(request.options or b"{}", "options", 'give one like {"max_tokens": 20}')
        options = from_json(_TritonOptions, values)
        if request.text and len(request.ids):
            raise InputError("a request has both text and ids; leave one of them empty")
        piece: str | bytes | Ints = request.ids
        # An empty request counts as text, because ids would release a half-read word.
        if not len(request.ids) and (request.text or model.bundle.tokenizer):
            try:
                piece = request.text if options.bytes else request.text.decode()
            except UnicodeDecodeError as error:
                raise InputError("the text is not UTF-8; cut it between characters") from error
        options = replace(options, flush=True) if request.end else options
        (job,) = options.jobs(model, [piece], cursor, None, MAX_REQUEST_TOKENS)
        job.start = lambda: cursor  # a copy for each request would cost more than a token
        job.want, job.resumes = "nll" if options.score else "nothing", not request.end
        job.abandoned, job.on_end = request.abandoned, functools.partial(self._ended, session)
        if request.streamed:
            job.on_token = lambda job: request.respond(request.reply(job))
        return job

    def _ended(self, session: Session, job: Job) -> None:
        """A stream that stopped midway is forgotten, since its client can't know how far it got."""
        failure = job.error or InputError("the request was cancelled; start its stream again")
        reply = session.requests[0].reply(job) if job.outcome == "done" else failure
        self._begin(session, self._answer(session, getattr(job, "cursor", None), reply))

    def _answer(self, session: Session, cursor: Cursor | None, reply: Reply | Exception) -> bool:
        """Returns whether the stream has another request waiting."""
        with self._lock:
            request = session.requests.popleft()
            session.cursor, session.used_at = None if request.end else cursor, time.monotonic()
            if not (has_next := bool(session.requests)) and not session.cursor:
                del self.sessions[request.stream]
        request.respond(reply)
        return has_next


class TritonPythonModel:
    """Is what the server loads. The scheduler answers each request when it is ready."""

    def initialize(self, arguments: dict[str, str]) -> None:
        self._server = importlib.import_module("triton_python_backend_utils")
        config = json.loads(arguments["model_config"])
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        folder = Path(arguments["model_repository"]) / arguments["model_version"]
        backend, threads = settings["backend"] or None, int(settings["threads"]) or None
        engine = folder / "engine" if backend == "tensorrt" else None
        model = load(folder / "bundle", backend, threads=threads, engine=engine)
        model.bundle.verify()  # a damaged file should stop the load, not fail a request later
        idle_seconds, max_streams = float(settings["idle_seconds"]), int(settings["max_streams"])
        self._streamed = self._server.using_decoupled_model_transaction_policy(config)
        self._service = StreamService(model, max_streams, idle_seconds, config["max_batch_size"])
        self._threads, closing = ExitStack(), threading.Event()
        self._threads.enter_context(self._service.scheduler.in_background())
        self._threads.callback(closing.set)

        def sweep() -> None:
            while not closing.wait(idle_seconds / 2):  # the server doesn't say when one has idled
                self._service.free_idle()

        threading.Thread(target=sweep, daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._service.submit(self._parsed(request, request.get_response_sender()))

    def finalize(self) -> None:
        self._threads.close()

    def _parsed(self, request: Any, sender: Any) -> Request:
        server, checked_at = self._server, time.monotonic()

        def has_left() -> bool:
            nonlocal checked_at
            if time.monotonic() - checked_at < _SECONDS_BETWEEN_CHECKS:
                return False
            checked_at = time.monotonic()
            return sender.is_cancelled()

        def send(reply: Reply | Exception) -> None:
            final = server.TRITONSERVER_RESPONSE_COMPLETE_FINAL * getattr(reply, "final", True)
            try:
                sender.send(self._response(reply), flags=final)
            except server.TritonModelException:  # the other requests must go on
                logging.getLogger(__name__).exception("a reply could not be sent")

        # The arrays are views of memory that the server takes back when `execute` returns.
        given = {tensor.name(): tensor.as_numpy()[0].copy() for tensor in request.inputs()}
        start = bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        end = bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
        inputs = given["text"].item(), given["ids"], given["options"].item()
        key = request.correlation_id()
        return Request(key, send, start, end, *inputs, has_left, self._streamed)

    def _response(self, reply: Reply | Exception) -> Any:
        server, error = self._server, self._server.TritonError
        if isinstance(reply, Exception):
            code = error.INVALID_ARG if isinstance(reply, InputError) else error.INTERNAL
            if isinstance(reply, UnavailableError) or getattr(reply, "status", 0) == 429:
                code = error.UNAVAILABLE
            return server.InferenceResponse(error=error(str(reply) or repr(reply), code))
        tensors = [
            server.Tensor("nll", reply.nll[None]),
            server.Tensor("generated_ids", np.array([reply.ids], np.int64)),
            server.Tensor("generated_text", np.array([[reply.text.encode()]], object)),
            server.Tensor("unknown_words", np.array([[reply.unknown]], np.int64)),
        ]
        return server.InferenceResponse(tensors)
