"""`txl-export serve`: listens until a signal comes, and then drains. It needs the `serve` extra."""

from __future__ import annotations

import asyncio
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from txl_export import limits, optional
from txl_export.errors import InputError
from txl_export.streams import Model

if TYPE_CHECKING:
    from txl_export.serving.app import Server

_SWITCH_SECONDS = 0.0005  # by default, each step could wait 5 ms for the interpreter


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


def serve(
    model: Model,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    raw: bool | None = None,
    caps: ServerLimits | None = None,
    ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in hand.

    Call it from the main thread. Port 0 is any free one, and `ready` gets the server's URL.
    """
    for library in "aiohttp", "prometheus_client":
        optional.require(library, "serving over HTTP", "'txl-export[serve]'")
    from txl_export.serving.app import Server

    limits.check_range("the port", port, 0, 65_535)
    if api_key is not None and not re.fullmatch(r" *[!-~][ -~]*", api_key):
        raise InputError("the API key is empty or not plain ASCII; give another")
    if not host:
        raise InputError("the host is empty; give an address, such as 0.0.0.0 for all of them")
    name = name or model.bundle.folder.resolve().name
    server = Server(model, name, api_key, raw, caps or ServerLimits())
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with server.worker, server.scheduler.in_background():
            asyncio.run(_listen(server, host, port, ready))
    finally:
        sys.setswitchinterval(before)


async def _listen(server: Server, host: str, port: int, ready: Callable[[str], None]) -> None:
    from aiohttp import web

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    async def signalled(within: float) -> bool:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopping.wait(), within)
        return stopping.is_set()

    runner = web.AppRunner(
        server.application(),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=0.1,  # the drain comes first
    )
    await runner.setup()
    handlers = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        site = web.TCPSite(runner, host, port, backlog=1024)
        try:
            await site.start()
        except OSError as error:
            problem = f"can't listen on {host}, port {port}: {error.strerror}"
            raise InputError(f"{problem}; choose another --host or --port") from error
        address, bound = runner.addresses[0][:2]
        ready(f"http://[{address}]:{bound}" if ":" in address else f"http://{address}:{bound}")
        while not await signalled(min(server.caps.idle_seconds / 2, 10)):
            server.sessions.free_idle()
        stopping.clear()  # a second signal cuts the drain short
        server.draining = True
        await site.stop()
        deadline = loop.time() + server.caps.drain_seconds
        while server.in_hand and loop.time() < deadline and not await signalled(0.05):
            pass
    finally:
        await runner.cleanup()
        for number, handler in handlers.items():
            signal.signal(number, handler)
