"""txl-export generate, and txl-export suggest"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.options import flag, refuse, valued

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_IDS = options.CommaList(click.INT, "id")


def _repeated(name: str, kind: Any, text: str) -> options.Decorator:
    return flag(name, kind, f"{text} Repeatable.", multiple=True)


@click.command()
@options.bundle_argument
@_repeated("--prompt", "TEXT", "The text to continue; several are a batch.")
@_repeated("--prompt-file", "PATH", 'The same, from a file; "-" is standard input.')
@_repeated("--prompt-ids", _IDS, "Ids to continue; the output and each TOKEN are then ids too.")
@valued("--max-tokens", 200, "Stop after this many.")
@valued("--temperature", 1.0, "Below 1 favours likely tokens; 0 picks the likeliest.")
@valued("--top-k", 0, "Sample among this many likeliest tokens; 0 is all.")
@valued("--top-p", 1.0, "Sample among the likeliest tokens that make up this share.")
@flag("--seed", int, "Makes sampling repeatable.")
@valued("--repetition-penalty", 1.0, "Multiplies the last 256 tokens' log-probabilities.")
@valued("--presence-penalty", 0.0, "Taken off the log-probability of each token generated.")
@valued("--frequency-penalty", 0.0, "The same, for each time that it was generated.")
@_repeated("--ban", "TOKEN", "Never generate this token.")
@_repeated("--bias", "TOKEN=X", "Add X to this token's log-probability.")
@_repeated("--stop-token", "TOKEN", "End at this token.")
@_repeated("--stop", "TEXT", r"End before this text, in which \n is a line break.")
@flag("--logprobs", options.Bounded(0, 1000), "With --json: log-probabilities, and N alternatives.")
@flag("--beams", options.BATCH, "Search with this many beams; don't sample.")
@flag("--save-state", options.PATH, "Save the stream at the end.")
@options.bytes_option
@options.stream_options
@output.json_option
def generate(bundle: Path, **flags: Any) -> None:
    """Continue a prompt, printing the new text as it comes, or a batch of prompts."""
    given = SimpleNamespace(**flags)
    files = [txl.TextFile(path, exact=given.exact, prompt=True) for path in given.prompt_file]
    _check_usage(given, len(prompts := [*given.prompt, *files, *given.prompt_ids]))
    sampler = txl.Sampler(given.temperature, given.top_k, given.top_p, given.seed)
    opened = txl.Bundle(bundle)
    tokenizer = None if given.prompt_ids else opened.tokenizer
    stop = [re.sub(r"\\([nt\\])", lambda m: _ESCAPES[m[1]], text) for text in given.stop]
    refuse(stop and not tokenizer, "--stop works on text, not on ids; use --stop-token.")
    count, controls = given.max_tokens, _controls(given, as_ids=not tokenizer)
    options.check_destinations({"--save-state": given.save_state}, opened, given.prompt_file)
    model = options.load_model(opened, flags)
    describe = partial(_describe, tokenizer, controls.log_probs is not None)
    outputs: list[Iterable[txl.Token]]
    if len(prompts) > 1:
        raw = given.raw if tokenizer else False
        found = model.complete(prompts, count, sampler, stop, controls=controls, raw=raw)
        outputs, unknown = [each.tokens for each in found], sum(each.unknown for each in found)
        report = {"completions": list(map(describe, found))}
    else:
        stream, report = options.open_stream(model, given.load_state, given.raw), {}
        stream.feed(prompts[0] if prompts else [])
        stream.next_token()
        read, unknown = stream.tokens_seen, stream.unknown_words
        if given.beams:
            found = stream.beam_search(count, given.beams, stop, controls=controls)
            outputs = [found[0].tokens]
            report = {"beams": [describe(each) | {"log_prob": each.log_prob} for each in found]}
            stream.feed(found[0].ids)
        else:
            text = bool(tokenizer)
            outputs = [stream.generate_tokens(count, sampler, stop, controls=controls, text=text)]
        if given.as_json:
            report = describe(txl.Completion(list(outputs[0]), read, unknown)) | report
    output.print_notes((), unknown, opened)
    if given.as_json:
        output.print_json(report | {"backend": model.backend.name})
    else:
        for tokens in outputs:
            _print_as_it_comes(tokens, as_ids=not tokenizer)
        output.print_notes([f"Generated on {model.backend.name}."])
    if given.save_state:
        stream.save(given.save_state)


@click.command()
@options.bundle_argument
@flag("--prompt", "TEXT", "The text so far.", multiple=True)
@flag("--prompt-file", "PATH", 'The same, from a file; "-" is standard input.')
@flag("--complete", bool, "Finish the half-typed word that ends the text.")
@valued("-k --top-k", 5, "How many suggestions.")
@options.stream_options
@output.json_option
def suggest(bundle: Path, prompt: list[str], prompt_file: str | None, **flags: Any) -> None:
    """List the likeliest next tokens, or complete a half-typed word."""
    prompts = len(prompt) + (prompt_file is not None)
    refuse((prompts or bool(flags["load_state"])) != 1, "Give one --prompt or --prompt-file.")
    model = options.load_model(bundle, flags)
    text = "".join(prompt) if prompt_file is None else txl.TextFile(prompt_file, prompt=True).read()
    stream = options.open_stream(model, flags["load_state"], flags["raw"])
    report = stream.report_suggestions(text, flags["top_k"], flags["complete"])
    if flags["as_json"]:
        output.print_json(report | {"backend": model.backend.name})
    else:
        rows = [[f'"{s["text"]}"', f"{math.exp(s['log_prob']):.4g}"] for s in report["suggestions"]]
        output.print_table(f"Suggested on {model.backend.name}", ["text", "probability"], rows)
    output.print_notes((), report["unknown"], model.bundle)


def _check_usage(given: SimpleNamespace, prompts: int) -> None:
    kinds = sum(map(bool, (given.prompt, given.prompt_file, given.prompt_ids)))
    unclear = kinds > 1 or not (kinds or given.load_state)
    refuse(unclear, "Give one of --prompt, --prompt-file and --prompt-ids.")
    takes_one = given.load_state or given.save_state or given.beams
    refuse(prompts > 1 and takes_one, "--load-state, --save-state and --beams take one prompt.")
    refuse(given.prompt_file.count("-") > 1, 'Standard input can be read once; give "-" once.')
    samples = given.temperature not in (0, 1) or given.top_k or given.top_p != 1
    refuse(given.beams and (samples or given.seed is not None), "--beams doesn't sample.")
    refuse(given.logprobs is not None and not given.as_json, "--logprobs needs --json.")


def _controls(given: SimpleNamespace, as_ids: bool) -> txl.Controls:
    def token(name: Any) -> Any:
        return click.INT(name) if as_ids else name

    bias = [setting.rpartition("=") for setting in given.bias]
    refuse(not all(name for name, _, _ in bias), "Give each --bias as TOKEN=X.")
    return txl.Controls(
        **{name: value for name, value in vars(given).items() if name.endswith("_penalty")},
        bias={token(name): click.FLOAT.convert(value, None, None) for name, _, value in bias},
        banned=list(map(token, given.ban)),
        stop_tokens=list(map(token, given.stop_token)),
        log_probs=given.logprobs,
    )


def _describe(tokenizer: Any, scored: bool, completion: txl.Completion) -> dict[str, Any]:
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


def _print_as_it_comes(tokens: Iterable[txl.Token], as_ids: bool) -> None:
    """A terminal must not obey what a model writes; a pipe gets it as it is, in UTF-8."""
    on_terminal = sys.stdout and sys.stdout.isatty()
    texts = (f"{',' * (at > 0)}{t.id}" if as_ids else t.text for at, t in enumerate(tokens))
    for text in chain(texts, ["\n"]):
        click.echo(output.printable(text, keep="\n\t") if on_terminal else text.encode(), nl=False)
