"""A next token's distribution that stays on the device, and is sampled there.

The host keeps the seed, and uses its uniforms exactly as `draws` does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from txl_export.backends.cuda.head import ROWS_AT_ONCE, DeviceHead
from txl_export.backends.cuda.interface import Span
from txl_export.backends.cuda.kernels import routines
from txl_export.backends.distribution import Distribution
from txl_export.backends.draws import Rule, Uniforms, check_finite
from txl_export.bundle.memory import Floats, Ints

_COLDNESS = 1e-20, 1e30  # what float32 can multiply by; beyond these, draws no longer change


def distributions(head: DeviceHead, hidden: Span, vectors: Ints) -> list[Distribution]:
    """They share one pass over the shortlist."""
    found: list[Distribution] = []
    for run in head.runs(0, len(vectors)):
        shortlist, n_tails = len(head.ids[0]), len(head.ids) - 1
        logits, summaries = head.logits(0, hidden, vectors[run], shortlist, n_tails)
        for row, (vector, summary) in enumerate(zip(vectors[run], summaries, strict=True)):
            own = logits.part(4 * row * (shortlist + n_tails), 4 * shortlist)
            found.append(DeviceDistribution(head, hidden, int(vector), own, summary))
    return found


class DeviceDistribution(Distribution):
    def __init__(
        self, head: DeviceHead, hidden: Span, vector: int, shortlist: Span, summary: Floats
    ) -> None:
        self.clusters = list(head.ids)
        self.totals = dict(enumerate((summary[1:] - summary[0]).tolist(), start=1))
        self._head, self._hidden, self._vector = head, hidden, np.array([vector])
        # Each computed cluster's logits, and what to add to make them log-probabilities.
        self._there = {0: (shortlist, -float(summary[0]))}
        self._known = {}

    def sample(self, rule: Rule, uniforms: Uniforms) -> int:
        coldness = min(max(1 / rule.temperature, _COLDNESS[0]), _COLDNESS[1])
        if not rule.top_k and rule.top_p == 1:
            return self._sample_by_cluster(coldness, uniforms)
        whole, uniform = not rule.top_k and rule.temperature == 1, uniforms.take()
        top_k = min(rule.top_k, self.clusters[-1].stop)
        ranked = _Ranked(self)
        for tail in self._tails():
            # Without top-k, a tempered total needs every cluster.
            if top_k or whole or tail is None:
                index, bar = self._head.ask(
                    routines.DRAW_RANKED, 2, log_probs=ranked.values, n=ranked.count, top_k=top_k,
                    top_p=float(rule.top_p), whole=float(whole), coldness=coldness, uniform=uniform,
                )  # fmt: skip
                if tail is None or self.totals[tail] < bar:
                    break
            ranked.add(tail)
        return int(ranked.ids_at(np.array([index], np.int64))[0])

    def _top(self, k: int) -> tuple[Ints, Floats]:
        if k > ROWS_AT_ONCE:  # most of a cluster has to come back anyway
            return super()._top(k)
        ranked = _Ranked(self)
        for tail in self._tails():
            if k <= ranked.count:
                found = self._head.ask(
                    routines.TAKE_TOP, 2 * k, log_probs=ranked.values, n=ranked.count, k=k
                )
                if tail is None or self.totals[tail] < found[1::2].min():
                    break
            assert tail is not None
            ranked.add(tail)
        ids, log_probs = ranked.ids_at(found[::2].astype(np.int64)), found[1::2]
        order = np.lexsort((ids, -log_probs))
        return ids[order], log_probs[order]

    def _cluster(self, index: int) -> Floats:
        if index not in self._known:
            logits, shift = self._computed(index)
            with self._head.device.turn():
                self._known[index] = self._head.device.fetch(logits) + np.float32(shift)
        return self._known[index]

    def _sample_by_cluster(self, coldness: float, uniforms: Uniforms) -> int:
        """As `Clusters` does. One launch weighs a cluster and draws with the uniform that comes next."""
        spread = max(0.0, 1 - coldness)
        masses = [
            0.0,
            *(
                t * coldness + spread * math.log(len(self.clusters[i]))
                for i, t in self.totals.items()
            ),
        ]
        masses[0], token = self._draw(0, coldness, uniforms.peek(1 + bool(self.totals))[-1])
        weighed, first_try = {0}, True
        while self.totals:
            sums = np.exp(np.array(masses) - max(masses)).cumsum()
            check_finite(sums[-1])
            index = int(np.searchsorted(sums, uniforms.take() * sums[-1], side="right"))
            if index in weighed:
                if not first_try:
                    _, token = self._draw(index, coldness, uniforms.peek(1)[0])
                break
            bound, first_try = masses[index], False
            masses[index], token = self._draw(index, coldness, uniforms.peek(2)[1])
            weighed.add(index)
            if uniforms.take() <= math.exp(min(0.0, masses[index] - bound)):
                break
        uniforms.skip(1)
        return token

    def _draw(self, index: int, coldness: float, uniform: float) -> tuple[float, int]:
        """The log of a cluster's tempered mass, and the token in it that `uniform` falls on."""
        (logits, shift), ids = self._computed(index), self.clusters[index]
        check_finite(shift)
        peak, total, drawn = self._head.ask(
            routines.DRAW, 3, logits=logits, n=len(ids), coldness=coldness, uniform=float(uniform)
        ).tolist()
        return (peak + shift) * coldness + math.log(total), ids[int(drawn)]

    def _tails(self) -> Iterator[int | None]:
        """The likeliest first, and then None."""
        yield from sorted(self.totals, key=self.totals.__getitem__, reverse=True)
        yield None

    def _computed(self, index: int) -> tuple[Span, float]:
        if index not in self._there:
            logits, summary = self._head.logits(index, self._hidden, self._vector)
            self._there[index] = logits, self.totals[index] - float(summary[0, 0])
        return self._there[index]


class _Ranked:
    """The log-probabilities of the clusters that matter so far, end to end."""

    def __init__(self, distribution: DeviceDistribution) -> None:
        self._distribution, self._device = distribution, distribution._head.device
        with self._device.turn():
            self.values = self._device.borrow(4 * distribution.clusters[-1].stop)
        self.count = 0
        self._starts: list[int] = []
        self._first_ids: list[int] = []
        self.add(0)

    def add(self, index: int) -> None:
        (logits, shift), ids = (
            self._distribution._computed(index),
            self._distribution.clusters[index],
        )
        check_finite(shift)
        grid, out = (-(-len(ids) // routines.BLOCK), 1, 1), self.values.part(4 * self.count)
        with self._device.turn():
            self._device.launch(routines.SHIFT, grid, logits=logits, out=out, n=len(ids), by=shift)
        self._starts.append(self.count)
        self._first_ids.append(ids.start)
        self.count += len(ids)

    def ids_at(self, indices: Ints) -> Ints:
        part = np.searchsorted(self._starts, indices, side="right") - 1
        return indices + np.subtract(self._first_ids, self._starts)[part]
