"""The pool of memories on ONNX Runtime's GPU. A change of batch copies only the rows that changed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.ort.clusters import ClusterSessions
from txl_export.backends.ort.device import Device, DeviceArray
from txl_export.backends.ort.device_head import DeviceHead, DevicePrediction
from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, TOKEN_TYPES
from txl_export.bundle.memory import from_rings, to_rings
from txl_export.errors import InputError


class DevicePool(Pool):
    """The last step's slots lie side by side in rings. Each other slot is parked in its own block.

    A parked block never changes, so forks share one, and so do all fresh streams.
    """

    def __init__(
        self, contract: Contract, session: Any, clusters: ClusterSessions, *, in_place: bool, max_batch: int
    ) -> None:  # fmt: skip
        super().__init__(contract)
        self._session, self._clusters, self._in_place = session, clusters, in_place
        self._device, self._max_batch = Device(), max_batch
        self._parked: dict[int, DeviceArray] = {}
        self._rows: dict[int, int] = {}
        self._rings: list[DeviceArray] = []
        self._new_rings = self._rings
        self._zeros = self._upload(Memory.fresh(contract))

    def _put(self, index: int, memory: Memory) -> None:
        self._parked[index] = self._upload(memory) if memory.seen else self._zeros

    def _get(self, index: int, seen: int) -> Memory:
        block = self._device.download(self._block_of(index))
        return from_rings(self.contract, list(block[:, None]), 0, seen)

    def _copy(self, source: int, target: int, seen: int) -> None:
        self._parked[target] = self._block_of(source)

    def _drop(self, index: int) -> None:
        self._parked.pop(index, None)
        self._rows.pop(index, None)

    def _check_room(self, slots: int, states: int) -> None:
        """The device says so itself when it is full."""

    def _step(self, step: Step) -> Prediction:
        contract, (batch, length) = self.contract, step.segment.shape[:2]
        if batch > self._max_batch:
            raise InputError(
                f"this provider takes up to {self._max_batch} streams in a step, not {batch}; "
                "use fewer, or --backend onnxruntime-cuda"
            )
        rows = self._seat(step.slots)
        order = np.argsort(rows)
        given: dict[str, NDArray[Any]] = {
            contract.input: step.segment,
            LENGTHS: step.lengths[:, None],
            SEEN: np.array(step.seen, np.int64)[:, None],
        }
        if contract.config.token_types:
            types = step.token_types
            given[TOKEN_TYPES] = np.zeros((batch, length), np.int64) if types is None else types
        inputs: dict[str, Any] = {n: np.ascontiguousarray(a[order]) for n, a in given.items()}
        outputs = {}
        for name, old, new in zip(contract.memory_names, self._rings, self._new_rings, strict=True):
            inputs[name], outputs[NEW + name] = old.rows(0, batch), new.rows(0, batch)
        hidden = self._device.compute(self._session, inputs, "hidden", outputs)
        self._rings, self._new_rings = self._new_rings, self._rings
        states = hidden.reshape(batch * length, contract.hidden_width)
        head = DeviceHead(contract, self._device, self._clusters, states)
        positions = np.array(rows, np.int64)[:, None] * length + np.arange(length)
        return DevicePrediction(head, positions, step.lengths, step.targets)

    def _seat(self, slots: list[int]) -> list[int]:
        """Give the slots the first rows, in any order. One that has such a row stays in it."""
        batch, wanted = len(slots), set(slots)
        grows = not self._rings or batch > self._rings[0].shape[0]
        for index, row in list(self._rows.items()):
            if grows or index not in wanted or row >= batch:
                self._parked[index] = self._block_of(index)
                del self._rows[index]
        if grows:
            self._rings = self._new_rings = []  # the old ones go first, to make room
            rings = self._empty_rings(batch)
            self._rings, self._new_rings = (
                rings,
                rings if self._in_place else self._empty_rings(batch),
            )
        vacant = sorted(set(range(batch)) - set(self._rows.values()))
        for index, row in zip((i for i in slots if i not in self._rows), vacant, strict=True):
            for number, ring in enumerate(self._rings):
                self._device.copy(
                    self._parked[index].rows(number, number + 1), ring.rows(row, row + 1)
                )
            self._rows[index] = row
            del self._parked[index]
        return [self._rows[index] for index in slots]

    def _block_of(self, index: int) -> DeviceArray:
        if index in self._parked:
            return self._parked[index]
        block, row = self._empty(len(self._rings)), self._rows[index]
        for number, ring in enumerate(self._rings):
            self._device.copy(ring.rows(row, row + 1), block.rows(number, number + 1))
        return block

    def _upload(self, memory: Memory) -> DeviceArray:
        block = self._empty(len(memory.tensors))
        rings = to_rings(self.contract, [memory], self.contract.capacity)
        self._device.copy(np.concatenate(rings), block)
        return block

    def _empty_rings(self, batch: int) -> list[DeviceArray]:
        return [self._empty(1 << (batch - 1).bit_length()) for _ in self.contract.memory_names]

    def _empty(self, rows: int) -> DeviceArray:
        shape = self.contract.memory_shape(self.contract.capacity)
        return self._device.empty((rows, *shape), self.contract.memory_dtype)
