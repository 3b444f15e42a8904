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
@options.valued("--name", "txl", "The model's name on the server.")
@options.valued("--host", "127.0.0.1", "The address that the printed command listens on.")
@options.engine_option
@click.option("--gpu", is_flag=True, help="Run the ONNX graph on a GPU.")
@click.option("--max-batch", type=int, help="Requests in a batch.  [default: 16, or the engine's]")
@options.valued("--max-streams", 256, "Streams open at once.")
@options.valued("--idle-seconds", 300, "Free a stream after this long without a request.")
@options.valued("--threads", 0, "CPU threads; 0 is one for each core.")
@click.option("--streaming", is_flag=True, help="Send text as it comes, over gRPC's stream_infer.")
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
