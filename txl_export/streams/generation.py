"""Generation picks each token, writes its text, and says when to stop. Beam search is here too."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.bundle import Bundle
from txl_export.errors import InputError
from txl_export.streams.cursor import Cursor, branch
from txl_export.streams.sampling import Controls, Sampler, Steering, check_number, edited
from txl_export.text import Tokenizer
from txl_export.text.tokenizer import Decoder

FinishReason = Literal["length", "stop"]
Stops = str | Sequence[str] | None
Top = tuple[tuple[int, float], ...]  # ids and their log-probabilities, best first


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
        self.left = limits.check_range("max_tokens", max_tokens, 0, 2**62)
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
                    end = next(at for at in range(end + 1) if _begins(text[at:], self.stops))
                token.text, self._held = text[:end], text[end:]
            self._written += len(token.text)
        if stopped or not self.left:
            token.finish_reason, self.left = "stop" if stopped else "length", 0
        return token


class _Beam(NamedTuple):
    score: float = 0.0  # the sum of the steered log-probabilities
    ids: tuple[int, ...] = ()
    reports: tuple[tuple[float, Top], ...] = ()
    parent: int = 0


def search(
    start: Cursor,
    max_tokens: int,
    width: int,
    stop: Stops,
    controls: Controls | None,
    length_penalty: float,
) -> list[Completion]:
    """Returns the best completions, by their score over their length to the `length_penalty`."""
    bundle = start.model.bundle
    bundle.contract.check_batch(limits.check_range("beams", width, 1, limits.MAX_BATCH))
    check_number("the length penalty", length_penalty, 0, 10)
    (start := start.released()).distribution()
    first = Generation(bundle, max_tokens, None, stop, controls).start(start.recent, start.raw)
    steering, stops = first.steering, first.stops

    def replay(ids: Sequence[int], last: int) -> Completion:
        """Writes the last few of these ids."""
        generation = Generation(bundle, min(last, len(ids)), None, stops, controls)
        generation.start([*start.recent, *ids[:-last]], start.raw)
        return Completion([generation.accept(token) for token in ids[-last:] if generation.left])

    def ends(ids: tuple[int, ...]) -> bool:
        if ids[-1] in steering.stop_tokens or len(ids) == max_tokens:
            return True
        # A character takes at most four tokens.
        return bool(stops) and replay(ids, 4 * max(map(len, stops)) + 1).finish_reason == "stop"

    def rank(beam: _Beam, length: int = 0) -> float:
        return beam.score / (length or len(beam.ids) or 1) ** length_penalty

    cursors, beams = [start.fork()], [_Beam()]
    finished = [] if max_tokens else [beams.pop()]
    while beams:
        children = []
        for parent, (cursor, beam) in enumerate(zip(cursors, beams, strict=True)):
            steered = model = cursor.distribution()
            if steering.changes:
                steered = steering.apply(model, cursor.recent, Counter(beam.ids), beam.ids)
            top = top_of(model, steering.controls.log_probs or 0)
            # Twice the width, so that the beams stay full when some of them end.
            for token, score in top_of(steered, 2 * width + 1):
                if score > -math.inf and token != first.unwanted:
                    own = score if steered is model else model.log_prob(token)
                    reports = (*beam.reports, (own, top))
                    children.append(_Beam(beam.score + score, (*beam.ids, token), reports, parent))
        beams = []
        for place, child in enumerate(sorted(children, key=lambda beam: -beam.score)):
            if len(beams) == width:
                break
            if not ends(child.ids):
                beams.append(child)
            elif place < width:
                finished.append(child)
        finished = sorted(finished, key=rank, reverse=True)[:width]
        if len(finished) == width:  # a score can only fall, so these can't catch up
            beams = [beam for beam in beams if rank(beam, max_tokens) > rank(finished[-1])]
        cursors = branch(cursors, [beam.parent for beam in beams], [beam.ids[-1] for beam in beams])

    def completion(beam: _Beam) -> Completion:
        pairs = zip(replay(beam.ids, max_tokens).tokens, beam.reports, strict=False)
        tokens = [replace(token, log_prob=own, top=top) for token, (own, top) in pairs]
        return Completion(tokens, start.slot.seen, start.unknown)

    return list(map(completion, finished))


def decoder_after(tokenizer: Tokenizer, before: Sequence[int], raw: bool | None) -> Decoder:
    """What came before decides on spaces and quotation marks, and may end in half a character."""
    decoder = tokenizer.decoder(raw=raw)
    for token in list(before)[-tokenizer.lookback :]:
        decoder.feed(int(token))
    return decoder


def _begins(text: str, stops: Sequence[str]) -> bool:
    return any(stop.startswith(text) for stop in stops)


def top_of(distribution: Distribution, k: int) -> Top:
    return tuple(zip(*(part.tolist() for part in distribution.top(k)), strict=True)) if k else ()


def stop_strings(stop: Stops) -> list[str]:
    stops: list[Any] = [] if stop is None else [stop]
    if isinstance(stop, Iterable) and not isinstance(stop, str | bytes):
        stops = list(stop)
    if not all(isinstance(text, str) for text in stops):
        raise InputError(f"a stop in {stops!r:.40} is not a string; put ids in stop_tokens")
    if not all(stops):
        raise InputError("a stop string is empty; give some text, or leave it out")
    return stops
