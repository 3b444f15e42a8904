"""txl-export serve"""

import ipaddress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from txl_export.cli import context, options
from txl_export.cli.output import note, printable


@click.command()
@options.bundle_argument
@options.valued("--host", "127.0.0.1", "The address to listen on.")
@options.valued("--port", 8000, "The port to listen on; 0 is any free one.")
@click.option(
    "--api-key",
    envvar="TXL_API_KEY",
    show_envvar=True,
    help="Require this bearer token. Other users can see a flag, so prefer the variable.",
)
@click.option("--name", help="The model's name in replies.  [default: the bundle's folder]")
@options.valued("--max-batch", 32, "Completions or inputs that run at once, each with a memory.")
@options.valued("--max-queue", 256, "Completions or inputs that may wait beyond those.")
@options.valued("--max-tokens", 65_536, "Tokens that one request may read and generate.")
@options.valued("--max-sessions", 32, "Sessions open at once, each with a memory.")
@options.valued("--idle-seconds", 600, "A session is forgotten after this long unused.")
@options.valued("--drain-seconds", 30, "How long requests may go on after SIGTERM.")
@options.segment_option
@options.raw_option
@options.backend_options
def serve(bundle: Path, host: str, port: int, api_key: str | None, **flags: Any) -> None:
    """Serve a bundle over HTTP, until SIGTERM or Ctrl-C."""
    from txl_export.serving import http

    caps = http.ServerLimits(**{key: flags[key] for key in vars(http.ServerLimits())})
    model, name, raw = context.load_model(bundle, flags), flags["name"], flags["raw"]

    def ready(url: str) -> None:
        click.echo(printable(f"Serving {bundle} on {model.backend.name} at {url}"))
        if not api_key and not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback:
            note("Note: Whoever can reach this address can use the model; set TXL_API_KEY.")
        context.print_notes(model.bundle)

    http.serve(
        model, host=host, port=port, api_key=api_key, name=name, raw=raw, caps=caps, ready=ready
    )
