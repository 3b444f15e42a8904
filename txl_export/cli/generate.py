"""txl-export generate"""

import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, note_unknown, print_json, printable


@click.command()
@options.bundle_argument
@click.option("--prompt", help="The text to continue.")
@click.option(
    "--prompt-file",
    metavar="PATH",
    help='A file to continue, of any length; "-" is standard input.',
)
@click.option(
    "--prompt-ids",
    type=options.CommaList(click.INT, "id"),
    help="Ids to continue; the output is ids too.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    default=200,
    show_default=True,
    help="Stop after this many.",
)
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
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams import Sampler, load
    from txl_export.streams.sources import read_text

    prompts = sum(given is not None for given in (prompt, prompt_file, prompt_ids))
    if prompts > 1 or not (prompts or load_state):
        raise click.UsageError("Give one of --prompt, --prompt-file and --prompt-ids.")
    if load_state and raw is not None:
        raise click.UsageError("A saved stream keeps its own --raw or --tokenized; leave it out.")
    if "" in stop:
        raise click.UsageError("A stop string is empty; give some text, or leave it out.")
    sampler = Sampler(temperature, top_k, top_p, seed)
    opened = Bundle(bundle)
    as_ids = prompt_ids is not None or opened.tokenizer is None
    if as_ids and stop:
        raise click.UsageError("--stop works on text, and this output is ids.")
    check_destinations({"--save-state": save_state}, opened, [prompt_file])
    model = load(opened, **running)
    stream = model.restore(load_state) if load_state else model.stream(raw=raw)
    if prompt_ids is not None:
        stream.feed(prompt_ids)
    elif prompts:
        tokenizer = opened.require_tokenizer()
        for piece in [prompt or ""] if prompt_file is None else read_text(prompt_file, tokenizer):
            stream.feed(piece)
    stream.next_token()
    prompt_tokens = stream.tokens_seen
    note_unknown(stream.unknown_words)
    if opened.manifest.source.random_weights:
        note("Note: The weights are random, so the output means nothing.")

    ids = stream.generate_ids(max_tokens, sampler)
    if as_json:
        output: dict[str, Any] = (
            {"ids": list(ids)}
            if as_ids
            else {"text": "".join(stream.generate(max_tokens, sampler, stop))}
        )
        print_json(
            output | {"tokens": stream.tokens_seen - prompt_tokens, "prompt_tokens": prompt_tokens}
        )
    elif as_ids:
        _print_as_it_comes(f"{',' * (at > 0)}{token}" for at, token in enumerate(ids))
    else:
        _print_as_it_comes(stream.generate(max_tokens, sampler, stop))
    if save_state:
        stream.save(save_state)


def _print_as_it_comes(pieces: Iterable[str]) -> None:
    """A terminal must not obey what a model writes; a pipe gets it as it is, in UTF-8."""
    on_terminal = sys.stdout and sys.stdout.isatty()
    for text in chain(pieces, ["\n"]):
        if on_terminal:
            click.echo(printable(text, keep="\n\t"), nl=False)
        else:
            click.echo(text.encode(), nl=False)
