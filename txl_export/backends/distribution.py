"""The distribution over one next token."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from txl_export import limits
from txl_export.backends.sampling import Clusters, Rule, Uniforms
from txl_export.bundle.memory import Floats, Ints


class Distribution:
    """A distribution over the next token, whose tail clusters are computed on first use.

    `first` holds the log-probabilities of the shortlist, and then each tail's total. `within(i)`
    gives the log-probabilities of cluster i's ids, given that the token is one of them.
    """

    def __init__(
        self,
        first: Floats,
        tails: Sequence[range] = (),
        within: Callable[[int], Floats] | None = None,
    ) -> None:
        self.clusters: Sequence[range] = [range(len(first) - len(tails)), *tails]
        self.first, self._within = first, within
        self._tails: dict[int, Floats] = {}

    @classmethod
    def of(cls, log_probs: Floats, clusters: Sequence[range]) -> Distribution:
        """Returns one that is known in full. Its clusters make a seed pick the model's tokens."""
        tails = {i: log_probs[ids.start : ids.stop] for i, ids in enumerate(clusters) if i}
        totals = np.array([log_sum(tail) for tail in tails.values()], np.float32)
        distribution = cls(np.concatenate([log_probs[: clusters[0].stop], totals]), clusters[1:])
        distribution._tails = tails
        return distribution

    @property
    def totals(self) -> dict[int, float]:
        """Each tail's log-probability, which none of its tokens exceeds."""
        return dict(enumerate(self.first[len(self.clusters[0]) :].tolist(), start=1))

    def cluster(self, index: int) -> Floats:
        """Returns the log-probabilities of the ids in `clusters[index]`."""
        return self._cluster(index).copy()  # forks share a distribution

    def log_prob(self, token: int) -> float:
        """Returns one token's log-probability, in nats."""
        limits.check_range("the token", token, 0, self.clusters[-1].stop - 1)
        index = next(i for i, ids in enumerate(self.clusters) if token < ids.stop)
        return float(self._cluster(index)[token - self.clusters[index].start])

    def log_probs(self) -> Floats:
        """Returns every token's log-probability, by id."""
        return np.concatenate([self._cluster(i) for i in range(len(self.clusters))])

    def top(self, k: int) -> tuple[Ints, Floats]:
        """Returns the k likeliest ids, best first, and their log-probabilities."""
        limits.check_range("k", k, 1, limits.MAX_VOCAB)
        return self._top(min(k, self.clusters[-1].stop))

    def sample(self, rule: Rule, uniforms: Uniforms) -> int:
        """Returns a random token. `Sampler.sample` is the usual way to call this."""
        return self._sample(rule, uniforms.for_sample(len(self.clusters)))

    def _sample(self, rule: Rule, uniforms: Sequence[float]) -> int:
        return Clusters(self.clusters, self.totals, self._cluster).sample(rule, iter(uniforms))

    def _top(self, k: int) -> tuple[Ints, Floats]:
        found = Clusters(self.clusters, self.totals, self._cluster).candidates(Rule(top_k=k))
        return found[0], found[1].astype(np.float32)

    def _cluster(self, index: int) -> Floats:
        shortlist = len(self.clusters[0])
        if index == 0:
            return self.first[:shortlist]
        if index not in self._tails and self._within is not None:
            self._tails[index] = self._within(index) + self.first[shortlist + index - 1]
        return self._tails[index]


def log_sum(values: Floats) -> float:
    """Returns the log of the sum of their exponentials."""
    peak = float(values.max())
    return peak + math.log(np.exp(values - peak).sum(dtype=float)) if peak > -math.inf else peak
