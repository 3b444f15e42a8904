"""Exact sampling and top-k over an adaptive softmax, computing as few clusters as they can.

This is the plain form. A backend that samples where its model runs uses the same uniforms in the
same order, so a seed gives the same tokens there.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import CheckError

Doubles = NDArray[np.float64]

_MASK = 2**64 - 1


@dataclass(frozen=True)
class Rule:
    """Temperature first, then top-k, then top-p. Greedy is top-k 1; top-k 0 is off."""

    temperature: float = 1.0  # above 0
    top_k: int = 0
    top_p: float = 1.0


class Uniforms:
    """A seed's numbers in [0, 1), by SplitMix64, which the C interface uses too."""

    def __init__(self, seed: int | None) -> None:
        self._state = secrets.randbits(64) if seed is None else int(seed)

    def for_sample(self, clusters: int) -> list[float]:
        """Returns one sample's numbers: two for each cluster, whether or not it needs them all."""
        return [self._next() for _ in range(2 * clusters)]

    def _next(self) -> float:
        z = self._state = (self._state + 0x9E3779B97F4A7C15) & _MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
        return ((z ^ z >> 31) >> 11) * 2.0**-53


@dataclass(frozen=True)
class Clusters:
    """A distribution, as these algorithms see it."""

    ids: Sequence[range]
    totals: Mapping[int, float]  # each tail's log-probability, which none of its tokens exceeds
    log_probs: Callable[[int], Floats]

    def sample(self, rule: Rule, uniforms: Iterator[float]) -> int:
        """Returns a token, using at most two uniforms for each cluster."""
        if not rule.top_k and rule.top_p == 1:
            return self._sample_by_cluster(rule.temperature, uniforms)
        ids, log_probs = self.candidates(rule)
        weights = np.exp((log_probs - log_probs[0]) / rule.temperature)
        if rule.top_p < 1:
            # Without top-k, at temperature 1, the candidates are only part of a total that is 1.
            partial = not rule.top_k and rule.temperature == 1
            total = math.exp(-log_probs[0]) if partial else weights.sum()
            weights = weights[: np.searchsorted(weights.cumsum(), rule.top_p * total) + 1]
        return int(ids[_pick(weights, uniforms)])

    def candidates(self, rule: Rule) -> tuple[Ints, Doubles]:
        """The likeliest ids, best first. A tail is skipped if its total is below all of them."""
        ids, log_probs = np.empty(0, np.int64), np.empty(0)
        for index in (0, *sorted(self.totals, key=self.totals.__getitem__, reverse=True)):
            if index and self.totals[index] < _threshold(rule, log_probs):
                break
            found = self.log_probs(index)
            check_finite(found.max())
            kept = np.arange(len(found))
            if 0 < rule.top_k < len(found):
                kept = np.flatnonzero(found >= np.partition(found, -rule.top_k)[-rule.top_k])
            ids = np.concatenate([ids, kept + self.ids[index].start])
            log_probs = np.concatenate([log_probs, found[kept]])
            order = np.lexsort((ids, -log_probs))[: rule.top_k or None]
            ids, log_probs = ids[order], log_probs[order]
        return ids, log_probs

    def _sample_by_cluster(self, temperature: float, uniforms: Iterator[float]) -> int:
        """Pick a cluster by a bound on its tempered mass, and accept it by the true share of that.

        A refusal replaces the bound with the true mass. At temperature 1 the bound is the mass.
        """
        known = {0: _weigh(self.log_probs(0), temperature)}
        bounds = {
            i: total / temperature + max(0.0, 1 - 1 / temperature) * math.log(len(self.ids[i]))
            for i, total in self.totals.items()
        }
        while True:
            masses = np.array(
                [known[0][0], *(known[i][0] if i in known else bounds[i] for i in bounds)]
            )
            index = _pick(np.exp(masses - masses.max()), uniforms) if bounds else 0
            if index not in known:
                known[index] = _weigh(self.log_probs(index), temperature)
                if next(uniforms) > math.exp(min(0.0, known[index][0] - bounds[index])):
                    continue
            return self.ids[index][_pick(known[index][1], uniforms)]


def check_finite(value: float) -> None:
    if not math.isfinite(value):
        raise CheckError(
            "the model's distribution is not finite; run txl-export parity on this backend"
        )


def _threshold(rule: Rule, log_probs: Doubles) -> float:
    """What a token must reach to displace one of these sorted candidates."""
    if rule.top_k:
        last = rule.top_k - 1
    elif rule.temperature == 1:
        last = int(np.searchsorted(np.exp(log_probs).cumsum(), rule.top_p))
    else:
        return -math.inf  # the tempered total needs every cluster
    return float(log_probs[last]) if last < len(log_probs) else -math.inf


def _weigh(log_probs: Floats, temperature: float) -> tuple[float, Doubles]:
    """The log of a cluster's tempered mass, and weights in proportion to its tokens' shares."""
    peak = float(log_probs.max())
    weights = np.exp((log_probs - peak).astype(np.float64) / temperature)
    return peak / temperature + math.log(weights.sum()), weights


def _pick(weights: Doubles, uniforms: Iterator[float]) -> int:
    sums = weights.cumsum()
    check_finite(sums[-1])
    return int(np.searchsorted(sums, next(uniforms) * sums[-1], side="right"))
