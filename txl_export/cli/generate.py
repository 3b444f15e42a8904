"""txl-export generate"""

from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_json, printable


@click.command()
@options.bundle_argument
@click.option("--prompt", help="The text to continue.")
@click.option("--prompt-file", help='A file to continue, of any length; "-" is standard input.')
@click.option(
    "--prompt-ids",
    type=options.CommaList(click.INT, "id"),
    help="Ids to continue; the output is ids too.",
)
@click.option("--max-tokens", type=int, default=200, show_default=True)
@click.option("--temperature", type=float, default=1.0, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=int, default=0, help="Sample among this many likeliest tokens.")
@click.option(
    "--top-p",
    type=float,
    default=1.0,
    help="Sample among the likeliest tokens that make up this share.",
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End before this text; repeatable.")
@click.option("--load-state", type=options.PATH, help="Carry on from a saved stream.")
@click.option("--save-state", type=options.PATH, help="Save the stream at the end.")
@options.segment_option
@options.raw_option
@options.backend_options
@json_option
def generate(
    bundle: Path, prompt: str | None, prompt_file: str | None, prompt_ids: list[int] | None, max_tokens: int,
    temperature: float, top_k: int, top_p: float, seed: int | None, stop: tuple[str, ...],
    load_state: Path | None, save_state: Path | None, raw: bool | None, as_json: bool, **running: Any,
) -> None:  # fmt: skip
    """Continue a prompt, printing the new text as it comes."""
    from txl_export.streams import Sampler, load
    from txl_export.streams.sources import read_text

    prompts = sum(given is not None for given in (prompt, prompt_file, prompt_ids))
    if prompts > 1 or not (prompts or load_state):
        raise click.UsageError("Give one of --prompt, --prompt-file and --prompt-ids.")
    if prompt_ids and stop:
        raise click.UsageError("--stop works on text, and --prompt-ids gives ids.")
    sampler = Sampler(temperature, top_k, top_p, seed)
    model = load(bundle, **running)
    stream = model.restore(load_state) if load_state else model.stream(raw=raw)
    if prompt_file is not None:
        for piece in read_text(prompt_file, model.bundle.require_tokenizer()):
            stream.feed(piece)
    elif prompts:
        stream.feed(prompt_ids or prompt or "")
    stream.next_token()
    prompt_tokens = stream.tokens_seen
    if model.bundle.manifest.source.random_weights:
        note("Note: The weights are random, so the output means nothing.")

    if prompt_ids:
        pieces = (f"{token} " for token in stream.generate_ids(max_tokens, sampler))
    else:
        pieces = (text for text in stream.generate(max_tokens, sampler, stop))
    if as_json:
        text = "".join(pieces)
        output = {"ids": list(map(int, text.split()))} if prompt_ids else {"text": text}
        print_json(
            output | {"tokens": stream.tokens_seen - prompt_tokens, "prompt_tokens": prompt_tokens}
        )
    else:
        out = click.get_binary_stream("stdout")
        for text in pieces:
            out.write((printable(text, keep="\n\t") if out.isatty() else text).encode())
            out.flush()
        out.write(b"\n")
        out.flush()
    if save_state:
        stream.save(save_state)
