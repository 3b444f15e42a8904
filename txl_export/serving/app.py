"""The routes, and what every request passes on its way to them."""

import asyncio
import hmac
import secrets
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import prometheus_client as prometheus
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from txl_export import limits
from txl_export.errors import InputError
from txl_export.serving.completions import CompletionBody, Exchange, Waker, describe_error
from txl_export.serving.routes import Routes
from txl_export.serving.sessions import Refusal, ServerLimits, Session, Sessions
from txl_export.storage.jsonfile import from_json, parse_json
from txl_export.streams import Model
from txl_export.streams.scheduler import Scheduler

MAX_BODY_BYTES, BODY_SECONDS = 2 * 2**20, 30

_QUICK_BYTES = 2048  # a body this small is prepared in less time than a change of thread takes
_CLIENT_LEFT = 499
_STOP_SIGNALS, _POLL_SECONDS = (signal.SIGTERM, signal.SIGINT), 0.25
_JSON_ROUTES = "/v1/rescore /v1/suggest /v1/embeddings /predict /rerank /tokenize /detokenize"
_LOWER = "lower --max-batch or --max-sessions"
_NO_ROUTE = "there is no such path, nor a chat API; use /v1/completions, and end base_url with /v1"
_ERROR_TYPES = {400: "Empty", 422: "Validation", 429: "Overloaded", 503: "Unhealthy"}


