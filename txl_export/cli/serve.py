"""txl-export serve"""

import ipaddress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from txl_export.cli import options
from txl_export.cli.context import load_model, print_notes
from txl_export.cli.output import note, printable

_LIMITS = {
    "max_batch": "Completions that run at once, each with a memory of its own.  [default: 32]",
    "max_queue": "Completions that may wait beyond those.  [default: 256]",
    "max_tokens": "Tokens that one request may read and generate.  [default: 65536]",
    "max_sessions": "Sessions open at once, each with a memory of its own.  [default: 32]",
    "idle_seconds": "A session is forgotten after this long unused.  [default: 600]",
    "drain_seconds": "How long requests may go on after SIGTERM.  [default: 30]",
}


@click.command()
@options.bundle_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, help="The port; 0 is any free one.")
@click.option(
    "--api-key",
    envvar="TXL_API_KEY",
    show_envvar=True,
    help="Require this bearer token. Other users can see a flag, so prefer the variable.",
)
@click.option("--name", help="The model's name in replies.  [default: the bundle's folder]")
@options.combined(
    *(
        click.option(f"--{key.replace('_', '-')}", type=int, help=text)
        for key, text in _LIMITS.items()
    )
)
@options.segment_option
@options.raw_option
@options.backend_options
def serve(bundle: Path, host: str, port: int, api_key: str | None, **flags: Any) -> None:
    """Serve a bundle over HTTP, until SIGTERM or Ctrl-C."""
    from txl_export.serving import http

    caps = http.ServerLimits(**{key: flags[key] for key in _LIMITS if flags[key] is not None})
    model, name, raw = load_model(bundle, flags), flags["name"], flags["raw"]

    def ready(url: str) -> None:
        click.echo(printable(f"Serving {bundle} on {model.backend.name} at {url}"))
        if not api_key and not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback:
            note("Note: Whoever can reach this address can use the model; set TXL_API_KEY.")
        print_notes(model.bundle)

    http.serve(
        model, host=host, port=port, api_key=api_key, name=name, raw=raw, caps=caps, ready=ready
    )
