"""The vocabulary head: one question about hidden states at a time, from the clusters that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from txl_export.backends.distribution import Distribution
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError

# Log-probabilities within a cluster for hidden states [rows, d_model]. Cluster 0 is the head:
# the shortlist, then each tail's total.
ClusterFunction = Callable[[int, Floats], Floats]

_LOGITS_AT_ONCE = 2**24


class Head:
    """For hidden states on the host, [rows, d_model]. A subclass may answer without the logits."""

    def __init__(self, contract: Contract, cluster: ClusterFunction) -> None:
        self._clusters = contract.config.clusters
        self._cluster = cluster if contract.output == "log_probs" else no_head

    def losses(self, hidden: Floats, targets: Ints) -> Floats:
        shortlist, *tails = self._clusters
        if not tails:
            return -self._pick(0, hidden, targets)
        cluster_of = np.searchsorted([ids.stop for ids in self._clusters], targets, side="right")
        columns = np.where(cluster_of, len(shortlist) + cluster_of - 1, targets)
        log_probs = self._pick(0, hidden, columns)
        for index, ids in enumerate(tails, start=1):
            here = cluster_of == index
            log_probs[here] += self._pick(index, hidden[here], targets[here] - ids.start)
        return -log_probs

    def log_probs(self, hidden: Floats) -> Floats:
        head, shortlist = self._cluster(0, hidden), len(self._clusters[0])
        tails = [
            self._cluster(index, hidden) + head[:, shortlist + index - 1, None]
            for index in range(1, len(self._clusters))
        ]
        return np.concatenate([head[:, :shortlist], *tails], axis=1)

    def distributions(self, hidden: Floats) -> list[Distribution]:
        """The rows share one pass over the shortlist. Each keeps only its own row."""
        return [
            self._distribution(head.copy(), row[None].copy())
            for head, row in zip(self._cluster(0, hidden), hidden, strict=True)
        ]

    def _distribution(self, head: Floats, row: Floats) -> Distribution:
        return Distribution(head, self._clusters[1:], functools.partial(self._within, row))

    def _within(self, row: Floats, cluster: int) -> Floats:
        return self._cluster(cluster, row)[0]

    def _pick(self, cluster: int, hidden: Floats, columns: Ints) -> Floats:
        picked = np.empty(len(hidden), np.float32)
        step = max(1, _LOGITS_AT_ONCE // len(self._clusters[cluster]))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            log_probs = self._cluster(cluster, hidden[rows])
            picked[rows] = log_probs[np.arange(len(log_probs)), columns[rows]]
        return picked


def no_head(cluster: int, hidden: Floats) -> Floats:
    raise InputError(
        "this bundle gives hidden states and has no vocabulary head; export it without --output-kind hidden"
    )
