"""txl-export export"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, lengths, note, print_fields, print_json, size, stages
from txl_export.cli.parity import own_code_fields

if TYPE_CHECKING:
    from txl_export.workflows.export import ExportResult

_CLAMP = options.Bounded(-1, 2**31 - 1)


@click.command()
@click.argument("checkpoint")
@options.output_folder
@click.option(
    "--for",
    "target",
    type=click.Choice(["cpu", "onnx", "all"]),
    default="all",
    help="Write only what the fused CPU backend needs, or only the ONNX graphs.  [default: all]",
)
@click.option(
    "--precision",
    type=click.Choice(options.PRECISIONS),
    default="fp32",
    help="The type of the weights.  [default: fp32]",
)
@click.option("--mem-len", type=options.MEM_LEN, help="Tokens that each layer remembers.")
@click.option("--clamp-len", type=_CLAMP, help="Greater distances count as this one; -1 for none.")
@click.option(
    "--same-length/--no-same-length", default=None, help="Give every token equal context."
)
@click.option("--segment-len", type=options.SEGMENT_LEN, help="Tokens in each step, by default.")
@click.option(
    "--max-segment-len",
    type=options.SEGMENT_LEN,
    help="The longest segment.  [default: the longest of 64, --segment-len and a document]",
)
@click.option(
    "--max-length",
    type=options.SEGMENT_LEN,
    help="The tokens that run cuts a document to.  [default: as the model was trained]",
)
@click.option(
    "--memory",
    type=click.Choice(["kv", "hidden"]),
    default="kv",
    help="Keep keys and values (fast), or hidden states (half the size).  [default: kv]",
)
@click.option(
    "--input-kind",
    type=click.Choice(["tokens", "embeddings"]),
    default="tokens",
    help="What the graph takes.  [default: tokens, if the model has a vocabulary]",
)
@click.option(
    "--output-kind",
    type=click.Choice(["log_probs", "hidden"]),
    help="What the graph gives.  [default: log_probs, if the model has a head]",
)
@options.checkpoint_options
@options.against_option
@click.option(
    "--tolerance", type=float, help="The error that parity allows.  [default: by precision]"
)
@options.force_option
@json_option
def export(checkpoint: str, output: Path, as_json: bool, **choices: Any) -> None:
    """Export a checkpoint to a bundle, and check its parity.

    CHECKPOINT is a file, a folder, a TensorFlow prefix, a Hugging Face id, "demo", or a preset with
    random weights, such as "base". Lengths that aren't given are those of the model's own
    evaluation. docs/export.md describes the file of --against, and docs/checkpoints.md each --corpus.
    """
    from txl_export.workflows.export import export_bundle

    with stages() as progress:
        result = export_bundle(checkpoint, output, progress=progress, **choices)
    if as_json:
        print_json(result.to_dict())
    else:
        show_export(result)
    for text in result.notes:
        note(f"Note: {text}")


def show_export(result: ExportResult) -> None:
    facts = result.bundle.describe()
    config = facts["config"]
    fields = {
        "model": f"{facts['family']}, {config['n_layers']} layers, {facts['parameters']:,} parameters",
        "bundle": f"{facts['precision']}, {facts['memory']} memory, {size(facts['bytes'])}; "
        f"{size(facts['state_bytes'])} of state for each stream",
        "lengths": f"segment {config['segment_len']} (at most {facts['max_segment_len']}), {lengths(config)}",
    }
    if longest := result.bundle.manifest.task.get("max_length"):
        fields["documents"] = f"cut to {min(longest, facts['max_segment_len'])} tokens"
    for report in result.parity:
        fields[report.files[0]] = report.summary
    own_code = own_code_fields([result.against] if result.against else [], result.assumed)
    if facts["output"] != "log_probs":
        own_code["to use it"] = f"txl-export run {shlex.quote(facts['path'])} FILE"
    print_fields(f"Exported {result.bundle.folder}", fields | own_code)