class Server:
    def __init__(
        self, model: Model, name: str, api_key: str | None, raw: bool | None, caps: ServerLimits
    ) -> None:
        self.model, self.name, self._key, self.raw, self.caps = model, name, api_key, raw, caps
        self.routes, generates = Routes(self), model.backend.contract.output == "log_probs"
        # What is wrong with the model should stop the start, not fail a request later.
        model.bundle.verify()
        if model.backend.contract.input != "tokens":
            raise InputError("this model reads vectors, not text; use txl-export run or package")
        if not generates:
            _ = self.routes.predictor
        states = caps.max_batch + caps.max_sessions * generates
        needed = states * model.backend.pool.state_bytes
        limits.check_fits(f"the state of {states:,} streams", needed, _LOWER)
        self.scheduler, self.waker = Scheduler(model, caps.max_batch), Waker()
        self.worker = ThreadPoolExecutor(1)  # for the model's work that isn't the scheduler's
        self.sessions = Sessions(caps.max_sessions, caps.idle_seconds)
        self._started, self.in_hand, self.draining = int(time.time()), 0, False
        own = self._registry = prometheus.CollectorRegistry()
        about, labels = "Requests answered; 499 is a client that left.", ["route", "status"]
        self._requests = prometheus.Counter("txl_requests", about, labels, registry=own)
        about, labels = "Time to answer.", ["route"]
        self._seconds = prometheus.Histogram("txl_request_seconds", about, labels, registry=own)
        prometheus.ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, total, gauge = self.scheduler, CounterMetricFamily, GaugeMetricFamily
        yield total("txl_steps", "Steps of the model.", scheduler.steps)
        yield total("txl_prompt_tokens", "Tokens read.", scheduler.tokens_read)
        yield total("txl_generated_tokens", "Tokens made.", scheduler.tokens_generated)
        yield gauge("txl_running", "Choices being run.", scheduler.running)
        yield gauge("txl_waiting", "Choices in the queue.", len(scheduler.waiting))
        yield gauge("txl_sessions", "Open sessions.", len(self.sessions))
        yield gauge("txl_slots", "Memories in the pool.", len(self.model.backend.pool))

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        app.on_response_prepare.append(self._allow_pages)
        get, post = app.router.add_get, app.router.add_post
        get("/health", self._health)
        get("/metrics", self._report)
        get("/tokenizer_info", self._describe_tokenizer)
        get("/v1/models", self._describe_model)
        get("/v1/models/{name}", self._describe_model)
        post("/v1/completions", self._complete)
        post("/v1/sessions", self._session)
        get("/v1/sessions/{id}", self._session)
        app.router.add_delete("/v1/sessions/{id}", self._session)
        for path in _JSON_ROUTES.split():
            post(path, partial(self._call, getattr(Routes, path.rpartition("/")[2])))
        return app

    async def listen(self, host: str, port: int, ready: Callable[[str], None]) -> None:
        """Serves until a signal comes, and then drains."""
        loop, signals = asyncio.get_running_loop(), list[int]()
        quiet: Any = {"access_log": None, "auto_decompress": False, "handler_cancellation": True}
        runner = web.AppRunner(self.application(), **quiet, shutdown_timeout=0.1)  # after the drain
        await runner.setup()
        handlers = {n: signal.signal(n, lambda n, _: signals.append(n)) for n in _STOP_SIGNALS}
        try:
            try:
                await (site := web.TCPSite(runner, host, port, backlog=1024)).start()
            except OSError as error:
                problem = f"can't listen on {host}, port {port}: {error.strerror}"
                raise InputError(f"{problem}; choose another --host or --port") from error
            address, bound = runner.addresses[0][:2]
            ready(f"http://[{address}]:{bound}" if ":" in address else f"http://{address}:{bound}")
            while not signals:
                await asyncio.sleep(_POLL_SECONDS)
                self.sessions.free_idle()
            self.draining, deadline = True, loop.time() + self.caps.drain_seconds
            await site.stop()
            while self.in_hand and loop.time() < deadline and len(signals) < 2:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await runner.cleanup()
            for number, handler in handlers.items():
                signal.signal(number, handler)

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
                raise Refusal(404, "unknown_url", _NO_ROUTE)
            with self.room_for(request.method == "POST", counted=0):
                reply = await handler(request)
            response = reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
            status = response.status
        except ConnectionError:
            response = web.Response(status=status)
        except Exception as error:
            status, body = describe_error(error)
            if route in ("/predict", "/rerank"):  # text-embeddings-inference has its own form
                status = 422 if status == 400 and body["error"]["code"] != "empty" else status
                kind = _ERROR_TYPES.get(status, "Backend")
                body = {"error": body["error"]["message"], "error_type": kind}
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
    def room_for(self, count: int, counted: int = 1) -> Iterator[None]:
        """Holds a request's inputs or choices in hand. The request itself has counted as one."""
        if count > (most := self.caps.max_batch + self.caps.max_queue):
            raise InputError(f"this request is over the limit of {most} inputs; send fewer")
        if self.in_hand + count - counted > most:
            raise Refusal(429, "queue_full", f"the queue of {most} is full; try again soon")
        self.in_hand += count - counted
        try:
            yield
        finally:
            self.in_hand -= count - counted

    async def _call(self, route: Callable[..., Awaitable[Any]], request: web.Request) -> Any:
        return await from_json(route, await _read(request), self.routes)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self.model.check_language_model()
        body = from_json(CompletionBody, await _read(request))
        session = Session() if body.session is None else self.sessions.find(body.session)
        if session.requests:
            raise Refusal(409, "session_busy", "this session is in another request; wait for it")
        with self.room_for(len(body.prompts) * body.n):
            session.requests.append(request)
            try:
                exchange = await _prepare(request, Exchange, self, body, session)
                return await exchange.answer(request)
            finally:
                session.requests.clear()
                session.used_at = time.monotonic()

    async def _session(self, request: web.Request) -> Any:
        key = request.match_info.get("id") or f"sess-{secrets.token_urlsafe(24)}"
        if request.method == "POST":
            self.model.check_language_model()
            if await _read(request):
                raise InputError("a new session takes no keys; send its text in a completion")
            self.sessions.open(key)
        cursor = self.sessions.find(key).cursor
        if request.method == "DELETE":
            del self.sessions[key]
            return {"id": key, "deleted": True}
        return {"id": key, "object": "session", "tokens_seen": cursor.slot.seen if cursor else 0}

    async def _describe_model(self, request: web.Request) -> Any:
        own = {"id": self.name, "object": "model", "created": self._started}
        own |= {"owned_by": "txl-export", "backend": self.model.backend.name}
        if request.match_info.get("name", self.name) != self.name:
            raise Refusal(404, "model_not_found", f"this server's one model is {self.name!r}")
        return own if request.match_info else {"object": "list", "data": [own]}

    async def _describe_tokenizer(self, request: web.Request) -> Any:
        tokenizer = self.model.tokenizer
        start = None if tokenizer.start is None else tokenizer.token_of(tokenizer.start)
        return {"bos_token": start, "eos_token": tokenizer.line_end}

    async def _health(self, request: web.Request) -> Any:
        return {"status": "ok"}

    async def _report(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)


async def _read(request: web.Request) -> dict[str, Any]:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise Refusal(413, "too_large", f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less")
    # Not asyncio.wait_for, which can swallow the cancellation that says that the client has left.
    late = Refusal(408, "too_slow", f"the body took over {BODY_SECONDS} s; send it again")
    timer = asyncio.get_running_loop().call_later(BODY_SECONDS, request.content.set_exception, late)
    try:
        data = await request.read() or b"{}"
    finally:
        timer.cancel()
    values = await _prepare(request, parse_json, data, "the request", "send one JSON object")
    # A server has one model, so any name will do.
    return {key: value for key, value in values.items() if key not in ("model", "user")}


async def _prepare(request: web.Request, work: Callable[..., Any], *arguments: Any) -> Any:
    """Leaves the event loop free while it works on a large body."""
    is_quick = request.content.total_bytes <= _QUICK_BYTES
    return work(*arguments) if is_quick else await asyncio.to_thread(work, *arguments)
