"""The check that finds a broken model under coarse rounding, where plain errors are large anyway.

The backend reads text that the model itself wrote. Its distributions are held to those of a
reference with the same rounded weights, so that little but a fault can part them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.parity.expected import outputs_of, pieces
from txl_export.parity.report import Divergence
from txl_export.parity.scenario import Scenario

COARSE_FORMATS = ("bf16", "int8", "int4")


@dataclass(frozen=True)
class LikelyText:
    """At each position it keeps a few outputs: for a vocabulary, of ids drawn from the reference."""

    ids: Ints
    lengths: Ints
    columns: Ints  # [segments, rows, length, draws]
    outputs: Floats  # the same shape
    top_ids: Ints  # [segments, rows, length]

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.ids, self.lengths)

    @np.errstate(all="ignore")
    def measure(self, backend: Backend, limit: float) -> Divergence:
        contract, slots = backend.contract, [backend.pool.take() for _ in self.lengths[0]]
        got, top_ids = np.empty_like(self.outputs), np.empty_like(self.top_ids)
        for index, segment in enumerate(self.scenario.segments(contract)):
            prediction = segment.feed(slots)
            for row, positions in pieces(segment):
                at, values = (
                    (index, row, positions),
                    outputs_of(contract, prediction, row, positions),
                )
                got[at] = np.take_along_axis(values, self.columns[at], axis=-1)
                top_ids[at] = values.argmax(-1)
        by_segment = _divergences(contract, got, self.outputs).mean(axis=(1, 2, 3))
        return Divergence(
            float(by_segment.mean()), limit, float((top_ids == self.top_ids).mean()),
            self.top_ids.size, int(by_segment.argmax()),
        )  # fmt: skip


def _divergences(contract: Contract, got: Floats, wanted: Floats) -> NDArray[np.float64]:
    difference = got.astype(np.float64) - wanted
    if contract.output != "log_probs":
        return np.square(difference) / (np.square(wanted).mean() or 1.0)
    # For ids drawn from p, q/p - 1 - log(q/p) has the mean KL(p, q), and is never negative.
    return np.expm1(difference) - difference
