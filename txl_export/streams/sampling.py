"""Exact sampling from an adaptive softmax, computing as few of its clusters as it can."""

import math

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.errors import CheckError, InputError

Doubles = NDArray[np.float64]


class Sampler:
    """Temperature first, then top-k, then top-p. Temperature 0 is greedy; top-k 0 is off."""

    def __init__(
        self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise InputError(
                f"the temperature is {temperature!r}; give 0 for greedy, or a positive number"
            )
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise InputError(f"top-p is {top_p!r}; give a number above 0 and at most 1")
        limits.check_range("top-k", top_k, 0, limits.MAX_VOCAB)
        if seed is not None:
            limits.check_range("the seed", seed, 0, 2**64 - 1)
        self._top_k, self._top_p = 1 if temperature == 0 else top_k, top_p
        self._temperature = max(float(temperature), 1e-30)
        self._random = np.random.default_rng(seed)

    def sample(self, distribution: Distribution) -> int:
        if not self._top_k and self._top_p == 1:
            return self._sample_by_cluster(distribution)
        ids, log_probs = self._candidates(distribution)
        weights = np.exp(self._tempered(log_probs - log_probs[0]))
        if self._top_p < 1:
            # Without top-k, at temperature 1, the candidates are only part of a total that is 1.
            whole = not self._top_k and self._temperature == 1
            total = math.exp(-log_probs[0]) if whole else weights.sum()
            weights = weights[: np.searchsorted(weights.cumsum(), self._top_p * total) + 1]
        return int(ids[self._draw(weights)])

    def _sample_by_cluster(self, distribution: Distribution) -> int:
        """Pick a cluster by a bound on its tempered mass, and accept it by the true share of that.

        A refusal replaces the bound with the true mass. At temperature 1 the bound is the mass.
        """
        known = {0: self._weigh(distribution.cluster(0))}
        bounds = {
            i: total / self._temperature
            + max(0.0, 1 - 1 / self._temperature) * math.log(len(distribution.clusters[i]))
            for i, total in distribution.totals.items()
        }
        while True:
            masses = np.array(
                [known[0][0], *(known[i][0] if i in known else bounds[i] for i in bounds)]
            )
            index = self._draw(np.exp(masses - masses.max())) if bounds else 0
            if index not in known:
                known[index] = self._weigh(distribution.cluster(index))
                if self._random.random() > math.exp(min(0.0, known[index][0] - bounds[index])):
                    continue
            return distribution.clusters[index][self._draw(known[index][1])]

    def _candidates(self, distribution: Distribution) -> tuple[NDArray[np.int64], Doubles]:
        """The likeliest ids, best first. A tail is skipped if its total is below all of them."""
        ids, log_probs = np.empty(0, np.int64), np.empty(0)
        totals = distribution.totals
        for index in (0, *sorted(totals, key=totals.__getitem__, reverse=True)):
            if index and totals[index] < self._threshold(log_probs):
                break
            found = distribution.cluster(index)
            _check_finite(found.max())
            kept = np.arange(len(found))
            if 0 < self._top_k < len(found):
                kept = np.flatnonzero(found >= np.partition(found, -self._top_k)[-self._top_k])
            ids = np.concatenate([ids, kept + distribution.clusters[index].start])
            log_probs = np.concatenate([log_probs, found[kept]])
            order = np.lexsort((ids, -log_probs))[: self._top_k or None]
            ids, log_probs = ids[order], log_probs[order]
        return ids, log_probs

    def _threshold(self, log_probs: Doubles) -> float:
        """What a token must reach to displace one of these sorted candidates."""
        if self._top_k:
            last = self._top_k - 1
        elif self._temperature == 1:
            last = int(np.searchsorted(np.exp(log_probs).cumsum(), self._top_p))
        else:
            return -math.inf  # the tempered total needs every cluster
        return float(log_probs[last]) if last < len(log_probs) else -math.inf

    def _tempered(self, log_probs: NDArray[np.floating]) -> Doubles:
        return log_probs.astype(np.float64) / self._temperature

    def _weigh(self, log_probs: NDArray[np.float32]) -> tuple[float, Doubles]:
        """The log of a cluster's tempered mass, and weights in proportion to its tokens' shares."""
        peak = float(log_probs.max())
        weights = np.exp(self._tempered(log_probs - peak))
        return peak / self._temperature + math.log(weights.sum()), weights

    def _draw(self, weights: Doubles) -> int:
        sums = weights.cumsum()
        _check_finite(sums[-1])
        return int(np.searchsorted(sums, self._random.random() * sums[-1], side="right"))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _check_finite(value: float) -> None:
    if not math.isfinite(value):
        raise CheckError(
            "the model's distribution is not finite; run txl-export parity on this backend"
        )
