"""What steers generation besides the sampler: penalties, bans, biases and the user's processors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.runner import Runner
from txl_export.streams.sampling import is_number
from txl_export.streams.stepping import check_finite

# Gets the ids generated so far and the next token's log-probabilities, [vocab_size], which it may
# change. Returns scores of that shape; -inf bans a token.
Processor = Callable[[Sequence[int], Floats], Floats]

_MOST = 1e4  # far beyond any useful bias or penalty, and far from overflow


@dataclass(frozen=True, kw_only=True)
class Controls:
    """A token is an id, or a string spelt as in the vocabulary. They apply in this order, and all
    before the sampler. The last 256 tokens read include the prompt's."""

    repetition_penalty: float = 1.0  # times the log-probability of each of the last 256 tokens read
    presence_penalty: float = 0.0  # off that of each token that this call has generated
    frequency_penalty: float = 0.0  # the same, for each time that it has
    bias: Mapping[int, float] | Mapping[str, float] = field(default_factory=dict)
    banned: Collection[int | str] = ()
    stop_tokens: Collection[int | str] = ()  # end the text, and aren't shown
    processors: Sequence[Processor] = ()
    log_probs: int | None = (
        None  # report the model's own for each token, and this many of the likeliest
    )

    def __post_init__(self) -> None:
        _check_number("the repetition penalty", self.repetition_penalty, 1 / _MOST)
        _check_number("the presence penalty", self.presence_penalty)
        _check_number("the frequency penalty", self.frequency_penalty)
        if not isinstance(self.bias, Mapping):
            raise InputError(f"bias is {self.bias!r:.40}; give a dict from tokens to numbers")
        for token, value in self.bias.items():
            _check_number(f"the bias of {token!r:.40}", value)
        for name in "banned", "stop_tokens", "processors":
            values = getattr(self, name)
            if isinstance(values, str | bytes) or not isinstance(values, Collection):
                raise InputError(f"{name} is {values!r:.40}; put it in a list")
        if not all(map(callable, self.processors)):
            raise InputError("a processor can't be called; give functions of (ids, log_probs)")
        if self.log_probs is not None:
            limits.check_range("log_probs", self.log_probs, 0, limits.MAX_VOCAB)


class Steering:
    """Controls, with their tokens looked up in one model's vocabulary."""

    def __init__(self, runner: Runner, controls: Controls) -> None:
        self.controls, self._runner = controls, runner
        self.stop_tokens = set(map(self._id, controls.stop_tokens))
        self._offsets = {self._id(token): float(value) for token, value in controls.bias.items()}
        self._offsets |= dict.fromkeys(map(self._id, controls.banned), -math.inf)
        self._counts = bool(controls.presence_penalty or controls.frequency_penalty)
        self._repeats = controls.repetition_penalty != 1
        self.changes = bool(self._offsets or self._counts or self._repeats or controls.processors)

    def apply(
        self, model: Distribution, recent: Iterable[int], counts: Counter[int], ids: Sequence[int]
    ) -> Distribution:
        """The steered distribution, given the tokens last read and those generated."""
        controls, offsets = self.controls, self._offsets.copy()
        for token, count in counts.items() if self._counts else ():
            penalty = controls.presence_penalty + controls.frequency_penalty * count
            offsets[token] = offsets.get(token, 0.0) - penalty
        repeated = set(recent) if self._repeats else set()
        steered = _edited(model, repeated, controls.repetition_penalty, offsets)
        for processor in controls.processors:
            steered = _processed(processor, ids, steered.log_probs())
        return steered

    def _id(self, token: int | str) -> int:
        if isinstance(token, str):
            return self._runner.vocabulary.id(token)
        vocab_size = self._runner.backend.contract.config.vocab_size
        return limits.check_range("a token's id", token, 0, vocab_size - 1)


def _edited(
    model: Distribution, scaled: set[int], scale: float, offsets: dict[int, float]
) -> Distribution:
    """Only the clusters that hold an edited token are computed; the others keep their totals."""
    multiplied, shifted = np.fromiter(scaled, np.int64), np.fromiter(offsets, np.int64)
    shifts = np.fromiter(offsets.values(), np.float32)
    edited, totals = {}, {0: 0.0, **model.totals}
    for index, ids in enumerate(model.clusters):
        first, second = ((ids.start <= t) & (t < ids.stop) for t in (multiplied, shifted))
        if not index or first.any() or second.any():
            values = edited[index] = check_finite(model.cluster(index))
            values[multiplied[first] - ids.start] *= scale
            values[shifted[second] - ids.start] += shifts[second]
            totals[index] = _log_sum(values)
    whole = _check_any_left(_log_sum(np.array(list(totals.values()))))

    def within(index: int) -> Floats:
        values = edited[index] if index in edited else model.cluster(index)
        return values - np.float32(totals[index]) if totals[index] > -math.inf else values

    head = np.concatenate([edited[0], np.array(list(totals.values())[1:], np.float32)])
    steered = Distribution(head - np.float32(whole), model.clusters[1:], within)
    # Sampling by cluster starts from the shortlist, so that can't be empty.
    return steered if totals[0] > -math.inf else Distribution(steered.log_probs())


def _processed(processor: Processor, ids: Sequence[int], log_probs: Floats) -> Distribution:
    scores = np.asarray(processor(tuple(ids), log_probs), np.float32)
    if scores.shape != log_probs.shape or not (scores < math.inf).all():
        raise InputError(
            f"a processor must return {len(log_probs):,} scores, with no NaN or +inf; mend {processor!r:.60}"
        )
    return Distribution(scores - np.float32(_check_any_left(_log_sum(scores))))


def _log_sum(values: Floats) -> float:
    peak = float(values.max())
    return peak + math.log(np.exp(values - peak).sum(dtype=float)) if peak > -math.inf else peak


def _check_any_left(total: float) -> float:
    if total == -math.inf:
        raise InputError("every token is banned; leave at least one")
    return total


def _check_number(name: str, value: float, low: float = -_MOST) -> None:
    if not is_number(value) or not low <= value <= _MOST:
        raise InputError(f"{name} is {value!r:.40}; give a number from {low:g} to {_MOST:g}")
