"""`txl-export serve`: OpenAI's completions over HTTP, with sessions. It needs the `serve` extra."""

from __future__ import annotations

from collections.abc import Callable

from txl_export import limits, optional
from txl_export.errors import InputError
from txl_export.serving.http.settings import ServerLimits
from txl_export.streams import Model

__all__ = ["ServerLimits", "serve"]

_LIBRARIES = ("aiohttp", "prometheus_client", "pydantic")


def require_libraries() -> None:
    for library in _LIBRARIES:
        optional.require(library, "serving over HTTP", "'txl-export[serve]'")


def serve(
    model: Model, *, host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None,
    name: str | None = None, raw: bool | None = None, caps: ServerLimits | None = None,
    ready: Callable[[str], None] = lambda url: None,
) -> None:  # fmt: skip
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in hand. Port 0 is any free one.

    Call it from the main thread. `ready` gets the server's URL.
    """
    require_libraries()
    from txl_export.serving.http.app import Server
    from txl_export.serving.http.running import run

    limits.check_range("the port", port, 0, 65_535)
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.strip()
    ):
        raise InputError("the API key is empty or not plain ASCII; give another")
    if not host:
        raise InputError("the host is empty; give an address, such as 0.0.0.0 for all of them")
    name = name or model.bundle.folder.resolve().name
    run(Server(model, name, api_key, raw, caps or ServerLimits()), host, port, ready)
