"""txl-export generate"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.context import (
    check_state_flags,
    may_be_raw,
    open_stream,
    state_option,
    text_pieces,
)
from txl_export.cli.output import json_option, note, note_unknown, print_json, printable
from txl_export.cli.steering import control_options, sampling_options, take_controls

if TYPE_CHECKING:
    from txl_export.streams import Completion, Model, Token


@click.command()
@options.bundle_argument
@click.option("--prompt", multiple=True, help="The text to continue; repeat it for a batch.")
@click.option(
    "--prompt-file",
    multiple=True,
    metavar="PATH",
    help='A file to continue, with its final newline; "-" is standard input.',
)
@click.option(
    "--prompt-ids",
    multiple=True,
    type=options.CommaList(click.INT, "id"),
    help="Ids to continue; the output and each TOKEN are ids too.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    default=200,
    show_default=True,
    help="Stop after this many.",
)
@sampling_options
@control_options
@click.option("--stop", multiple=True, help="End before this text, or at '<eos>'; repeatable.")
@click.option("--beams", type=options.BATCH, help="Search with this many beams; don't sample.")
@state_option
@click.option("--save-state", type=options.PATH, help="Save the stream at the end.")
@options.segment_option
@options.raw_option
@options.backend_options
@json_option
def generate(
    bundle: Path, prompt: tuple[str, ...], prompt_file: tuple[str, ...], prompt_ids: tuple[list[int], ...],
    max_tokens: int, stop: tuple[str, ...], beams: int | None, load_state: Path | None, save_state: Path | None,
    raw: bool | None, as_json: bool, **flags: Any,
) -> None:  # fmt: skip
    """Continue a prompt, printing the new text as it comes, or a batch of prompts."""
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams import Completion, Sampler, load

    sampling = [flags.pop(name) for name in ("temperature", "top_k", "top_p", "seed")]
    kinds = [given for given in (prompt, prompt_file, prompt_ids) if given]
    if len(kinds) > 1 or not (kinds or load_state):
        raise click.UsageError("Give one of --prompt, --prompt-file and --prompt-ids.")
    batched = bool(kinds) and len(kinds[0]) > 1
    if batched and (load_state or save_state or beams):
        raise click.UsageError("--load-state, --save-state and --beams take one prompt.")
    if prompt_file.count("-") > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if beams and sampling not in ([1, 0, 1, None], [0, 0, 1, None]):
        raise click.UsageError(
            "--beams doesn't sample; drop --temperature, --top-k, --top-p and --seed."
        )
    if flags["logprobs"] is not None and not as_json:
        raise click.UsageError("--logprobs needs --json.")
    if "" in stop:
        raise click.UsageError("A stop string is empty; give some text, or leave it out.")
    check_state_flags(load_state, raw)
    sampler, opened = Sampler(*sampling), Bundle(bundle)
    as_ids = bool(prompt_ids) or opened.tokenizer is None
    if as_ids and stop:
        raise click.UsageError("--stop works on text, and this output is ids; use --stop-token.")
    controls = take_controls(flags, as_ids)
    check_destinations({"--save-state": save_state}, opened, prompt_file)
    model = load(opened, **flags)
    model.runner.check_language_model()
    prompts: list[Iterable[Any]] = [[whole] for whole in (*prompt, *prompt_ids)]
    prompts += [text_pieces(model, None, path) for path in prompt_file]
    output = _Output(model, as_ids, controls.log_probs is not None)
    offer_raw = may_be_raw(opened, raw, load_state)
    if any("\\n" in text for text in stop):
        note("Note: --stop takes \\n as two characters; in bash, a line break is $'\\n'.")

    if batched:
        wholes = list(map(_joined, prompts))
        completions = model.complete(wholes, max_tokens, sampler, stop, controls=controls, raw=raw)
        encoded = [model.runner.encode(whole, raw) for whole in wholes]
        output.warn(sum(each.unknown for each in encoded), offer_raw)
        counts = [len(each.inputs) for each in encoded]
        if as_json:
            output.print_json({"completions": list(map(output.describe, completions, counts))})
        for completion in () if as_json else completions:
            output.print_as_it_comes(completion.tokens)
        output.finish(as_json)
        return

    stream = open_stream(model, load_state, raw, chain(*prompts))
    stream.next_token()
    count, found = stream.tokens_seen, []
    tokens: Iterable[Token]
    if beams:
        found = stream.beam_search(max_tokens, beams, stop, controls=controls)
        tokens = found[0].tokens
        stream.feed(found[0].ids)
    else:
        tokens = stream.generate_tokens(
            max_tokens, sampler, stop, controls=controls, text=not as_ids
        )
    output.warn(stream.unknown_words, offer_raw)
    if as_json:
        others = [output.describe(each, count) | {"log_prob": each.log_prob} for each in found]
        described = output.describe(Completion(list(tokens)), count)
        output.print_json(described | ({"beams": others} if beams else {}))
    else:
        output.print_as_it_comes(tokens)
    if save_state:
        stream.save(save_state)
    output.finish(as_json)


def _joined(pieces: Iterable[Any]) -> Any:
    first, *rest = [*pieces] or [""]
    return first[:0].join([first, *rest]) if rest else first


class _Output:
    def __init__(self, model: Model, as_ids: bool, with_log_probs: bool) -> None:
        self._model, self._as_ids, self._with_log_probs = model, as_ids, with_log_probs
        self._unknown = None if as_ids else model.runner.vocabulary.unknown
        self._wrote_unknown = False

    def warn(self, unknown_words: int, offer_raw: bool) -> None:
        note_unknown(unknown_words, offer_raw)
        if self._model.bundle.manifest.source.random_weights:
            note("Note: The weights are random, so the output means nothing.")

    def describe(self, completion: Completion, prompt_tokens: int) -> dict[str, Any]:
        described = {"ids": completion.ids} if self._as_ids else {"text": completion.text}
        log_probs = [
            self._token(token.id, token.log_prob) | {"top": [self._token(*t) for t in token.top]}
            for token in (completion.tokens if self._with_log_probs else ())
        ]
        return {
            **described,
            "tokens": len(completion.tokens),
            "prompt_tokens": prompt_tokens,
            "finish_reason": completion.finish_reason,
            **({"logprobs": log_probs} if self._with_log_probs else {}),
        }

    def print_json(self, document: dict[str, Any]) -> None:
        print_json(document | {"backend": self._model.backend.name})

    def print_as_it_comes(self, tokens: Iterable[Token]) -> None:
        """A terminal must not obey what a model writes; a pipe gets it as it is, in UTF-8."""
        on_terminal = sys.stdout and sys.stdout.isatty()
        for text in chain(self._texts(tokens), ["\n"]):
            click.echo(printable(text, keep="\n\t") if on_terminal else text.encode(), nl=False)

    def finish(self, as_json: bool) -> None:
        if not as_json:
            hint = f" To keep {self._unknown} out, add --ban '{self._unknown}'."
            note(f"Note: Generated on {self._model.backend.name}.{hint * self._wrote_unknown}")

    def _texts(self, tokens: Iterable[Token]) -> Iterator[str]:
        unknown = self._unknown and self._model.runner.vocabulary.id(self._unknown)
        for at, token in enumerate(tokens):
            self._wrote_unknown |= token.id == unknown
            yield f"{',' * (at > 0)}{token.id}" if self._as_ids else token.text

    def _token(self, token: int, log_prob: float | None) -> dict[str, Any]:
        named = {} if self._as_ids else {"token": self._model.runner.vocabulary.name(token)}
        return {"id": token, **named, "log_prob": log_prob}
