"""txl-export suggest"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.context import (
    check_state_flags,
    may_be_raw,
    open_stream,
    state_option,
    text_pieces,
)
from txl_export.cli.output import json_option, note, note_unknown, print_json, print_table


@click.command()
@options.bundle_argument
@click.option("--prompt", multiple=True, help="The text so far.")
@click.option("--prompt-file", metavar="PATH", help='The same, from a file; "-" is standard input.')
@click.option(
    "--complete",
    is_flag=True,
    help="The text ends in a half-typed word, or before one: suggest whole words for it.",
)
@click.option("-k", "--top-k", default=5, show_default=True, help="How many suggestions.")
@state_option
@options.segment_option
@options.raw_option
@options.backend_options
@json_option
def suggest(
    bundle: Path, prompt: tuple[str, ...], prompt_file: str | None, complete: bool, top_k: int,
    load_state: Path | None, raw: bool | None, as_json: bool, **running: Any,
) -> None:  # fmt: skip
    """List the likeliest next tokens, or complete a half-typed word."""
    from txl_export.streams import load

    prompts = len(prompt) + (prompt_file is not None)
    if prompts > 1 or not (prompts or load_state):
        raise click.UsageError("Give one --prompt or --prompt-file.")
    check_state_flags(load_state, raw)
    model = load(bundle, **running)
    model.runner.check_language_model()
    pieces = text_pieces(model, prompt[0] if prompt else None, prompt_file)
    stream = open_stream(model, load_state, raw, pieces)
    found = stream.complete_word(k=top_k) if complete else stream.suggest(top_k)
    if as_json:
        print_json({"suggestions": list(map(asdict, found)), "backend": model.backend.name})
    else:
        rows = [[f'"{each.text}"', f"{math.exp(each.log_prob):.4g}"] for each in found]
        print_table(f"Suggested on {model.backend.name}", ["text", "probability"], rows)
    if not complete:
        stream.next_token()  # so that the last word is counted too
    note_unknown(stream.unknown_words, may_be_raw(model.bundle, raw, load_state))
    if model.bundle.manifest.source.random_weights:
        note("Note: The weights are random, so the output means nothing.")
