"""The head in the library: only answers come back."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from txl_export.backends.cpu.binding import Sampling, address
from txl_export.backends.cpu.model import OpenModel
from txl_export.backends.distribution import Distribution
from txl_export.backends.draws import Rule, Uniforms
from txl_export.backends.head import Head
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints

_Pair = ctypes.c_int64 * 2


class FusedHead(Head):
    def __init__(self, contract: Contract, model: OpenModel) -> None:
        widths = [len(ids) for ids in contract.config.clusters] or [0]
        widths[0] += len(widths) - 1
        super().__init__(contract, functools.partial(_cluster, model, widths))
        self._model = model

    def losses(self, hidden: Floats, targets: Ints) -> Floats:
        hidden, targets = np.ascontiguousarray(hidden), np.ascontiguousarray(targets, np.int64)
        losses, model = np.empty(len(hidden), np.float32), self._model
        if len(targets) != len(hidden):
            raise ValueError("each hidden state needs one target")
        model.library.txl_losses(
            model.handle, address(hidden), len(hidden), address(targets), address(losses)
        )
        return losses

    def _distribution(self, head: Floats, row: Floats) -> Distribution:
        return _FusedDistribution(self, head, row)


class _FusedDistribution(Distribution):
    def __init__(self, owner: FusedHead, head: Floats, row: Floats) -> None:
        super().__init__(head, owner._clusters[1:], functools.partial(owner._within, row))
        self._model, self._head, self._row = owner._model, head, row

    def sample(self, rule: Rule, uniforms: Uniforms) -> int:
        offered, result = uniforms.peek(2 * len(self.clusters)), _Pair()
        sampling = Sampling(rule.temperature, rule.top_k, rule.top_p)
        self._model.library.txl_draw(
            self._model.handle, address(self._row), address(self._head), ctypes.byref(sampling),
            address(offered), result,
        )  # fmt: skip
        uniforms.skip(result[1])
        return result[0]

    def _top(self, k: int) -> tuple[Ints, Floats]:
        ids, log_probs = np.empty(k, np.int64), np.empty(k, np.float32)
        self._model.library.txl_top(
            self._model.handle, address(self._row), address(self._head), k, address(ids),
            address(log_probs),
        )  # fmt: skip
        return ids, log_probs


def _cluster(model: OpenModel, widths: list[int], index: int, hidden: Floats) -> Floats:
    hidden = np.ascontiguousarray(hidden)
    log_probs = np.empty((len(hidden), widths[index]), np.float32)
    model.library.txl_cluster(
        model.handle, address(hidden), len(hidden), index, address(log_probs), widths[index]
    )
    return log_probs
