"""txl-export export"""

from __future__ import annotations

import shlex
from typing import Any

import click
from click import Choice

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.options import SEGMENT_LEN, flag, valued
from txl_export.cli.output import lengths, size
from txl_export.cli.parity import own_code_fields

_CLAMP = options.Bounded(-1, 2**31 - 1)
_FOR = "Write only what the fused CPU backend needs, or only the ONNX graphs."
_LONGEST = "the longest of 64, --segment-len and a document"
_MEMORY = "Keep keys and values (fast), or hidden states (half the size)."
_TAKES = "What the graph takes. A model with no vocabulary always takes embeddings."
_GIVES = "log_probs, if the model has a head"


@click.command()
@click.argument("checkpoint")
@options.output_folder
@valued("--for target", "all", _FOR, type=Choice(["cpu", "onnx", "all"]))
@valued("--precision", "fp32", "The type of the weights.", type=Choice(options.PRECISIONS))
@flag("--mem-len", options.MEM_LEN, "Tokens that each layer remembers.")
@flag("--clamp-len", _CLAMP, "Greater distances count as this one; -1 for none.")
@valued("--same-length/--no-same-length", None, "Give every token equal context.")
@flag("--segment-len", SEGMENT_LEN, "Tokens in each step, by default.")
@flag("--max-segment-len", SEGMENT_LEN, "The longest segment.", _LONGEST)
@flag("--max-length", SEGMENT_LEN, "The tokens that run cuts a document to.", "as in training")
@valued("--memory", "kv", _MEMORY, type=Choice(["kv", "hidden"]))
@valued("--input-kind", "tokens", _TAKES, type=Choice(["tokens", "embeddings"]))
@flag("--output-kind", ("log_probs", "hidden"), "What the graph gives.", _GIVES)
@options.checkpoint_options
@options.against_option
@flag("--tolerance", float, "The error that parity allows.", "by precision")
@options.force_option
@output.json_option
def export(as_json: bool, **flags: Any) -> None:
    """Export a checkpoint to a bundle, and check its parity.

    CHECKPOINT is a file, a folder, a TensorFlow prefix, a Hugging Face id, "demo", or a preset with
    random weights, such as "base". Lengths that aren't given are those of the model's own
    evaluation. docs/export.md describes the file of --against, and docs/checkpoints.md each --corpus.
    """
    with output.stages() as progress:
        result = txl.export_bundle(progress=progress, **flags)
    if as_json:
        output.print_json(result.to_dict())
    else:
        show_export(result)
    output.print_notes(result.notes)


def show_export(result: txl.ExportResult) -> None:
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
    output.print_fields(f"Exported {result.bundle.folder}", fields | own_code)
