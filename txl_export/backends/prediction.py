"""What a step predicts. The vocabulary head runs only for what is asked of it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError

# Log-probabilities within a cluster for hidden states [rows, d_model]. Cluster 0 is the head:
# the shortlist, then each tail's total.
ClusterFunction = Callable[[int, Floats], Floats]

_LOGITS_AT_ONCE = 2**24


class Distribution:
    """A distribution over the next token, whose tail clusters are computed on first use."""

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
    def of(cls, log_probs: Floats, clusters: Sequence[range], totals: Floats) -> "Distribution":
        """A distribution that is known in full already."""
        distribution = cls(np.concatenate([log_probs[: clusters[0].stop], totals]), clusters[1:])
        distribution._known = {i: log_probs[ids.start : ids.stop] for i, ids in enumerate(clusters)}
        return distribution

    def cluster(self, index: int) -> Floats:
        """The log-probabilities of the ids in `clusters[index]`."""
        if index not in self._known and self._within is not None:
            self._known[index] = self._within(index) + np.float32(self.totals[index])
        return self._known[index]

    def log_prob(self, token: int) -> float:
        index = next(i for i, ids in enumerate(self.clusters) if token in ids)
        return float(self.cluster(index)[token - self.clusters[index].start])

    def log_probs(self) -> Floats:
        return np.concatenate([self.cluster(i) for i in range(len(self.clusters))])


class Prediction(ABC):
    """Read it before its state steps again: a device may reuse the buffers behind it."""

    @abstractmethod
    def nll(self) -> Floats:
        """The losses of the step's targets in nats, [batch, length]; 0 for padding."""

    @abstractmethod
    def hidden(self) -> Floats:
        """The last layer's output, [batch, length, d_model]; meaningless for padding."""

    @abstractmethod
    def log_probs(self, row: int, positions: slice) -> Floats:
        """Whole distributions after some of a row's tokens, [positions, vocab_size]."""

    @abstractmethod
    def next_token(self, row: int) -> Distribution:
        """The distribution after the row's last token. It stays valid after later steps."""

    def next_token_later(self, row: int) -> Callable[[], Distribution]:
        """For a distribution that may never be wanted. The function stays valid after later steps."""
        distribution = self.next_token(row)
        return lambda: distribution


class HiddenPrediction(Prediction):
    """Hidden states on the host, and a way to run each cluster of the adaptive softmax."""

    def __init__(
        self,
        contract: Contract,
        hidden: Floats,
        lengths: Ints,
        targets: Ints | None,
        cluster: ClusterFunction,
    ) -> None:
        self._clusters = contract.config.clusters
        self._hidden, self._lengths, self._targets = hidden, lengths, targets
        self._cluster = cluster if contract.output == "log_probs" else no_head

    def hidden(self) -> Floats:
        return self._hidden

    def nll(self) -> Floats:
        if self._targets is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        shape = self._targets.shape
        if min(self._lengths.tolist()) == shape[1]:  # no padding, so nothing to select
            rows = self._hidden.reshape(self._targets.size, -1)
            return self._losses(rows, self._targets.ravel()).reshape(shape)
        valid, losses = np.arange(shape[1]) < self._lengths[:, None], np.zeros(shape, np.float32)
        losses[valid] = self._losses(self._hidden[valid], self._targets[valid])
        return losses

    def log_probs(self, row: int, positions: slice) -> Floats:
        hidden = self._hidden[row, positions]
        head, shortlist = self._cluster(0, hidden), len(self._clusters[0])
        tails = [
            self._cluster(index, hidden) + head[:, shortlist + index - 1, None]
            for index in range(1, len(self._clusters))
        ]
        return np.concatenate([head[:, :shortlist], *tails], axis=1)

    def next_token(self, row: int) -> Distribution:
        return self.next_token_later(row)()

    def next_token_later(self, row: int) -> Callable[[], Distribution]:
        last = self._hidden[row, self._lengths[row] - 1].copy()
        return functools.cache(
            functools.partial(distribution_after, last, self._clusters, self._cluster)
        )

    def _losses(self, hidden: Floats, targets: Ints) -> Floats:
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

    def _pick(self, cluster: int, hidden: Floats, columns: Ints) -> Floats:
        picked = np.empty(len(hidden), np.float32)
        step = max(1, _LOGITS_AT_ONCE // len(self._clusters[cluster]))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            log_probs = self._cluster(cluster, hidden[rows])
            picked[rows] = log_probs[np.arange(len(log_probs)), columns[rows]]
        return picked


class DensePrediction(Prediction):
    """model.onnx's own output, on the host: every distribution, computed already."""

    def __init__(self, log_probs: Floats, lengths: Ints, targets: Ints | None) -> None:
        self._log_probs, self._lengths, self._targets = log_probs, lengths, targets

    def hidden(self) -> Floats:
        raise InputError("this graph gives no hidden states; export with --output-kind hidden")

    def nll(self) -> Floats:
        if self._targets is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        picked = np.take_along_axis(self._log_probs, self._targets[..., None], axis=-1)[..., 0]
        return np.where(np.arange(picked.shape[1]) < self._lengths[:, None], -picked, np.float32(0))

    def log_probs(self, row: int, positions: slice) -> Floats:
        return self._log_probs[row, positions]

    def next_token(self, row: int) -> Distribution:
        return Distribution(self._log_probs[row, self._lengths[row] - 1].copy())


def distribution_after(
    hidden: Floats, clusters: list[range], cluster: ClusterFunction
) -> Distribution:
    row = hidden[None].copy()
    return Distribution(cluster(0, row)[0], clusters[1:], lambda index: cluster(index, row)[0])


def no_head(cluster: int, hidden: Floats) -> Floats:
    raise InputError(
        "this bundle gives hidden states and has no vocabulary head; export it without --output-kind hidden"
    )
