"""What the user's own code gave for some inputs, and how far a backend is from that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend
from txl_export.bundle.memory import Floats, Ints
from txl_export.parity.expected import outputs_of, pieces
from txl_export.parity.scenario import Segment

OWN_TOLERANCE = 1e-4


@dataclass(frozen=True)
class OwnOutputs:
    """Each row is a stream of its own, from a fresh memory."""

    name: str  # for reports
    inputs: NDArray[Any]  # ids [rows, n], or vectors [rows, n, width]
    targets: Ints | None  # [rows, n], if the values are their losses
    values: Floats  # [rows, n, width]; the width of losses is 1
    known: NDArray[np.bool_]  # which of the values were given
    segment_len: int
    token_types: Ints | None = None
    tolerance: float | None = None  # for code that is less exact than fp32

    @classmethod
    def of_losses(cls, name: str, ids: Ints, nll: Floats, segment_len: int) -> OwnOutputs:
        values = nll[..., None]
        return cls(name, ids[:, :-1], ids[:, 1:], values, np.ones(values.shape, bool), segment_len)

    @property
    def kind(self) -> str:
        return "outputs" if self.targets is None else "losses"

    @property
    def length(self) -> int:
        return self.values.shape[1]

    @property
    def scale(self) -> float:
        """Losses are compared in nats. Large outputs round more, so theirs is their RMS."""
        if self.targets is not None:
            return 1.0
        return max(1.0, float(np.sqrt(np.square(self.values[self.known], dtype=np.float64).mean())))

    def segments(self, backend: Backend, row: int) -> Iterator[tuple[slice, Floats]]:
        """What the backend gives for a row, a segment at a time."""
        slots = [backend.pool.take()]
        for start in range(0, self.length, self.segment_len):
            span = slice(start, min(start + self.segment_len, self.length))
            inputs, targets, types = (
                None if array is None else np.ascontiguousarray(array[row, None, span])
                for array in (self.inputs, self.targets, self.token_types)
            )
            assert inputs is not None
            segment = Segment(inputs, np.array([span.stop - start], np.int64), targets, types)
            prediction = segment.feed(slots)
            if targets is not None:
                yield span, prediction.nll()[0, :, None]
            else:
                parts = [outputs_of(backend.contract, prediction, *at) for at in pieces(segment)]
                yield span, np.concatenate(parts)

    def run(self, backend: Backend) -> Floats:
        got = np.empty_like(self.values)
        for row in range(len(got)):
            for span, values in self.segments(backend, row):
                got[row, span] = values
        return got

    @np.errstate(all="ignore")
    def errors(self, got: Floats, at: Any = ...) -> Floats:
        """Absolute, and 0 where no value was given. NaN counts as infinite."""
        errors = np.nan_to_num(np.abs(got - self.values[at]), nan=np.inf, posinf=np.inf)
        return np.where(self.known[at], errors, np.float32(0))
