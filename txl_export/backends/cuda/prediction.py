"""Hidden states on the device, and the head that answers questions about them there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from txl_export.backends.cuda.distribution import distributions
from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Span
from txl_export.backends.distribution import Distribution
from txl_export.backends.prediction import Prediction
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError


class DevicePrediction(Prediction):
    """It owns its hidden states, so later steps don't disturb it."""

    def __init__(
        self, head: DeviceHead, hidden: Span, vectors: Ints, lengths: Ints, targets: Ints | None
    ) -> None:
        self._head, self._hidden, self._vectors = head, hidden, vectors
        self._lengths, self._targets = lengths, targets

    def hidden(self) -> Floats:
        with self._head.device.turn():
            values = self._head.device.fetch(self._hidden)
        return values.reshape(-1, self._head.width)[self._vectors]

    def nll(self) -> Floats:
        if self._targets is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        valid = np.arange(self._targets.shape[1]) < self._lengths[:, None]
        losses = np.zeros(valid.shape, np.float32)
        losses[valid] = self._head.losses(self._hidden, self._vectors[valid], self._targets[valid])
        return losses

    def log_probs(self, row: int, positions: slice) -> Floats:
        return self._head.log_probs(self._hidden, self._vectors[row, positions])

    def next_token(self, row: int) -> Distribution:
        return self.next_tokens([row])[0]

    def next_tokens(self, rows: Sequence[int]) -> list[Distribution]:
        return distributions(self._head, *self._last_of(rows))

    def next_token_later(self, row: int) -> Callable[[], Distribution]:
        head, last = self._head, self._last_of([row])
        return functools.cache(lambda: distributions(head, *last)[0])

    def _last_of(self, rows: Sequence[int]) -> tuple[Span, Ints]:
        """The rows' last vectors, apart from the segment's others, which an idle stream would keep."""
        chosen = np.asarray(rows, np.int64)
        vectors = self._vectors[chosen, self._lengths[chosen] - 1]
        if self._vectors.shape[1] == 1:
            return self._hidden, vectors
        device, size = self._head.device, 4 * self._head.width
        with device.turn():
            kept = device.borrow(len(vectors) * size)
            for i, vector in enumerate(vectors.tolist()):
                device.copy(kept.part(i * size, size), self._hidden.part(vector * size, size))
            device.wait()
        return kept, np.arange(len(vectors))
