"""txl-export package"""

from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, print_fields, print_json, size


@click.command()
@options.bundle_argument
@options.output_folder
@click.option(
    "--form",
    type=click.Choice(["python", "native"]),
    help="python takes text and generates; native serves the graph itself.  "
    "[default: python for a language model]",
)
@click.option("--name", default="txl", show_default=True, help="The model's name on the server.")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address that the printed command listens on. The server has no authentication.",
)
@options.engine_option
@click.option("--gpu", is_flag=True, help="Run the ONNX graph on a GPU.")
@click.option(
    "--max-batch", type=int, help="Requests in one batch.  [default: 16, or the engine's limit]"
)
@click.option(
    "--max-streams", type=int, default=256, show_default=True, help="Streams open at once."
)
@click.option(
    "--idle-seconds",
    type=int,
    default=300,
    show_default=True,
    help="Free a stream after this long without a request.",
)
@click.option(
    "--threads",
    type=int,
    default=0,
    help="CPU threads for the Python form.  [default: one for each core]",
)
@click.option(
    "--streaming",
    is_flag=True,
    help="Send generated text as it comes. Clients must then use gRPC's stream_infer.",
)
@options.force_option
@json_option
def package(bundle: Path, output: Path, as_json: bool, **choices: Any) -> None:
    """Write a model repository for Triton Inference Server."""
    from txl_export.serving.repository import package_repository

    facts = package_repository(bundle, output, **choices)
    if as_json:
        print_json(facts)
        return
    fields = {
        "model": f"{facts['name']}, in the {facts['form']} form",
        "streams": f"at most {facts['max_streams']:,}, which take {size(facts['max_streams'] * facts['state_bytes'])}",
        "serve": facts["serve_command"],
    }
    print_fields(f"Packaged {output}", fields)
