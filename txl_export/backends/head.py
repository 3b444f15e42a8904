"""The vocabulary head. It answers one question at a time, from the clusters that the answer needs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from txl_export.backends.distribution import Distribution
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError

# Hidden states, [rows, width], where the backend keeps them: a NumPy array, or a device's array
# that has a length, is indexed by an array of rows, and comes to the host through `np.asarray`.
Vectors: TypeAlias = Any

_LOGITS_AT_ONCE = 2**24


class Head:
    """A backend supplies `cluster`. It may also answer other questions without writing logits out."""

    def __init__(self, contract: Contract) -> None:
        self.clusters = contract.config.clusters
        self._exists = contract.output == "log_probs"

    def cluster(self, index: int, vectors: Vectors) -> Floats:
        """Returns log-probabilities within a cluster. Cluster 0 ends with each tail's total."""
        raise NotImplementedError

    def check_exists(self) -> None:
        if not self._exists:
            raise InputError(
                "this bundle gives hidden states and has no vocabulary head; "
                "export it without --output-kind hidden"
            )

    def hidden(self, vectors: Vectors) -> Floats:
        return np.asarray(vectors)

    def upload(self, hidden: Floats) -> Vectors:
        return hidden

    def join(self, parts: Sequence[Vectors]) -> Vectors:
        return np.concatenate(parts)

    def losses(self, vectors: Vectors, targets: Ints) -> Floats:
        """Returns each target's loss. A tail is computed only for the rows whose targets it holds."""
        shortlist, *tails = self.clusters
        cluster_of = np.searchsorted([ids.stop for ids in self.clusters], targets, side="right")
        columns = np.where(cluster_of, len(shortlist) + cluster_of - 1, targets)
        log_probs = self._pick(0, vectors, np.arange(len(targets)), columns)
        for index, ids in enumerate(tails, start=1):
            rows = np.flatnonzero(cluster_of == index)
            log_probs[rows] += self._pick(index, vectors, rows, targets[rows] - ids.start)
        return -log_probs

    def log_probs(self, vectors: Vectors) -> Floats:
        first, shortlist = self.cluster(0, vectors), len(self.clusters[0])
        tails = [
            self.cluster(index, vectors) + first[:, shortlist + index - 1, None]
            for index in range(1, len(self.clusters))
        ]
        return np.concatenate([first[:, :shortlist], *tails], axis=1)

    def distribution(self, vector: Vectors) -> Distribution:
        """Returns the distribution after one row, and computes nothing yet."""
        return HeadDistribution(self, vector)

    def prepare(self, distributions: Sequence[HeadDistribution]) -> None:
        """Computes their first clusters in one pass over the weights."""
        if waiting := [each for each in distributions if "first" not in vars(each)]:
            firsts = self.cluster(0, self.join([each.vector for each in waiting]))
            for each, first in zip(waiting, firsts, strict=True):
                each.first = first.copy()  # an idle stream must not keep its neighbours' rows

    def sample(
        self,
        distributions: Sequence[HeadDistribution],
        rules: Sequence[Rule],
        uniforms: Sequence[Sequence[float]],
    ) -> list[int]:
        """Returns a token from each. An override uses each row's uniforms as `Clusters` does."""
        self.prepare(distributions)
        return list(map(Distribution._sample, distributions, rules, uniforms))

    def top(self, distribution: HeadDistribution, k: int) -> tuple[Ints, Floats]:
        return Distribution._top(distribution, k)

    def _pick(self, cluster: int, vectors: Vectors, rows: Ints, columns: Ints) -> Floats:
        picked = np.empty(len(rows), np.float32)
        step = max(1, _LOGITS_AT_ONCE // len(self.clusters[cluster]))
        for start in range(0, len(rows), step):
            run = slice(start, start + step)
            log_probs = self.cluster(cluster, vectors[rows[run]])
            picked[run] = log_probs[np.arange(len(log_probs)), columns[run]]
        return picked


class ComputedHead(Head):
    """For model.onnx and model.engine, whose vectors are the log-probabilities themselves."""

    def hidden(self, vectors: Vectors) -> Floats:
        if self._exists:
            raise InputError("this graph gives no hidden states; export with --output-kind hidden")
        return np.asarray(vectors)

    def losses(self, vectors: Vectors, targets: Ints) -> Floats:
        return -np.asarray(vectors)[np.arange(len(targets)), targets]

    def log_probs(self, vectors: Vectors) -> Floats:
        return np.asarray(vectors)

    def distribution(self, vector: Vectors) -> Distribution:
        return Distribution.of(np.asarray(vector)[0], self.clusters)


class HeadDistribution(Distribution):
    """The distribution after one hidden state. Its head computes whatever is asked of it."""

    def __init__(self, head: Head, vector: Vectors) -> None:
        self.head, self.vector, self.clusters = head, vector, head.clusters
        self._within = lambda index: head.cluster(index, vector)[0]
        self._tails = {}

    @functools.cached_property
    def first(self) -> Floats:  # type: ignore[override]
        return self.head.cluster(0, self.vector)[0]

    def _sample(self, rule: Rule, uniforms: Sequence[float]) -> int:
        return self.head.sample([self], [rule], [uniforms])[0]

    def _top(self, k: int) -> tuple[Ints, Floats]:
        return self.head.top(self, k)


def prepare_batch(distributions: Sequence[Distribution]) -> None:
    """Lets distributions that are about to be read on the host share a pass over the weights."""
    for head, rows in _by_head(distributions).items():
        head.prepare(list(rows.values()))


def sample_batch(
    distributions: Sequence[Distribution], rules: Sequence[Rule], uniforms: Sequence[Uniforms]
) -> list[int]:
    """Returns what each one's `sample` would, with one call of the backend for them all."""
    numbers = [u.for_sample(len(d.clusters)) for d, u in zip(distributions, uniforms, strict=True)]
    tokens: dict[int, int] = {}
    for head, rows in _by_head(distributions).items():
        found = head.sample([*rows.values()], [rules[i] for i in rows], [numbers[i] for i in rows])
        tokens.update(zip(rows, found, strict=True))
    return [
        tokens[i] if i in tokens else each._sample(rules[i], numbers[i])
        for i, each in enumerate(distributions)
    ]


def _by_head(distributions: Sequence[Distribution]) -> dict[Head, dict[int, HeadDistribution]]:
    groups: dict[Head, dict[int, HeadDistribution]] = defaultdict(dict)
    for index, each in enumerate(distributions):
        if isinstance(each, HeadDistribution):
            groups[each.head][index] = each
    return groups
