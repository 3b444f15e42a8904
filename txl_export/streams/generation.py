"""One generation: it chooses each token, and says when to stop. Its caller steps the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.streams.controls import Controls, Steering
from txl_export.streams.cursor import Cursor
from txl_export.streams.runner import Runner
from txl_export.streams.sampling import Sampler
from txl_export.streams.writer import Stops, Writer, stop_strings

FinishReason = Literal["length", "stop"]
Top = tuple[tuple[int, float], ...]  # ids and their log-probabilities, best first

MAX_GENERATED = 2**62


@dataclass(slots=True)
class Token:
    """Log-probabilities are the model's own, before any control or temperature."""

    id: int
    text: str = ""  # what can be shown now, which may lag behind the ids
    offset: int = 0  # where its own characters start, in the whole text
    log_prob: float | None = None
    top: Top = ()
    finish_reason: FinishReason | None = None  # on the last token


@dataclass(frozen=True)
class Completion:
    """The tokens include whatever stopped it, and the text doesn't."""

    tokens: list[Token]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def log_prob(self) -> float | None:
        """The sum of the tokens', where they were reported."""
        known = [token.log_prob for token in self.tokens if token.log_prob is not None]
        return sum(known) if known else None

    @property
    def finish_reason(self) -> FinishReason:
        return (self.tokens and self.tokens[-1].finish_reason) or "length"


class Generation:
    """All that can be wrong with its settings is found when it is made."""

    def __init__(
        self, runner: Runner, previous_token: int | None, max_tokens: int, sampler: Sampler | None,
        stop: Stops = (), controls: Controls | None = None, *, with_text: bool = True,
    ) -> None:  # fmt: skip
        runner.check_language_model()
        self.left = limits.check_range("max_tokens", max_tokens, 0, MAX_GENERATED)
        self.steering = Steering(runner, controls or Controls())
        self._sample = (sampler or Sampler()).sample
        self._log_probs = self.steering.controls.log_probs
        self._counts: Counter[int] = Counter()
        self._ids: list[int] = []
        self._writer, self._written = None, 0
        stops = stop_strings(stop)
        if stops or (with_text and runner.bundle.tokenizer):
            vocabulary = runner.vocabulary
            # A mark such as <eos> is written as a line end, so its name would never be seen.
            self.steering.stop_tokens |= set(map(vocabulary.id, vocabulary.marks & set(stops)))
            self._writer = Writer(vocabulary.tokenizer, previous_token, stops)

    def choose(self, cursor: Cursor) -> Token:
        model = cursor.distribution()
        if self.steering.changes:
            token = self.accept(self._steered(model, cursor.recent))
        else:
            token = self.accept(self._sample(model))
        if self._log_probs is not None:
            token.log_prob, token.top = model.log_prob(token.id), top_of(model, self._log_probs)
        return token

    def accept(self, chosen: int) -> Token:
        self.left -= 1
        token, writer = Token(chosen), self._writer
        stopped = chosen in self.steering.stop_tokens
        if writer:
            token.offset = self._written + writer.held
            token.text = "" if stopped else writer.write(chosen)
            if stopped or not self.left:
                token.text += writer.finish()
            self._written += len(token.text)
            stopped = stopped or writer.stopped
        if stopped or not self.left:
            token.finish_reason, self.left = "stop" if stopped else "length", 0
        return token

    def _steered(self, model: Distribution, recent: Iterable[int]) -> int:
        chosen = self._sample(self.steering.apply(model, recent, self._counts, self._ids))
        self._counts[chosen] += 1
        if self.steering.controls.processors:  # otherwise an endless text needs no more memory
            self._ids.append(chosen)
        return chosen


def top_of(distribution: Distribution, k: int) -> Top:
    if not k:
        return ()
    ids, log_probs = distribution.top(k)
    return tuple(zip(ids.tolist(), log_probs.tolist(), strict=True))
