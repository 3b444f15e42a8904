"""A pool whose memories never leave the GPU. A step uploads its ids and replays one CUDA graph."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Device, Span, Work, aligned, bytes_of
from txl_export.backends.cuda.prediction import DevicePrediction
from txl_export.backends.cuda.rings import Rings
from txl_export.backends.pool import Pool, Slot, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.contract import LENGTHS, SEEN, TOKEN_TYPES
from txl_export.bundle.memory import Floats, Ints
from txl_export.tensorrt.manifest import HIDDEN, SLOTS, TARGETS, hidden_output, step_inputs

_MAX_ELEMENTS = 2**31 - 256  # in one ring; kernels take the distance between rings as an int32


class Body(ABC):
    """A model's layers, from ids to hidden states, over rings that the pool owns."""

    first_seats = 8
    full_remedy = "end some"

    def __init__(
        self, contract: Contract, head: DeviceHead | None, max_batch: int, *, side_by_side: bool
    ) -> None:
        self.contract, self._head = contract, head  # the contract has the precision of the rings
        self.max_batch = max_batch  # a larger step takes several passes
        self.side_by_side = side_by_side  # whether row b has to be in seat b, or is in `slots[b]`
        self.inputs = step_inputs(contract, slots=not side_by_side)
        self.results = [hidden_output(contract)]
        self.most_seats = _MAX_ELEMENTS // math.prod(contract.memory_shape(contract.capacity))

    @abstractmethod
    def prepare(self, batch: int, length: int, tensors: Mapping[str, Span], rings: Rings) -> Work:
        """What queues one step. `tensors` has the inputs, and room for the results."""

    def predict(self, results: Mapping[str, Span], vectors: Ints, step: Step) -> Prediction:
        """`vectors`, [rows, length], says where in the results each token's are."""
        assert self._head is not None
        return DevicePrediction(self._head, results[HIDDEN], vectors, step.lengths, step.targets)


class DevicePool(Pool):
    def __init__(self, contract: Contract, device: Device, body: Body) -> None:
        super().__init__(contract)
        self._device, self._body = device, body
        with device.turn():
            self._rings = Rings(
                device, body.contract, body.first_seats, body.most_seats, body.full_remedy
            )
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._bound = self._rings.spans

    @property
    def state_bytes(self) -> int:
        return self._body.contract.state_bytes

    def peek(self, slot: Slot, segment: Ints, lengths: Ints, targets: Ints) -> Floats:
        """No row reads what a step writes, so where rows can share a seat, one fork serves all."""
        losses, most = np.empty(targets.shape, np.float32), self._body.max_batch
        for rows in (slice(first, first + most) for first in range(0, len(segment), most)):
            count = len(lengths[rows])
            forks = [self.fork(slot) for _ in range(count if self._body.side_by_side else 1)]
            indices = [forks[row % len(forks)].index for row in range(count)]
            step = Step(indices, [slot.seen] * count, segment[rows], lengths[rows], targets[rows])
            with self._turn(), self._lock:
                losses[rows] = self._step(step).nll()
            del forks
        return losses

    def _check_room(self, slots: int, states: int) -> None:
        """The host holds none of it, and the device refuses when its own memory runs out."""

    def _put(self, index: int, memory: Memory) -> None:
        with self._device.turn():
            self._rings.put(index, memory)

    def _get(self, index: int, seen: int) -> Memory:
        with self._device.turn():
            return self._rings.get(index, seen)

    def _copy(self, source: int, target: int, seen: int) -> None:
        with self._device.turn():
            self._rings.copy(source, target)

    def _drop(self, index: int) -> None:
        self._rings.drop(index)

    def _step(self, step: Step) -> Prediction:
        device, most, length = self._device, self._body.max_batch, step.segment.shape[1]
        padded = length_bucket(self.contract, length)
        passes = [slice(first, first + most) for first in range(0, len(step.slots), most)]
        batches = [batch_bucket(len(step.slots[rows]), most) for rows in passes]
        places, self.device_seconds = np.empty(len(step.slots), np.int64), 0.0
        with device.turn():
            # The next step overwrites the graph's own buffers, so the prediction gets copies.
            results = {
                spec.name: device.borrow(bytes_of(spec, sum(batches), padded))
                for spec in self._body.results
            }
            for rows, batch in zip(passes, batches, strict=True):
                if self._body.side_by_side:
                    self._rings.gather(step.slots[rows], batch)
                bucket, seats = self._bucket(batch, padded), self._rings.seats_of(step.slots[rows])
                order = seats if self._body.side_by_side else list(range(len(seats)))
                bucket.fill(step, rows, order, seats)
                bucket.run(results, rows.start)
                places[rows] = np.add(order, rows.start)
                self.device_seconds += device.timed_seconds()
        return self._body.predict(results, places[:, None] * padded + np.arange(length), step)

    def _bucket(self, batch: int, length: int) -> _Bucket:
        if self._bound is not self._rings.spans:  # the pool has grown, and graphs hold addresses
            self._buckets, self._bound = {}, self._rings.spans
        if (batch, length) not in self._buckets:
            self._buckets[batch, length] = _Bucket(
                self._device, self._body, self._rings, batch, length
            )
        return self._buckets[batch, length]


