"""The routes, and what every request passes on its way to them."""

from __future__ import annotations

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import prometheus_client as prometheus
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from txl_export import limits
from txl_export.errors import InputError
from txl_export.serving.completions import CompletionBody, Exchange, Waker, describe_error
from txl_export.serving.sessions import Refusal, Session, Sessions, check_tokens
from txl_export.storage.jsonfile import from_json, parse_json
from txl_export.streams import Model, Stream
from txl_export.streams.files import Candidates
from txl_export.streams.inputs import Encoded
from txl_export.streams.scheduler import Scheduler
from txl_export.streams.stream import report_suggestions

if TYPE_CHECKING:
    from txl_export.serving.http import ServerLimits

Result = TypeVar("Result")

MAX_BODY_BYTES, BODY_SECONDS = 2 * 2**20, 30

_QUICK_BYTES = 2048  # a body this small is prepared in less time than a change of thread takes
_CLIENT_LEFT = 499


@dataclass(frozen=True)
class _Tokenize:
    prompt: str = ""
    add_special_tokens: bool = False  # there are none to add


@dataclass(frozen=True)
class _Detokenize:
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class _Rescore(Candidates):
    lm_weight: float = 1.0
    length_bonus: float = 0.0
    session: str | None = None


@dataclass(frozen=True)
class _Suggest:
    prompt: str = ""
    k: int = 5
    complete: bool = False
    session: str | None = None


