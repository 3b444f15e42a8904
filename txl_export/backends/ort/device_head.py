"""The head for hidden states that lie on ONNX Runtime's GPU. Only answers are downloaded."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.head import Head, no_head
from txl_export.backends.ort.clusters import ClusterSessions
from txl_export.backends.ort.device import Device, DeviceArray
from txl_export.backends.prediction import HiddenPrediction
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints

_LOGITS_AT_ONCE = 2**26


class DeviceHead(Head):
    """The head of one step's `states`, [rows, width]. In place of a state it takes a row's number."""

    def __init__(
        self, contract: Contract, device: Device, sessions: ClusterSessions, states: DeviceArray
    ) -> None:
        # Not a method, because a cycle would keep the states until the collector ran.
        compute = functools.partial(_log_probs, contract, device, sessions, states)
        super().__init__(contract, lambda cluster, rows: device.download(compute(cluster, rows)))
        self.device, self.states, self._compute = device, states, compute

    def _pick(self, cluster: int, hidden: NDArray[Any], columns: Ints) -> Floats:
        picked = np.empty(len(hidden), np.float32)
        step = max(1, _LOGITS_AT_ONCE // len(self._clusters[cluster]))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            log_probs = self._compute(cluster, hidden[rows])
            count, width = log_probs.shape
            places = np.arange(count) * width + columns[rows]
            chosen = self.device.gather(log_probs.reshape(count * width, 1), places)
            picked[rows] = self.device.download(chosen)[:, 0]
        return picked


def _log_probs(
    contract: Contract, device: Device, sessions: ClusterSessions, states: DeviceArray,
    cluster: int, rows: NDArray[Any],
) -> DeviceArray:  # fmt: skip
    if contract.output != "log_probs":
        no_head(cluster, rows)
    hidden = device.gather(states, rows.ravel())
    return device.compute(sessions.session(cluster), {"hidden": hidden}, "log_probs")


class DevicePrediction(HiddenPrediction):
    """`rows`, [batch, length], says where each position's state lies in the head's states."""

    def __init__(self, head: DeviceHead, rows: Ints, lengths: Ints, targets: Ints | None) -> None:
        numbers: NDArray[Any] = rows[..., None]
        super().__init__(head, numbers, lengths, targets)
        self._device, self._states, self._rows = head.device, head.states, rows

    def hidden(self) -> Floats:
        return self._device.download(self._states)[self._rows]