def batch_bucket(rows: int, most: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64 and so on: few graphs, and little padding."""
    size = 1 << (rows - 1).bit_length()
    return min(size * 3 // 4 if size > 16 and rows <= size * 3 // 4 else size, most)


def length_bucket(contract: Contract, length: int) -> int:
    sizes = 1 << (length - 1).bit_length(), contract.config.segment_len, contract.max_segment_len
    return min(size for size in sizes if size >= length)


class _Bucket:
    """The buffers and the CUDA graph of one padded shape. Rows that nobody fills have length 0."""

    def __init__(self, device: Device, body: Body, rings: Rings, batch: int, length: int) -> None:
        self._device, self._batch, self._segment = device, batch, body.inputs[0].name
        sizes = [bytes_of(spec, batch, length) for spec in body.inputs]
        starts = np.cumsum([0, *map(aligned, sizes[:-1])]).tolist()
        self._staged = device.pinned(starts[-1] + sizes[-1])  # so that one copy takes them all
        self._sent = device.allocate(len(self._staged))
        self._results = {
            spec.name: device.allocate_for(spec, batch, length) for spec in body.results
        }
        self._host, tensors = {}, dict(self._results)
        for spec, start, size in zip(body.inputs, starts, sizes, strict=True):
            raw = self._staged[start : start + size]
            self._host[spec.name] = raw.view(spec.dtype).reshape(spec.sized(batch, length))
            tensors[spec.name] = self._sent.part(start, size)
        self._enqueue = body.prepare(batch, length, tensors, rings)
        self._replay: Work | None = None

    def fill(self, step: Step, rows: slice, order: list[int], seats: list[int]) -> None:
        host, length = self._host, step.segment.shape[1]
        self._staged[:] = 0
        host[LENGTHS][order, 0], host[SEEN][order, 0] = step.lengths[rows], step.seen[rows]
        if SLOTS in host:
            host[SLOTS][order, 0] = seats
        by_token = {
            self._segment: step.segment,
            TARGETS: step.targets,
            TOKEN_TYPES: step.token_types,
        }
        for name, values in by_token.items():
            if name in host and values is not None:
                host[name][order, :length] = values[rows]

    def run(self, results: Mapping[str, Span], first_row: int) -> None:
        device = self._device
        device.upload(self._sent, self._staged)
        device.timed(self._replay or self._enqueue)
        for name, own in self._results.items():
            device.copy(results[name].part(own.n_bytes // self._batch * first_row), own)
        device.wait()
        if self._replay is None:  # a shape's first run does work that can't be captured
            self._replay = device.capture(self._enqueue)
