"""What a step predicts. The vocabulary head runs only for what is asked of it."""

from collections.abc import Sequence

import numpy as np

from txl_export.backends.distribution import Distribution
from txl_export.backends.head import Head, Vectors
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError


class Prediction:
    """The outputs of one step of a batch, [batch * length, width], and the head that reads them."""

    def __init__(self, head: Head, vectors: Vectors, lengths: Ints, targets: Ints | None) -> None:
        self._head, self._vectors, self._lengths, self._targets = head, vectors, lengths, targets
        self._length = len(vectors) // len(lengths)

    def hidden(self) -> Floats:
        """Returns the hidden states, [batch, length, width]. Those of padding mean nothing."""
        return self._head.hidden(self._vectors).reshape(len(self._lengths), self._length, -1)

    def nll(self) -> Floats:
        """Returns the losses of the step's targets in nats, [batch, length], with 0 for padding."""
        self._head.check_exists()
        if self._targets is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        shape = self._targets.shape
        if min(self._lengths.tolist()) == self._length:  # no padding, so nothing to select
            return self._head.losses(self._vectors, self._targets.ravel()).reshape(shape)
        valid, losses = np.arange(shape[1]) < self._lengths[:, None], np.zeros(shape, np.float32)
        vectors = self._vectors[np.flatnonzero(valid)]
        losses[valid] = self._head.losses(vectors, self._targets[valid])
        return losses

    def log_probs(self, row: int, positions: slice) -> Floats:
        """Returns the distributions after some of a row's tokens, [positions, vocab_size]."""
        self._head.check_exists()
        rows = row * self._length + np.arange(self._length)[positions]
        return self._head.log_probs(self._vectors[rows])

    def next_token(self, row: int) -> Distribution:
        """Returns the distribution after the row's last token, which is computed on first use."""
        self._head.check_exists()
        last = row * self._length + int(self._lengths[row]) - 1
        # Indexing copies the row, so that an idle stream doesn't keep the segment's others.
        vector = self._vectors if len(self._vectors) == 1 else self._vectors[np.array([last])]
        return self._head.distribution(vector)

    def next_tokens(self, rows: Sequence[int]) -> list[Distribution]:
        """Returns `next_token` for each of these rows."""
        return [self.next_token(row) for row in rows]