class Server:
    def __init__(
        self, model: Model, name: str, api_key: str | None, raw: bool | None, caps: ServerLimits
    ) -> None:
        model.check_language_model()
        model.bundle.verify()  # a damaged file should stop the start, not fail a request later
        states = caps.max_batch + caps.max_sessions
        needed, remedy = (
            states * model.backend.pool.state_bytes,
            "lower --max-batch or --max-sessions",
        )
        limits.check_fits(f"the state of {states:,} streams", needed, remedy)
        self._model, self._name, self._key, self._raw, self.caps = model, name, api_key, raw, caps
        self.scheduler, self._waker = Scheduler(model, caps.max_batch), Waker()
        self.worker = ThreadPoolExecutor(1)  # for the model's work that isn't the scheduler's
        self.sessions = Sessions(caps.max_sessions, caps.idle_seconds)
        self._started, self.in_hand, self.draining = int(time.time()), 0, False
        self._registry = registry = prometheus.CollectorRegistry()
        about = "Requests answered; 499 is a client that left."
        self._requests = prometheus.Counter(
            "txl_requests", about, ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "txl_request_seconds", "Time to answer.", ["route"], registry=registry
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, total, gauge = self.scheduler, CounterMetricFamily, GaugeMetricFamily
        yield total("txl_steps", "Steps of the model.", scheduler.steps)
        yield total("txl_prompt_tokens", "Tokens read.", scheduler.tokens_read)
        yield total("txl_generated_tokens", "Tokens made.", scheduler.tokens_generated)
        yield gauge("txl_running", "Choices being run.", scheduler.running)
        yield gauge("txl_waiting", "Choices in the queue.", scheduler.waiting)
        yield gauge("txl_sessions", "Open sessions.", len(self.sessions))
        yield gauge("txl_slots", "Memories in the pool.", len(self._model.backend.pool))

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        app.on_response_prepare.append(self._allow_pages)
        for method, path, handler in (
            ("GET", "/health", self._health),
            ("GET", "/metrics", self._report),
            ("GET", "/v1/models", self._describe_model),
            ("GET", "/v1/models/{name}", self._describe_model),
            ("POST", "/v1/completions", self._complete),
            ("POST", "/v1/rescore", self._rescore),
            ("POST", "/v1/suggest", self._suggest),
            ("POST", "/v1/sessions", self._session),
            ("GET", "/v1/sessions/{id}", self._session),
            ("DELETE", "/v1/sessions/{id}", self._session),
            # vLLM's three, by which lm-eval learns a server's tokens.
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
            ("GET", "/tokenizer_info", self._describe_tokenizer),
        ):
            app.router.add_routes([web.route(method, path, handler)])
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks access, and turns a handler's plain data or error into a reply."""
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        began, status = time.perf_counter(), _CLIENT_LEFT
        try:
            if self.draining:
                raise Refusal(503, "draining", "this server is stopping; use another")
            if self._key and request.method == "OPTIONS":  # a browser asks first, with no key
                return web.Response(status=(status := 204))
            if route != "/health":
                self._check_access(request)
            if isinstance(request.match_info.http_exception, web.HTTPNotFound):
                remedy = "use /v1/completions, and end the client's base_url with /v1"
                raise Refusal(
                    404, "unknown_url", f"there is no such path, nor a chat API; {remedy}"
                )
            with self._room_for(request.method == "POST"):
                reply = await handler(request)
            response = reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
            status = response.status
        except ConnectionError:
            response = web.Response(status=status)
        except Exception as error:
            status, body = describe_error(error)
            headers = {"Retry-After": "1"} if status == 429 else {}
            response = web.json_response(body, status=status, headers=headers)
        finally:
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - began)
        return response

    def _check_access(self, request: web.Request) -> None:
        if self._key is None:
            # Otherwise any page that is open in a browser on this machine could use the server.
            if "Origin" in request.headers:
                raise Refusal(403, "key_needed", "web pages need a key; serve with --api-key")
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        key, sent = self._key.strip().encode(), given.strip().encode(errors="replace")
        if not hmac.compare_digest(sent, key) or scheme.lower() != "bearer":
            message = "the key is missing or wrong; send Authorization: Bearer KEY"
            raise Refusal(401, "invalid_api_key", message)

    async def _allow_pages(self, request: web.Request, response: web.StreamResponse) -> None:
        """Any web page may read the replies of a server that has a key, since it needs that key."""
        if self._key and "Origin" in request.headers:
            asked = request.headers.get("Access-Control-Request-Headers", "Authorization")
            for name, value in {"Origin": "*", "Methods": "*", "Headers": asked}.items():
                response.headers[f"Access-Control-Allow-{name}"] = value

    @contextmanager
    def _room_for(self, count: int, asked: int = 0) -> Iterator[None]:
        most = self.caps.max_batch + self.caps.max_queue
        if asked > most:
            raise InputError(
                f"this request is over the limit of {most} inputs or choices; send fewer"
            )
        if self.in_hand + count > most:
            raise Refusal(429, "queue_full", f"the queue of {most} is full; try again soon")
        self.in_hand += count
        try:
            yield
        finally:
            self.in_hand -= count

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request, CompletionBody)
        count = len(body.prompts) * body.n
        session = Session() if body.session is None else self.sessions.find(body.session)
        if session.requests:
            raise Refusal(409, "session_busy", "this session is in another request; wait for it")
        with self._room_for(count - 1, count):
            session.requests.append(request)
            try:
                settings = self._model, self._raw, self.caps.max_tokens, body, session
                exchange = await _prepare(request, lambda: Exchange(*settings))
                return await exchange.answer(
                    request, self._name, self.scheduler.submit, self._waker
                )
            finally:
                session.requests.clear()
                session.used_at = time.monotonic()

    async def _rescore(self, request: web.Request) -> Any:
        body = await _read(request, _Rescore)
        await _prepare(request, lambda: self._encode(body.context, *body.candidates))
        ranking = await self._after(
            body.session, lambda s: body.rank(s, body.lm_weight, body.length_bonus)
        )
        return ranking.to_dict()

    async def _suggest(self, request: web.Request) -> Any:
        body = await _read(request, _Suggest)
        await _prepare(request, lambda: self._encode(body.prompt))
        return await self._after(
            body.session, lambda s: report_suggestions(s, body.prompt, body.k, body.complete)
        )

    async def _after(self, key: str | None, work: Callable[[Stream], Result]) -> Result:
        """Runs work that changes no stream: on a session's, or on a fresh one."""
        session = Session() if key is None else self.sessions.find(key)
        session.used_at, cursor = time.monotonic(), session.cursor
        future = self.worker.submit(lambda: work(Stream(cursor or self._model.cursor(self._raw))))
        return await asyncio.wrap_future(future)

    async def _session(self, request: web.Request) -> Any:
        key = request.match_info.get("id") or f"sess-{secrets.token_urlsafe(24)}"
        if request.method == "POST":
            await _read(request, _Empty)
            self.sessions.open(key)
        cursor = self.sessions.find(key).cursor
        if request.method == "DELETE":
            del self.sessions[key]
            return {"id": key, "deleted": True}
        return {"id": key, "object": "session", "tokens_seen": cursor.slot.seen if cursor else 0}

    async def _describe_model(self, request: web.Request) -> Any:
        own = {"id": self._name, "object": "model", "created": self._started}
        own |= {"owned_by": "txl-export", "backend": self._model.backend.name}
        if request.match_info.get("name", self._name) != self._name:
            raise Refusal(404, "model_not_found", f"this server's one model is {self._name!r}")
        return own if request.match_info else {"object": "list", "data": [own]}

    async def _tokenize(self, request: web.Request) -> Any:
        body = await _read(request, _Tokenize)
        (found,) = await _prepare(request, lambda: self._encode(body.prompt))
        ids = found.inputs.tolist()
        return {"tokens": ids, "count": len(ids), "unknown_words": found.unknown}

    async def _detokenize(self, request: web.Request) -> Any:
        body, decode = await _read(request, _Detokenize), self._model.tokenizer.decode
        text = await _prepare(
            request, lambda: decode(self._encode(body.tokens)[0].inputs, raw=self._raw)
        )
        return {"prompt": text}

    def _encode(self, *pieces: Any) -> list[Encoded]:
        """Encodes a request's texts, or refuses them as soon as they pass the limit."""
        found, count, most = [], 0, self.caps.max_tokens
        for piece in pieces:
            found.append(self._model.encode(piece, self._raw, most=most))
            check_tokens(count := count + max(len(found[-1].inputs), 1), most)
        return found

    async def _describe_tokenizer(self, request: web.Request) -> Any:
        tokenizer = self._model.tokenizer
        start = None if tokenizer.start is None else tokenizer.token_of(tokenizer.start)
        return {"bos_token": start, "eos_token": tokenizer.line_end}

    async def _health(self, request: web.Request) -> Any:
        return {"status": "ok"}

    async def _report(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)


@dataclass
class _Empty:
    pass


async def _read(request: web.Request, kind: type[Result]) -> Result:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 2**20} MiB"
        raise Refusal(
            413, "too_large", f"the body is over the limit of {limit}; send less at a time"
        )
    # Not asyncio.wait_for, which can swallow the cancellation that says that the client has left.
    late = Refusal(408, "too_slow", f"the body took over {BODY_SECONDS} s; send it again")
    timer = asyncio.get_running_loop().call_later(BODY_SECONDS, request.content.set_exception, late)
    try:
        data = await request.read()
    finally:
        timer.cancel()
    values = await _prepare(
        request, lambda: parse_json(data or b"{}", "the request", "send one object")
    )
    # A server has one model, so any name will do.
    return from_json(kind, {key: v for key, v in values.items() if key not in ("model", "user")})


async def _prepare(request: web.Request, work: Callable[[], Result]) -> Result:
    """Leaves the event loop free while it works on a large body."""
    is_quick = request.content.total_bytes <= _QUICK_BYTES
    return work() if is_quick else await asyncio.to_thread(work)
