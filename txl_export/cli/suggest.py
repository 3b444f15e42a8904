"""txl-export suggest"""

import math
from pathlib import Path
from typing import Any

import click

from txl_export.cli import context, options
from txl_export.cli.output import json_option, print_json, print_table


@click.command()
@options.bundle_argument
@click.option("--prompt", multiple=True, help="The text so far.")
@click.option("--prompt-file", metavar="PATH", help='The same, from a file; "-" is standard input.')
@click.option("--complete", is_flag=True, help="Finish the half-typed word that ends the text.")
@click.option("-k", "--top-k", default=5, show_default=True, help="How many suggestions.")
@context.stream_options
@json_option
def suggest(
    bundle: Path, prompt: tuple[str, ...], complete: bool, top_k: int, as_json: bool, **flags: Any
) -> None:
    """List the likeliest next tokens, or complete a half-typed word."""
    from txl_export.streams.stream import report_suggestions
    from txl_export.text import TextFile

    path, load_state, raw = flags["prompt_file"], flags["load_state"], flags["raw"]
    prompts = len(prompt) + (path is not None)
    if prompts > 1 or not (prompts or load_state):
        raise click.UsageError("Give one --prompt or --prompt-file.")
    model = context.load_model(bundle, flags)
    text = "".join(prompt) if path is None else TextFile(path, prompt=True).read()
    report = report_suggestions(context.open_stream(model, load_state, raw), text, top_k, complete)
    if as_json:
        print_json(report | {"backend": model.backend.name})
    else:
        rows = [[f'"{s["text"]}"', f"{math.exp(s['log_prob']):.4g}"] for s in report["suggestions"]]
        print_table(f"Suggested on {model.backend.name}", ["text", "probability"], rows)
    context.print_notes(model.bundle, report["unknown"])
