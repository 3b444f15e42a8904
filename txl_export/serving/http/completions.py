"""One request to /v1/completions, from its jobs to its last byte."""

from __future__ import annotations

import asyncio
import json
import logging
import secrets
import time
from collections import deque
from typing import Any

from aiohttp import web

from txl_export.errors import InputError, TxlError, UnavailableError
from txl_export.serving.http.bodies import CompletionBody
from txl_export.serving.http.replies import Choice
from txl_export.serving.http.sessions import Session
from txl_export.serving.http.settings import Refusal
from txl_export.streams.job import Job
from txl_export.streams.scheduler import Scheduler

_SEND_SECONDS = 60  # for a client that stops reading without leaving
_NEVER_WAITS_BYTES = 2**14  # well under what asyncio buffers before it pauses a writer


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
    def __init__(
        self, name: str, body: CompletionBody, choices: list[Choice], session: Session | None
    ) -> None:
        self._body, self._choices, self._session = body, choices, session
        self._jobs = [choice.job for choice in choices]
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._news, self._left = asyncio.Event(), False

    async def answer(
        self, request: web.Request, scheduler: Scheduler, waker: Waker
    ) -> web.StreamResponse:
        """A client that leaves cancels this, and the scheduler then drops its jobs."""
        loop = asyncio.get_running_loop()

        def wake(job: Job) -> None:
            if not self._left:
                waker.set(loop, self._news)

        for job in self._jobs:
            job.on_end, job.on_token = wake, wake if self._body.stream else None
            job.abandoned = lambda: self._left
        scheduler.submit(self._jobs)
        try:
            return await (self._streamed(request) if self._body.stream else self._whole())
        finally:
            self._left, self._jobs, self._choices = True, [], []

    async def _whole(self) -> web.Response:
        while not await self._wait():
            pass
        choices = await self._take()
        self._commit()
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _streamed(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        await response.prepare(request)
        events: list[Any] = []
        try:
            while not all(choice.ended for choice in self._choices):
                await _send(request, response, events)
                await self._wait()
                events = [self._head | {"choices": [part]} for part in await self._take()]
            self._commit()
            if self._body.stream_options.include_usage:
                events.append(self._head | {"choices": [], "usage": self._usage()})
        except (ConnectionError, asyncio.TimeoutError):
            raise
        except Exception as error:  # the status has gone out already
            events = [describe_error(error)[1]]
        await _send(request, response, events, b"data: [DONE]\n\n")
        return response

    async def _wait(self) -> bool:
        """Whether all jobs are done."""
        await self._news.wait()
        self._news.clear()
        done = all(job.outcome == "done" for job in self._jobs)
        if error := next((job.error for job in self._jobs if job.error), None):
            raise error
        return done

    async def _take(self) -> list[dict[str, Any]]:
        def take() -> list[dict[str, Any]]:
            return [part for choice in choices if (part := choice.take())]

        choices = self._choices
        # An echo decodes the whole prompt, which would hold up the other clients.
        return await asyncio.to_thread(take) if self._body.echo else take()

    def _commit(self) -> None:
        if self._session:
            self._session.cursor = self._jobs[0].cursor

    def _usage(self) -> dict[str, int]:
        read = sum(len(job.prompt.inputs) for job in self._jobs[:: self._body.n])
        made = sum(len(job.tokens) for job in self._jobs)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


async def _send(
    request: web.Request, response: web.StreamResponse, events: list[Any], end: bytes = b""
) -> None:
    data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + end
    unsent = request.transport.get_write_buffer_size() if request.transport else 0
    if unsent + len(data) > _NEVER_WAITS_BYTES:
        await asyncio.wait_for(response.write(data), _SEND_SECONDS)
    elif data:
        await response.write(data)  # a timer would cost more than the token


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """A status, and a body in OpenAI's form."""
    status, code, message = 500, None, str(error)
    if isinstance(error, Refusal):
        status, code = error.status, error.code
    elif isinstance(error, web.HTTPException):
        status, message = error.status, error.text or error.reason
    elif isinstance(error, InputError):
        status = 400
    elif isinstance(error, UnavailableError):
        status = 503
    elif not isinstance(error, TxlError):
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        message = "the server failed on this request; see its log"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
