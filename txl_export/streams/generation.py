"""One generation: it picks each token, writes its text, and says when to stop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.bundle import Bundle
from txl_export.errors import InputError
from txl_export.streams.cursor import Cursor
from txl_export.streams.sampling import Controls, Sampler, Steering, edited
from txl_export.text import Tokenizer
from txl_export.text.tokenizer import Decoder

FinishReason = Literal["length", "stop"]
Stops = str | Sequence[str] | None
Top = tuple[tuple[int, float], ...]  # ids and their log-probabilities, best first

MAX_GENERATED = 2**62


@dataclass(slots=True)
class Token:
    """One generated token. Its log-probabilities are the model's own, before any control."""

    id: int
    text: str = ""  # what can be shown now, which may lag behind the ids
    offset: int = 0  # where its own characters start, in the whole text
    log_prob: float | None = None
    top: Top = ()
    finish_reason: FinishReason | None = None  # on the last token


@dataclass(frozen=True)
class Completion:
    """What followed a prompt. The tokens include whatever stopped it, and the text doesn't."""

    tokens: list[Token]
    prompt_tokens: int = 0
    unknown: int = 0  # the prompt's words that the vocabulary lacks

    @property
    def text(self) -> str:
        """Joins the tokens' text."""
        return "".join(token.text for token in self.tokens)

    @property
    def ids(self) -> list[int]:
        """Lists the tokens' ids."""
        return [token.id for token in self.tokens]

    @property
    def log_prob(self) -> float | None:
        """Adds up the tokens' log-probabilities, where they were reported."""
        known = [token.log_prob for token in self.tokens if token.log_prob is not None]
        return sum(known) if known else None

    @property
    def finish_reason(self) -> FinishReason:
        """Says whether it ended at a stop, or at `max_tokens`."""
        return (self.tokens and self.tokens[-1].finish_reason) or "length"


class Generation:
    """Finds all that is wrong with its settings when it is made. Its caller steps the model.

    It writes text after `start`, and otherwise gives only ids, from the model's own distribution.
    """

    def __init__(
        self,
        bundle: Bundle,
        max_tokens: int,
        sampler: Sampler | None = None,
        stop: Stops = (),
        controls: Controls | None = None,
    ) -> None:
        self.left = limits.check_range("max_tokens", max_tokens, 0, MAX_GENERATED)
        self.steering, self.sampler = Steering(bundle, controls or Controls()), sampler or Sampler()
        self.stops = stop_strings(stop)
        self.unwanted: int | None = None  # the unknown word, which is no text
        self._tokenizer = bundle.require_tokenizer() if self.stops else bundle.tokenizer
        self._log_probs = self.steering.controls.log_probs
        self.on_host = self.steering.changes or self._log_probs is not None  # it reads the logits
        self._counts: Counter[int] = Counter()
        self._ids: list[int] = []
        self._decoder: Decoder | None = None
        self._held, self._written = "", 0

    def start(self, before: Sequence[int], raw: bool | None) -> Generation:
        """Prepares to write the text that follows these ids, if the model has a vocabulary."""
        if tokenizer := self._tokenizer:
            self._decoder, steering = decoder_after(tokenizer, before, raw), self.steering
            # A mark such as <eos> is written as a line end, so its name would never be seen.
            marks = {tokenizer.line_start, tokenizer.line_end}.intersection(self.stops)
            steering.stop_tokens |= {tokenizer.id_of(mark) for mark in marks}  # type: ignore[arg-type,misc]
            named = steering.offsets.keys() | steering.stop_tokens
            if raw is not False and tokenizer.unknown not in named:
                self.unwanted = tokenizer.unknown
        return self

    def steered(self, cursor: Cursor) -> Distribution:
        """Returns the distribution to sample from."""
        if not self.steering.changes:
            return cursor.distribution()
        return self.steering.apply(cursor.distribution(), cursor.recent, self._counts, self._ids)

    def choose(self, cursor: Cursor, steered: Distribution, sampled: int) -> Token:
        """Takes what the sampler picked from `steered`."""
        if sampled == self.unwanted:  # a ban on every token would cost a pass over the shortlist
            sampled = self.sampler.sample(edited(steered, {sampled: -math.inf}))
        if self.steering.changes:
            self._counts[sampled] += 1
            if self.steering.controls.processors:  # otherwise an endless text needs no more memory
                self._ids.append(sampled)
        token = self.accept(sampled)
        if self._log_probs is not None:
            model = cursor.distribution()
            token.log_prob, token.top = model.log_prob(sampled), top_of(model, self._log_probs)
        return token

    def accept(self, chosen: int) -> Token:
        """Writes a token. Half a character at the end is left for the next generation to finish."""
        self.left -= 1
        token, stopped = Token(chosen), chosen in self.steering.stop_tokens
        if self._decoder:
            token.offset = self._written + len(self._held)
            token.text = "" if stopped else self._decoder.feed(chosen)
            if self.stops:
                text = self._held + token.text
                found = [at for stop in self.stops if (at := text.find(stop)) >= 0]
                end, stopped = min(found, default=len(text)), stopped or bool(found)
                if self.left and not stopped:  # hold back what may turn out to be a stop
                    end = next(at for at in range(end + 1) if self._may_start_a_stop(text[at:]))
                token.text, self._held = text[:end], text[end:]
            self._written += len(token.text)
        if stopped or not self.left:
            token.finish_reason, self.left = "stop" if stopped else "length", 0
        return token

    def _may_start_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.stops)


def decoder_after(tokenizer: Tokenizer, before: Sequence[int], raw: bool | None) -> Decoder:
    """What came before decides on spaces and quotation marks, and may end in half a character."""
    decoder = tokenizer.decoder(raw=raw)
    for token in list(before)[-tokenizer.lookback :]:
        decoder.feed(int(token))
    return decoder


def top_of(distribution: Distribution, k: int) -> Top:
    if not k:
        return ()
    ids, log_probs = distribution.top(k)
    return tuple(zip(ids.tolist(), log_probs.tolist(), strict=True))


def stop_strings(stop: Stops) -> list[str]:
    many = isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
    stops = [] if stop is None else list(stop) if many else [stop]
    for text in stops:
        if not isinstance(text, str):
            raise InputError(
                f"the stop {text!r:.40} is not a string; give text, or put ids in stop_tokens"
            )
        if not text:
            raise InputError("a stop string is empty; give some text, or leave it out")
    return stops  # type: ignore[return-value]
