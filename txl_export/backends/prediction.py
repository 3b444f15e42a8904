"""What a step predicts. The vocabulary head runs only for what is asked of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from txl_export.backends.distribution import Distribution
from txl_export.backends.head import Head
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError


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

    def next_tokens(self, rows: Sequence[int]) -> list[Distribution]:
        """`next_token` for several rows, which may share one pass over the head's weights."""
        return [self.next_token(row) for row in rows]

    def next_token_later(self, row: int) -> Callable[[], Distribution]:
        """For a distribution that may never be wanted. The function stays valid after later steps."""
        distribution = self.next_token(row)
        return lambda: distribution


class HiddenPrediction(Prediction):
    """Hidden states on the host, and the head that answers questions about them."""

    def __init__(self, head: Head, hidden: Floats, lengths: Ints, targets: Ints | None) -> None:
        self._head, self._hidden, self._lengths, self._targets = head, hidden, lengths, targets

    def hidden(self) -> Floats:
        return self._hidden

    def nll(self) -> Floats:
        if self._targets is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        shape = self._targets.shape
        if min(self._lengths.tolist()) == shape[1]:  # no padding, so nothing to select
            rows = self._hidden.reshape(self._targets.size, -1)
            return self._head.losses(rows, self._targets.ravel()).reshape(shape)
        valid, losses = np.arange(shape[1]) < self._lengths[:, None], np.zeros(shape, np.float32)
        losses[valid] = self._head.losses(self._hidden[valid], self._targets[valid])
        return losses

    def log_probs(self, row: int, positions: slice) -> Floats:
        return self._head.log_probs(self._hidden[row, positions])

    def next_token(self, row: int) -> Distribution:
        return self._head.distributions(self._hidden[row, self._lengths[row] - 1, None])[0]

    def next_tokens(self, rows: Sequence[int]) -> list[Distribution]:
        chosen = np.asarray(rows, np.int64)
        return self._head.distributions(self._hidden[chosen, self._lengths[chosen] - 1])

    def next_token_later(self, row: int) -> Callable[[], Distribution]:
        return _Later(self._head, self._hidden[row, self._lengths[row] - 1, None].copy())


class _Later:
    __slots__ = ("_distribution", "_head", "_row")

    def __init__(self, head: Head, row: Floats) -> None:
        self._head, self._row = head, row
        self._distribution: Distribution | None = None

    def __call__(self) -> Distribution:
        if self._distribution is None:
            (self._distribution,) = self._head.distributions(self._row)
        return self._distribution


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
