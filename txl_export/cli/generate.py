"""txl-export generate"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import context, options
from txl_export.cli.output import json_option, note, print_json, printable

if TYPE_CHECKING:
    from txl_export.streams import Completion, Controls, Token
    from txl_export.text import Tokenizer

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def _repeated(flag: str, metavar: str, text: str, **more: Any) -> options.Decorator:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeatable.", **more)


@click.command()
@options.bundle_argument
@_repeated("--prompt", "TEXT", "The text to continue; several are a batch.")
@_repeated("--prompt-file", "PATH", 'The same, from a file; "-" is standard input.')
@_repeated(
    "--prompt-ids",
    "ID,...",
    "Ids to continue; the output and each TOKEN are then ids too.",
    type=options.CommaList(click.INT, "id"),
)
@options.valued("--max-tokens", 200, "Stop after this many.")
@options.valued("--temperature", 1.0, "Below 1 favours likely tokens; 0 picks the likeliest.")
@options.valued("--top-k", 0, "Sample among this many likeliest tokens; 0 is all.")
@options.valued("--top-p", 1.0, "Sample among the likeliest tokens that make up this share.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@options.valued("--repetition-penalty", 1.0, "Multiplies the last 256 tokens' log-probabilities.")
@options.valued("--presence-penalty", 0.0, "Taken off the log-probability of each token generated.")
@options.valued("--frequency-penalty", 0.0, "The same, for each time that it was generated.")
@_repeated("--ban", "TOKEN", "Never generate this token.")
@_repeated("--bias", "TOKEN=X", "Add X to this token's log-probability.")
@_repeated("--stop-token", "TOKEN", "End at this token.")
@_repeated("--stop", "TEXT", r"End before this text, in which \n is a line break.")
@click.option(
    "--logprobs",
    type=options.Bounded(0, 1000),
    help="With --json: each token's log-probability, and this many alternatives.",
)
@click.option("--beams", type=options.BATCH, help="Search with this many beams; don't sample.")
@click.option("--save-state", type=options.PATH, help="Save the stream at the end.")
@context.bytes_option
@context.stream_options
@json_option
def generate(bundle: Path, **flags: Any) -> None:
    """Continue a prompt, printing the new text as it comes, or a batch of prompts."""
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams import Completion, Sampler
    from txl_export.text import TextFile

    given = SimpleNamespace(**flags)
    files = [TextFile(path, exact=given.exact, prompt=True) for path in given.prompt_file]
    prompts = [*given.prompt, *files, *given.prompt_ids]
    _check_usage(given, len(prompts))
    sampler = Sampler(given.temperature, given.top_k, given.top_p, given.seed)
    opened = Bundle(bundle)
    tokenizer = None if given.prompt_ids else opened.tokenizer
    stop = [re.sub(r"\\([nt\\])", lambda m: _ESCAPES[m[1]], text) for text in given.stop]
    if stop and not tokenizer:
        raise click.UsageError("--stop works on text, and this output is ids; use --stop-token.")
    count, controls = given.max_tokens, _controls(given, as_ids=not tokenizer)
    check_destinations({"--save-state": given.save_state}, opened, given.prompt_file)
    model = context.load_model(opened, flags)

    describe = partial(_describe, tokenizer, controls.log_probs is not None)

    outputs: list[Iterable[Token]]
    if len(prompts) > 1:
        raw = given.raw if tokenizer else False
        found = model.complete(prompts, count, sampler, stop, controls=controls, raw=raw)
        context.print_notes(opened, sum(each.unknown for each in found))
        outputs = [each.tokens for each in found]
        report = {"completions": list(map(describe, found))}
    else:
        stream, report = context.open_stream(model, given.load_state, given.raw), {}
        stream.feed(prompts[0] if prompts else [])
        stream.next_token()
        read = stream.tokens_seen, stream.unknown_words
        if given.beams:
            found = stream.beam_search(count, given.beams, stop, controls=controls)
            outputs = [found[0].tokens]
            report = {"beams": [describe(each) | {"log_prob": each.log_prob} for each in found]}
            stream.feed(found[0].ids)
        else:
            text = bool(tokenizer)
            outputs = [stream.generate_tokens(count, sampler, stop, controls=controls, text=text)]
        context.print_notes(opened, stream.unknown_words)
        if given.as_json:
            report = describe(Completion(list(outputs[0]), *read)) | report
    if given.as_json:
        print_json(report | {"backend": model.backend.name})
    else:
        for tokens in outputs:
            _print_as_it_comes(tokens, as_ids=not tokenizer)
        note(f"Note: Generated on {model.backend.name}.")
    if given.save_state:
        stream.save(given.save_state)


def _check_usage(given: SimpleNamespace, prompts: int) -> None:
    kinds = sum(map(bool, (given.prompt, given.prompt_file, given.prompt_ids)))
    if kinds > 1 or not (kinds or given.load_state):
        raise click.UsageError("Give one of --prompt, --prompt-file and --prompt-ids.")
    if prompts > 1 and (given.load_state or given.save_state or given.beams):
        raise click.UsageError("--load-state, --save-state and --beams take one prompt.")
    if given.prompt_file.count("-") > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    sampling = given.temperature not in (0, 1) or given.top_k or given.top_p != 1
    if given.beams and (sampling or given.seed is not None):
        raise click.UsageError("--beams doesn't sample; drop the flags for sampling.")
    if given.logprobs is not None and not given.as_json:
        raise click.UsageError("--logprobs needs --json.")


def _controls(given: SimpleNamespace, as_ids: bool) -> Controls:
    from txl_export.streams import Controls

    def token(name: Any) -> Any:
        return click.INT.convert(name, None, None) if as_ids else name

    bias = {}
    for name, _, value in (setting.rpartition("=") for setting in given.bias):
        if not name:
            raise click.UsageError(f"--bias {value!r} is not TOKEN=X.")
        bias[token(name)] = click.FLOAT.convert(value, None, None)
    return Controls(
        **{name: value for name, value in vars(given).items() if name.endswith("_penalty")},
        bias=bias,
        banned=list(map(token, given.ban)),
        stop_tokens=list(map(token, given.stop_token)),
        log_probs=given.logprobs,
    )


def _describe(tokenizer: Tokenizer | None, scored: bool, completion: Completion) -> dict[str, Any]:
    def entry(token: int, log_prob: float | None) -> dict[str, Any]:
        named = {"token": tokenizer.token_of(token)} if tokenizer else {}
        return {"id": token, **named, "log_prob": log_prob}

    tokens, text = completion.tokens, {"text": completion.text, "unknown": completion.unknown}
    each = (entry(t.id, t.log_prob) | {"top": [entry(*top) for top in t.top]} for t in tokens)
    return {
        **(text if tokenizer else {"ids": completion.ids}),
        "tokens": len(tokens),
        "prompt_tokens": completion.prompt_tokens,
        "finish_reason": completion.finish_reason,
        **({"logprobs": list(each)} if scored else {}),
    }


def _print_as_it_comes(tokens: Iterable[Token], as_ids: bool) -> None:
    """A terminal must not obey what a model writes; a pipe gets it as it is, in UTF-8."""
    on_terminal = sys.stdout and sys.stdout.isatty()
    texts = (f"{',' * (at > 0)}{t.id}" if as_ids else t.text for at, t in enumerate(tokens))
    for text in chain(texts, ["\n"]):
        click.echo(printable(text, keep="\n\t") if on_terminal else text.encode(), nl=False)
