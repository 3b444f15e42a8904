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


@click.command()
@click.argument("checkpoint")
@options.output_folder
@click.option("--mem-len", type=options.MEM_LEN, help="States that each layer remembers.")
@click.option(
    "--clamp-len",
    type=options.Bounded(-1, 2**31 - 1),
    help="The greatest distance with its own encoding; -1 for no clamp.",
)
@click.option(
    "--same-length/--no-same-length", default=None, help="Give every token the same window."
)
@click.option(
    "--segment-len",
    type=options.SEGMENT_LEN,
    help="The segment length that other commands use by default.",
)
@click.option(
    "--max-segment-len",
    type=options.SEGMENT_LEN,
    help="The longest segment.  [default: the segment length, or 64 if that is more]",
)
@click.option(
    "--memory",
    type=click.Choice(["kv", "hidden"]),
    default="kv",
    show_default=True,
    help="Keep keys and values (fast), or hidden states (half the size).",
)
@click.option(
    "--precision",
    type=click.Choice(options.PRECISIONS),
    default="fp32",
    show_default=True,
    help="The type of the weights.",
)
@click.option(
    "--input-kind",
    type=click.Choice(["tokens", "embeddings"]),
    default="tokens",
    show_default=True,
    help="What the graph takes. A model with no vocabulary always takes vectors.",
)
@click.option(
    "--output-kind",
    type=click.Choice(["log_probs", "hidden"]),
    help="What the graph gives.  [default: log_probs, if the model has a head]",
)
@options.checkpoint_options
@options.against_option
@click.option(
    "--tolerance",
    type=float,
    help="The relative error that parity allows.  [default: by precision]",
)
@options.force_option
@json_option
def export(checkpoint: str, output: Path, as_json: bool, **choices: Any) -> None:
    """Export a checkpoint to a bundle, and check its parity.

    CHECKPOINT is a file, a folder, a TensorFlow prefix, a Hugging Face id, "demo", or a preset with
    random weights, such as "base". Lengths that aren't given are the checkpoint's.

    \b
    The arrays of --against:
      ids          [n] or [rows, n]. Each row starts from a fresh memory.
      nll          [rows, n - 1]: each token's loss after the first, in nats.
      segment_len  The tokens in each call.
      inputs       In place of ids, for vectors: [rows, n, width].
      outputs      In place of nll, with no vocabulary head: [rows, n, width], or
                   [rows, width] for the last position. Named heads, such as
                   value, may be arrays of their own.
      token_types  Optional, [rows, n].
      tolerance    Optional, in place of 1e-4, if your code can't run in float32.
                   For outputs it is multiplied by their RMS, if that is over 1.

    \b
    The tokens of each --corpus, and what a line break becomes:
      wt103, wt2, ptb  Words, in lower case for ptb; <eos>, after blank lines too.
      lm1b             Words; <S> at both ends of a line.
      tokens, events   Your own, between whitespace; nothing.
      characters       Characters, with spaces only if there is a token for them;
                       its own token, or <eos>.
      text8            Lower-case characters, with _ for a space; nothing.
      enwik8           Bytes; nothing.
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
        "graph": f"{facts['precision']}, {facts['memory']} memory, {size(facts['bytes'])}; "
        f"{size(facts['state_bytes'])} of state for each stream",
        "lengths": f"segment {config['segment_len']} (at most {facts['max_segment_len']}), {lengths(config)}",
    }
    for report in result.parity:
        fields[report.files[0]] = report.summary
    own_code = own_code_fields([result.against] if result.against else [], result.assumed)
    hint = (
        None
        if facts["output"] == "log_probs"
        else f"txl-export run {shlex.quote(facts['path'])} FILE"
    )
    print_fields(f"Exported {result.bundle.folder}", fields | own_code | {"to use it": hint})
