"""txl-export serve, and txl-export package"""

import ipaddress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.options import flag, valued

_KEY = "Require this bearer token. Other users can see a flag, so prefer the variable."
_FORM = "python takes text and generates; native serves the graph itself."


@click.command()
@options.bundle_argument
@valued("--host", "127.0.0.1", "The address to listen on.")
@valued("--port", 8000, "The port to listen on; 0 is any free one.")
@flag("--api-key", "KEY", _KEY, envvar="TXL_API_KEY", show_envvar=True)
@flag("--name", "NAME", "The model's name in replies.", "the bundle's folder")
@valued("--max-batch", 32, "Completions or inputs that run at once, each with a memory.")
@valued("--max-queue", 256, "Completions or inputs that may wait beyond those.")
@valued("--max-tokens", 65_536, "Tokens that one request may read and generate.")
@valued("--max-sessions", 32, "Sessions open at once, each with a memory.")
@valued("--idle-seconds", 600, "A session is forgotten after this long unused.")
@valued("--drain-seconds", 30, "How long requests may go on after SIGTERM.")
@options.segment_option
@options.raw_option
@options.backend_options
def serve(bundle: Path, **flags: Any) -> None:
    """Serve a bundle over HTTP, until SIGTERM or Ctrl-C."""

    def ready(url: str) -> None:
        click.echo(output.printable(f"Serving {bundle} on {model.backend.name} at {url}"))
        safe = flags["api_key"] or ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback
        warning = "Whoever can reach this address can use the model; set TXL_API_KEY."
        output.print_notes([] if safe else [warning], bundle=model.bundle)

    caps = txl.ServerLimits(**{name: flags.pop(name) for name in vars(txl.ServerLimits())})
    model = options.load_model(bundle, flags)
    txl.serve(model, caps=caps, ready=ready, **flags)


@click.command()
@options.bundle_argument
@options.output_folder
@flag("--form", ("python", "native"), _FORM, "python for a language model")
@valued("--name", "txl", "The model's name on the server.")
@valued("--host", "127.0.0.1", "The address that the printed command listens on.")
@options.engine_option
@flag("--gpu", bool, "Run the ONNX graph on a GPU.")
@flag("--max-batch", int, "Requests in a batch.", "16, or the engine's")
@valued("--max-streams", 256, "Streams open at once.")
@valued("--idle-seconds", 300, "Free a stream after this long without a request.")
@valued("--threads", 0, "CPU threads; 0 is one for each core.")
@flag("--streaming", bool, "Send text as it comes, over gRPC's stream_infer.")
@options.force_option
@output.json_option
def package(as_json: bool, **flags: Any) -> None:
    """Write a model repository for Triton Inference Server."""
    facts = txl.package_repository(**flags)
    if as_json:
        return output.print_json(facts)
    most, model = facts["max_streams"], "{name}, in the {form} form".format(**facts)
    streams = f"at most {most:,}, which take {output.size(most * facts['state_bytes'])}"
    fields = {"model": model, "streams": streams, "serve": facts["serve_command"]}
    return output.print_fields(f"Packaged {facts['path']}", fields)
