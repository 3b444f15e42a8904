"""The distribution over one next token."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from txl_export import limits
from txl_export.backends.draws import Clusters, Rule, Uniforms
from txl_export.bundle.memory import Floats, Ints


class Distribution:
    """A distribution over the next token, whose tail clusters are computed on first use.

    A subclass may answer `_top` and `sample` where its model runs.
    """

    def __init__(
        self,
        head: Floats,
        tails: Sequence[range] = (),
        within: Callable[[int], Floats] | None = None,
    ) -> None:
        shortlist = len(head) - len(tails)
        self.clusters = [range(shortlist), *tails]
        # No token of a tail is likelier than the tail as a whole.
        self.totals = {i + 1: float(total) for i, total in enumerate(head[shortlist:])}
        self._within = within
        self._known = {0: head[:shortlist]}

    @classmethod
    def of(cls, log_probs: Floats, clusters: Sequence[range], totals: Floats) -> Distribution:
        """A distribution that is known in full already."""
        distribution = cls(np.concatenate([log_probs[: clusters[0].stop], totals]), clusters[1:])
        distribution._known = {i: log_probs[ids.start : ids.stop] for i, ids in enumerate(clusters)}
        return distribution

    def cluster(self, index: int) -> Floats:
        """The log-probabilities of the ids in `clusters[index]`."""
        return self._cluster(index).copy()  # forks share a distribution

    def log_prob(self, token: int) -> float:
        limits.check_range("the token", token, 0, self.clusters[-1].stop - 1)
        index = next(i for i, ids in enumerate(self.clusters) if token < ids.stop)
        return float(self._cluster(index)[token - self.clusters[index].start])

    def log_probs(self) -> Floats:
        return np.concatenate([self._cluster(i) for i in range(len(self.clusters))])

    def top(self, k: int) -> tuple[Ints, Floats]:
        """The k likeliest ids, best first, and their log-probabilities."""
        limits.check_range("k", k, 1, limits.MAX_VOCAB)
        return self._top(min(k, self.clusters[-1].stop))

    def sample(self, rule: Rule, uniforms: Uniforms) -> int:
        return Clusters(self.clusters, self.totals, self._cluster).sample(rule, uniforms)

    def _top(self, k: int) -> tuple[Ints, Floats]:
        found = Clusters(self.clusters, self.totals, self._cluster).candidates(Rule(top_k=k))
        return found[0], found[1].astype(np.float32)

    def _cluster(self, index: int) -> Floats:
        if index not in self._known and self._within is not None:
            self._known[index] = self._within(index) + np.float32(self.totals[index])
        return self._known[index]
