"""Listens until a signal comes, and then drains."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from txl_export.errors import InputError
from txl_export.serving.http.app import Server

_SWITCH_SECONDS = 0.0005  # by default, each step could wait 5 ms for the interpreter


def run(server: Server, host: str, port: int, ready: Callable[[str], None]) -> None:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with server.scheduler.in_background():
            asyncio.run(_listen(server, host, port, ready))
    finally:
        sys.setswitchinterval(before)


async def _listen(server: Server, host: str, port: int, ready: Callable[[str], None]) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    runner = web.AppRunner(
        server.application(),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=0.1,  # the drain comes first
    )
    await runner.setup()
    signals = (signal.SIGTERM, signal.SIGINT)
    handlers = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
        for number in signals
    }
    try:
        site = web.TCPSite(runner, host, port, backlog=1024)
        try:
            await site.start()
        except OSError as error:
            raise InputError(
                f"can't listen on {host}, port {port}: {error.strerror}; choose another --host or --port"
            ) from error
        address, bound = runner.addresses[0][:2]
        ready(f"http://[{address}]:{bound}" if ":" in address else f"http://{address}:{bound}")
        while not await _within(min(server.caps.idle_seconds / 2, 10), stopping):
            server.sessions.free_idle()
        stopping.clear()  # a second signal cuts the drain short
        server.draining = True
        await site.stop()
        deadline = loop.time() + server.caps.drain_seconds
        while server.in_hand and loop.time() < deadline and not await _within(0.05, stopping):
            pass
    finally:
        await runner.cleanup()
        for number, handler in handlers.items():
            signal.signal(number, handler)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
