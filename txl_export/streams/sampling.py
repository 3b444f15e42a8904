"""The user's choices of how tokens are picked: the sampler, and the controls that come before it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from txl_export import limits
from txl_export.backends.distribution import Distribution, log_sum
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.segments import check_finite

Processor = Callable[[Sequence[int], Floats], Floats]

_MOST = 1e4  # far beyond any useful bias or penalty, and far from overflow


class Sampler:
    """Picks tokens at random: temperature first, then top-k, then top-p.

    Temperature 0 and top-p 0 both pick the likeliest token, and top-k 0 is off.
    """

    def __init__(
        self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        check_number("the temperature", temperature, 0, 1e300)
        check_number("top-p", top_p, 0, 1)
        limits.check_range("top-k", top_k, 0, limits.MAX_VOCAB)
        if seed is not None:
            limits.check_range("the seed", seed, 0, 2**64 - 1)
        self.rule = Rule(max(float(temperature), 1e-30), int(top_k), float(top_p))
        if not temperature or not top_p:
            self.rule = Rule(top_k=1)
        self._seed, self.uniforms = seed, Uniforms(seed)

    def sample(self, distribution: Distribution) -> int:
        """Returns a random token's id."""
        return distribution.sample(self.rule, self.uniforms)

    def restarted(self) -> "Sampler":
        """Returns a sampler with the same settings, at the start of its seed."""
        return Sampler(self.rule.temperature, self.rule.top_k, self.rule.top_p, self._seed)


@dataclass(frozen=True, kw_only=True)
class Controls:
    """Changes the next token's log-probabilities before the sampler sees them, in this order.

    A token is an id, or a string spelt as in the vocabulary. A processor gets the ids generated so
    far and every token's log-probability, and returns new scores, in which -inf bans a token.
    """

    repetition_penalty: float = 1.0  # times the log-probability of each of the last 256 tokens read
    presence_penalty: float = 0.0  # off that of each token that this call has generated
    frequency_penalty: float = 0.0  # the same, for each time that it has
    bias: Mapping[int, float] | Mapping[str, float] = field(default_factory=dict)
    banned: Collection[int | str] = ()
    stop_tokens: Collection[int | str] = ()  # end the text, and aren't shown
    processors: Sequence[Processor] = ()
    log_probs: int | None = None  # report each token's own, and this many of the likeliest

    def __post_init__(self) -> None:
        check_number("the repetition penalty", self.repetition_penalty, 1 / _MOST)
        check_number("the presence penalty", self.presence_penalty)
        check_number("the frequency penalty", self.frequency_penalty)
        if not isinstance(self.bias, Mapping):
            raise InputError(f"bias is {self.bias!r:.40}; give a dict from tokens to numbers")
        for token, value in self.bias.items():
            check_number(f"the bias of {token!r:.40}", value)
        for name in "banned", "stop_tokens", "processors":
            values = getattr(self, name)
            if isinstance(values, str | bytes) or not isinstance(values, Collection):
                raise InputError(f"{name} is {values!r:.40}; put it in a list")
        if not all(map(callable, self.processors)):
            raise InputError("a processor can't be called; give functions of (ids, log_probs)")
        if self.log_probs is not None:
            limits.check_range("log_probs", self.log_probs, 0, limits.MAX_VOCAB)


class Steering:
    """Applies controls, with their tokens looked up in one model's vocabulary."""

    def __init__(self, bundle: Bundle, controls: Controls) -> None:
        self.controls, self._bundle = controls, bundle
        self.stop_tokens = set(map(self._id, controls.stop_tokens))
        self.offsets = {self._id(token): float(value) for token, value in controls.bias.items()}
        self.offsets |= dict.fromkeys(map(self._id, controls.banned), -math.inf)
        self._counts = bool(controls.presence_penalty or controls.frequency_penalty)
        self._repeats = controls.repetition_penalty != 1
        self.changes = bool(self.offsets or self._counts or self._repeats or controls.processors)

    def apply(
        self, model: Distribution, recent: Iterable[int], counts: Counter[int], ids: Sequence[int]
    ) -> Distribution:
        """Returns the steered distribution, given the tokens last read and those generated."""
        controls, offsets = self.controls, self.offsets.copy()
        for token, count in counts.items() if self._counts else ():
            penalty = controls.presence_penalty + controls.frequency_penalty * count
            offsets[token] = offsets.get(token, 0.0) - penalty
        repeated = set(recent) if self._repeats else ()
        steered = edited(model, offsets, repeated, controls.repetition_penalty)
        for processor in controls.processors:
            log_probs = steered.log_probs()
            scores = np.asarray(processor(tuple(ids), log_probs), np.float32)
            if scores.shape != log_probs.shape or not (scores < math.inf).all():
                wanted = f"{len(log_probs):,} scores, with no NaN or +inf"
                raise InputError(f"a processor must return {wanted}; mend {processor!r:.60}")
            steered = Distribution(_normalized(scores))
        return steered

    def _id(self, token: int | str) -> int:
        if not isinstance(token, str):
            last = self._bundle.contract.config.vocab_size - 1
            return limits.check_range("a token's id", token, 0, last)
        if (found := self._bundle.require_tokenizer().id_of(token)) is None:
            raise InputError(f"{token!r:.40} is not one token here; respell it, or give its id")
        return found


def edited(
    model: Distribution, offsets: dict[int, float], scaled: Iterable[int] = (), scale: float = 1
) -> Distribution:
    """Only the clusters that hold an edited token are computed; the others keep their totals."""
    multiplied, shifted = np.fromiter(scaled, np.int64), np.fromiter(offsets, np.int64)
    shifts = np.fromiter(offsets.values(), np.float32)
    known, totals = {}, {0: 0.0, **model.totals}
    for index, ids in enumerate(model.clusters):
        first, second = ((ids.start <= t) & (t < ids.stop) for t in (multiplied, shifted))
        if not index or first.any() or second.any():
            values = known[index] = model.cluster(index)
            check_finite(values.max(initial=0))  # a banned token has -inf
            values[multiplied[first] - ids.start] *= scale
            values[shifted[second] - ids.start] += shifts[second]
            totals[index] = log_sum(values)

    def within(index: int) -> Floats:
        values = known[index] if index in known else model.cluster(index)
        return values - np.float32(totals[index]) if totals[index] > -math.inf else values

    head = np.concatenate([known[0], np.array(list(totals.values())[1:], np.float32)])
    steered = Distribution(_normalized(head), model.clusters[1:], within)
    # Sampling by cluster starts from the shortlist, so that can't be empty.
    return steered if totals[0] > -math.inf else Distribution(steered.log_probs())


def check_number(name: str, value: object, low: float = -_MOST, high: float = _MOST) -> None:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if not is_number or not low <= value <= high:  # type: ignore[operator]
        raise InputError(f"{name} is {value!r:.40}; give a number from {low:g} to {high:g}")


def _normalized(scores: Floats) -> Floats:
    if (total := log_sum(scores)) == -math.inf:
        raise InputError("every token is banned; leave at least one")
    return scores - np.float32(total)
