"""The routes, and what every request passes on its way to them."""

from __future__ import annotations

import asyncio
import functools
import hmac
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from txl_export import limits
from txl_export.errors import InputError
from txl_export.serving.http import bodies
from txl_export.serving.http.completions import Exchange, Waker, describe_error
from txl_export.serving.http.metrics import Metrics
from txl_export.serving.http.replies import Choice
from txl_export.serving.http.sessions import Sessions
from txl_export.serving.http.settings import BODY_SECONDS, MAX_BODY_BYTES, Refusal, ServerLimits
from txl_export.streams import Model
from txl_export.streams.scheduler import Scheduler

Result = TypeVar("Result")

_QUICK_BYTES = 2048  # a body this small is prepared in less time than a change of thread takes
_CLIENT_LEFT = 499
_NO_ROUTE = (
    "this path isn't served, and there is no chat or embeddings API; "
    "use /v1/completions, and end the client's base_url with /v1"
)


class Server:
    def __init__(
        self, model: Model, name: str, api_key: str | None, raw: bool | None, caps: ServerLimits
    ) -> None:
        model.runner.check_language_model()
        model.bundle.verify()  # a damaged file should stop the start, not fail a request later
        states = caps.max_batch + caps.max_sessions
        limits.check_fits(
            f"the state of {states:,} streams",
            states * model.backend.pool.state_bytes,
            "lower --max-batch or --max-sessions",
        )
        self._model, self._name, self._key, self._raw, self.caps = model, name, api_key, raw, caps
        self.scheduler, self.sessions = Scheduler(model.runner, caps.max_batch), Sessions(caps)
        self._metrics = Metrics(self.scheduler, self.sessions, model.backend.pool)
        self._waker = Waker()
        self._started, self.in_hand, self.draining = int(time.time()), 0, False

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        app.add_routes(
            [
                web.post("/v1/completions", self._complete),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{name}", self._get_model),
                web.post("/v1/sessions", self._create_session),
                web.get("/v1/sessions/{id}", self._get_session),
                web.delete("/v1/sessions/{id}", self._delete_session),
                # vLLM's three, by which lm-eval learns a server's tokens.
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/tokenizer_info", self._describe_tokenizer),
                web.get("/health", self._health),
                web.get("/metrics", self._report),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        began, status = time.perf_counter(), _CLIENT_LEFT
        try:
            if self.draining:
                raise Refusal(503, "draining", "this server is stopping; use another")
            if route != "/health":
                self._check_access(request)
            if isinstance(request.match_info.http_exception, web.HTTPNotFound):
                raise Refusal(404, "unknown_url", _NO_ROUTE)
            response = await handler(request)
            status = response.status
        except (ConnectionError, asyncio.TimeoutError):
            if request.transport:
                request.transport.abort()
            response = web.Response(status=status)
        except Exception as error:
            status, body = describe_error(error)
            headers = {"Retry-After": "1"} if status == 429 else {}
            response = web.json_response(body, status=status, headers=headers)
        finally:
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
        return response

    def _check_access(self, request: web.Request) -> None:
        if self._key is None:
            # Otherwise any page that is open in a browser on this machine could use the server.
            if "Origin" in request.headers:
                raise Refusal(403, "key_needed", "web pages need a key; serve with --api-key")
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        same = hmac.compare_digest(
            given.strip().encode(errors="replace"), self._key.strip().encode()
        )
        if scheme.lower() != "bearer" or not same:
            raise Refusal(
                401,
                "invalid_api_key",
                "the key is missing or wrong; send Authorization: Bearer KEY",
            )

    @contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        most = self.caps.max_batch + self.caps.max_queue
        if self.in_hand + count > most:
            raise Refusal(429, "queue_full", f"the queue of {most} choices is full; try again soon")
        self.in_hand += count
        try:
            yield
        finally:
            self.in_hand -= count

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        runner = self._model.runner
        with ExitStack() as held:
            held.enter_context(self._room_for(1))
            data = await _read(request)
            body = await _prepare(data, bodies.parse, bodies.CompletionBody, data)
            count, most = len(body.prompts) * body.n, self.caps.max_batch + self.caps.max_queue
            if count > most:
                raise InputError(f"prompts times n is over the limit of {most}; send fewer")
            held.enter_context(self._room_for(count - 1))
            session = None
            if body.session is not None:
                session = held.enter_context(self.sessions.use(body.session))
            start = session.cursor if session else None
            jobs = await _prepare(data, body.jobs, runner, self._raw, start, self.caps.max_tokens)
            previous = start.recent[-1] if start else None
            choices = [Choice(runner, body, i, job, previous) for i, job in enumerate(jobs)]
            exchange = Exchange(self._name, body, choices, session)
            return await exchange.answer(request, self.scheduler, self._waker)

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe_model()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._name:
            raise Refusal(404, "model_not_found", f"this server's one model is {self._name!r}")
        return web.json_response(self._describe_model())

    def _describe_model(self) -> dict[str, Any]:
        own = {"id": self._name, "object": "model", "created": self._started}
        return own | {"owned_by": "txl-export", "backend": self._model.backend.name}

    async def _create_session(self, request: web.Request) -> web.Response:
        with self._room_for(1):
            data = await _read(request)
            await _prepare(data, bodies.parse, bodies.Body, data)
        return web.json_response(self.sessions.create().describe())

    async def _get_session(self, request: web.Request) -> web.Response:
        return web.json_response(self.sessions.find(request.match_info["id"]).describe())

    async def _delete_session(self, request: web.Request) -> web.Response:
        self.sessions.delete(request.match_info["id"])
        return web.json_response({"id": request.match_info["id"], "deleted": True})

    async def _tokenize(self, request: web.Request) -> web.Response:
        with self._room_for(1):
            data = await _read(request)
            body = await _prepare(data, bodies.parse, bodies.TokenizeBody, data)
            encode = functools.partial(self._model.runner.encode, most=self.caps.max_tokens)
            ids = (await _prepare(data, encode, body.prompt, self._raw)).inputs
            self._check_count(ids)
        return web.json_response({"tokens": ids.tolist(), "count": len(ids)})

    async def _detokenize(self, request: web.Request) -> web.Response:
        with self._room_for(1):
            data = await _read(request)
            body = await _prepare(data, bodies.parse, bodies.DetokenizeBody, data)
            self._check_count(body.tokens)
            text = await _prepare(data, self._model.bundle.require_tokenizer().decode, body.tokens)
        return web.json_response({"prompt": text})

    def _check_count(self, ids: Sized) -> None:
        if len(ids) > self.caps.max_tokens:
            raise InputError(
                f"the tokens are over the limit of {self.caps.max_tokens:,}; send less"
            )

    async def _describe_tokenizer(self, request: web.Request) -> web.Response:
        """A model with no mark for an end has a line end, or a space, for an empty context."""
        vocabulary = self._model.runner.vocabulary
        start = vocabulary.end or next((s for s in "\n " if s in vocabulary.names), None)
        return web.json_response({"bos_token": start, "eos_token": vocabulary.end})

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _report(self, request: web.Request) -> web.Response:
        body = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(
            body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        )


async def _read(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 2**20} MiB"
        raise Refusal(413, "too_large", f"the body is over the limit of {limit}; use a session")
    try:
        return await asyncio.wait_for(request.read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        raise Refusal(
            408, "too_slow", f"the body took over {BODY_SECONDS} s; send it again"
        ) from None


async def _prepare(data: bytes, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work on a large body leaves the event loop free."""
    if len(data) <= _QUICK_BYTES:
        return work(*arguments)
    return await asyncio.to_thread(work, *arguments)
