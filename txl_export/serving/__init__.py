"""Serving over HTTP, and with NVIDIA Triton Inference Server. Both run on one scheduler."""

import asyncio
import re
import sys
from collections.abc import Callable

from txl_export import limits, optional
from txl_export.errors import InputError
from txl_export.serving.sessions import ServerLimits
from txl_export.streams import Model

_SWITCH_SECONDS = 0.0005  # by default, each step could wait 5 ms for the interpreter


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
            asyncio.run(server.listen(host, port, ready))
    finally:
        sys.setswitchinterval(before)
