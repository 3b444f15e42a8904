"""Exact sampling and top-k over an adaptive softmax, computing as few clusters as they can.

This is the plain form. A backend that samples where its model runs uses the same uniforms in the
same order, so a seed gives the same tokens there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import CheckError

Doubles = NDArray[np.float64]

_DRAWN_AT_ONCE = 256


@dataclass(frozen=True)
class Rule:
    """Temperature first, then top-k, then top-p. Greedy is top-k 1; top-k 0 is off."""

    temperature: float = 1.0  # above 0
    top_k: int = 0
    top_p: float = 1.0


class Uniforms:
    """A seed's numbers in [0, 1). A device may be shown more of them than it turns out to use."""

    def __init__(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)
        self._drawn, self._used = np.empty(0), 0

    def peek(self, count: int) -> Doubles:
        if self._used + count > len(self._drawn):
            more = self._random.random(max(count, _DRAWN_AT_ONCE))
            self._drawn, self._used = np.concatenate([self._drawn[self._used :], more]), 0
        return self._drawn[self._used : self._used + count]

    def skip(self, count: int) -> None:
        self._used += count

    def take(self) -> float:
        (value,) = self.peek(1)
        self.skip(1)
        return float(value)


@dataclass(frozen=True)
class Clusters:
    """A distribution, as these algorithms see it."""

    ids: Sequence[range]
    totals: Mapping[int, float]  # each tail's log-probability, which none of its tokens exceeds
    log_probs: Callable[[int], Floats]

    def sample(self, rule: Rule, uniforms: Uniforms) -> int:
        """It uses at most two uniforms for each cluster."""
        if not rule.top_k and rule.top_p == 1:
            return self._sample_by_cluster(rule.temperature, uniforms)
        ids, log_probs = self.candidates(rule)
        weights = np.exp((log_probs - log_probs[0]) / rule.temperature)
        if rule.top_p < 1:
            # Without top-k, at temperature 1, the candidates are only part of a total that is 1.
            whole = not rule.top_k and rule.temperature == 1
            total = math.exp(-log_probs[0]) if whole else weights.sum()
            weights = weights[: np.searchsorted(weights.cumsum(), rule.top_p * total) + 1]
        return int(ids[_draw(weights, uniforms)])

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

    def _sample_by_cluster(self, temperature: float, uniforms: Uniforms) -> int:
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
            index = _draw(np.exp(masses - masses.max()), uniforms) if bounds else 0
            if index not in known:
                known[index] = _weigh(self.log_probs(index), temperature)
                if uniforms.take() > math.exp(min(0.0, known[index][0] - bounds[index])):
                    continue
            return self.ids[index][_draw(known[index][1], uniforms)]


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


def _draw(weights: Doubles, uniforms: Uniforms) -> int:
    sums = weights.cumsum()
    check_finite(sums[-1])
    return int(np.searchsorted(sums, uniforms.take() * sums[-1], side="right"))
