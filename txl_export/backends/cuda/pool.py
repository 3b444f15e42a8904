"""A pool whose memories never leave the GPU. A step uploads its ids and replays one CUDA graph."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from txl_export.backends.cuda.compiler import KernelSpec
from txl_export.backends.cuda.device import ALIGNMENT, Buffer, Device, Work, aligned
from txl_export.backends.cuda.head import DeviceVectors
from txl_export.backends.cuda.weights import Rows, padded
from txl_export.backends.head import Head
from txl_export.backends.pool import Pool, Slot, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.contract import BATCH, LENGTH, SEEN, TensorSpec
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.memory import Floats, Ints, from_rings, to_rings
from txl_export.errors import InputError

HIDDEN, SLOTS, TARGETS = "hidden", "slots", "targets"


def bytes_of(spec: TensorSpec, batch: int, length: int) -> int:
    return math.prod(spec.sized(batch, length)) * DTYPES[spec.dtype].itemsize


def step_inputs(contract: Contract, *, slots: bool) -> list[TensorSpec]:
    """Returns all that the host sends for one step."""
    sent = [spec for spec in contract.inputs if spec.name not in contract.memory_names]
    return sent + [TensorSpec(SLOTS, "int64", (BATCH, 1))] * slots


def hidden_output(contract: Contract) -> TensorSpec:
    return TensorSpec(HIDDEN, "float32", (BATCH, LENGTH, padded(contract.hidden_width)))


def remember_spec(contract: Contract, capacity: int, states: str, slots: bool) -> KernelSpec:
    shape = (1, *contract.memory_shape(capacity))[-3:]
    types = {"states": states, "rings": contract.memory_dtype, "slots": "int64" if slots else None}
    return KernelSpec.of("attention.remember", SHAPE=shape, unaligned=["pitch"], **types)


class Rings:
    """Every stream's memories in one allocation, [memories, rows, ...], which grows as they come.

    Each of the pool's slots has a row, and moves only for layers that want a batch side by side.
    """

    def __init__(
        self, device: Device, contract: Contract, capacity: int, first: int, most: int | None = None
    ) -> None:
        self._device, self.contract, self.capacity, self._most = device, contract, capacity, most
        self._shape = contract.memory_shape(capacity)
        self.row_bytes = math.prod(self._shape) * DTYPES[contract.memory_dtype].itemsize
        self.row_of: dict[int, int] = {}
        self.n_rows = 0
        self.buffers: list[Buffer] = []  # one for each memory; a new list whenever they move
        self._resize(min(first, most or first))

    def put(self, slot: int, memory: Memory) -> None:
        targets = self._at(self._give_row(slot))
        rings = to_rings(self.contract, [memory], self.capacity) if memory.seen else None
        for index, target in enumerate(targets):
            self._device.upload(target, rings[index]) if rings else self._device.zero(target)

    def get(self, slot: int, seen: int) -> Memory:
        dtype = DTYPES[self.contract.memory_dtype].numpy
        rings = self._device.download(dtype, *self._at(self.row_of[slot]))
        return from_rings(self.contract, list(rings.reshape(-1, 1, *self._shape)), 0, seen)

    def copy(self, source: int, target: int) -> None:
        self._copy_row(self._give_row(target), self.row_of[source])

    def gather(self, slots: Sequence[int], front: int) -> None:
        """Brings slots into the first `front` rows. One that is there already stays."""
        if outside := [slot for slot in slots if self.row_of[slot] >= front]:
            wanted, slot_in = set(slots), {row: slot for slot, row in self.row_of.items()}
            rows = [row for row in range(front) if slot_in.get(row) not in wanted]
            for slot, row in zip(outside, sorted(rows, key=slot_in.__contains__), strict=False):
                if row in slot_in:
                    self._move(slot_in[row], self._free_row())
                self._move(slot, row)

    def remember(self, states: Rows, batch: int, length: int, step: Mapping[str, Buffer]) -> None:
        """Writes a step's states, one memory's after another, for layers that only read the rings."""
        spec = remember_spec(self.contract, self.capacity, states.dtype, SLOTS in step)
        rings, grid = self.buffers[0], (length, batch, len(self.buffers))
        sizes = {"pitch": states.pitch, "lines": aligned(rings.n_bytes) // ALIGNMENT}
        kernel = self._device.kernel(spec)
        self._device.launch(kernel, grid, states=states, rings=rings, **sizes, **step)

    def _give_row(self, slot: int) -> int:
        self.row_of[slot] = self._free_row()
        return self.row_of[slot]

    def _free_row(self) -> int:
        if len(self.row_of) == self.n_rows:
            if self.n_rows == self._most:
                raise InputError(
                    f"this engine holds up to {self._most:,} streams; "
                    "end some, or build it with a greater --max-streams"
                )
            more = self.n_rows + max(4, self.n_rows // 2)
            self._resize(min(more, self._most or more))
        return min(set(range(self.n_rows)) - set(self.row_of.values()))

    def _move(self, slot: int, row: int) -> None:
        self._copy_row(row, self.row_of[slot])
        self.row_of[slot] = row

    def _copy_row(self, target: int, source: int) -> None:
        for to, buffer in zip(self._at(target), self._at(source), strict=True):
            self._device.copy(to, buffer)

    def _at(self, row: int) -> list[Buffer]:
        return [buffer.part(row * self.row_bytes, self.row_bytes) for buffer in self.buffers]

    def _resize(self, n_rows: int) -> None:
        n_bytes, count = n_rows * self.row_bytes, len(self.contract.memory_names)
        block = self._device.allocate(count * aligned(n_bytes))
        buffers = [block.part(i * aligned(n_bytes), n_bytes) for i in range(count)]
        for new, old in zip(buffers, self.buffers, strict=False):
            self._device.copy(new, old)
        self.n_rows, self.buffers = n_rows, buffers


class DevicePool(Pool, ABC):
    """A subclass sets these attributes, and supplies the layers through `prepare`."""

    head: Head
    rings: Rings
    _max_batch: int  # a larger step takes several passes
    inputs: list[TensorSpec]  # without SLOTS among them, row b of a batch is row b of the rings
    results: list[TensorSpec]  # the first is what the head reads
    norm: Buffer | None = None  # one that the layers leave to the head

    def __init__(self, contract: Contract, device: Device) -> None:
        super().__init__(contract)
        self.device = device
        self._graphs: dict[tuple[int, int], _StepGraph] = {}
        self._bound: list[Buffer] = []

    @abstractmethod
    def prepare(self, batch: int, length: int, tensors: Mapping[str, Buffer]) -> Work:
        """Returns what queues one step. `tensors` has the inputs, and room for the results."""

    @property
    def state_bytes(self) -> int:
        return 8 + len(self.rings.buffers) * self.rings.row_bytes

    @property
    def device_seconds(self) -> float | None:  # type: ignore[override]
        with self.device.in_use():
            return self.device.timed_seconds() if self._graphs else None

    def peek(self, slot: Slot, segment: Ints, lengths: Ints, targets: Ints) -> Floats:
        losses = np.empty(targets.shape, np.float32)
        for rows in self._passes(len(segment)):
            forks = [self.fork(slot) for _ in lengths[rows]]
            losses[rows] = self.step(forks, segment[rows], lengths[rows], targets[rows]).nll()
            del forks
        return losses

    def _check_room(self, slots: int, states: int) -> None:
        """The host holds none of it, and the device refuses when its own memory runs out."""

    def _put(self, index: int, memory: Memory) -> None:
        with self.device.in_use():
            self.rings.put(index, memory)

    def _get(self, index: int, seen: int) -> Memory:
        with self.device.in_use():
            return self.rings.get(index, seen)

    def _copy(self, source: int, target: int, seen: int) -> None:
        with self.device.in_use():
            self.rings.copy(source, target)

    def _drop(self, index: int) -> None:
        self.rings.row_of.pop(index, None)

    def _step(self, step: Step) -> Prediction:
        device, length, passes = self.device, step.segment.shape[1], self._passes(len(step.slots))
        sizes = self.contract.config.segment_len, self.contract.max_segment_len
        padded_length = min(n for n in (1 << (length - 1).bit_length(), *sizes) if n >= length)
        batches = [min(_padded_batch(len(step.slots[rows])), self._max_batch) for rows in passes]
        sent = self.rings.contract.feed(step.segment, step.lengths, step.token_types)
        sent |= {SEEN: np.array(step.seen)[:, None]}
        sent |= {} if step.targets is None else {TARGETS: step.targets}
        places, any_rows = np.empty(len(step.slots), np.int64), self.inputs[-1].name == SLOTS
        with device.in_use(), device.timed():
            # The next step overwrites the graph's own buffers, so the prediction gets copies.
            results = [
                device.borrow(bytes_of(s, sum(batches), padded_length)) for s in self.results
            ]
            for rows, batch in zip(passes, batches, strict=True):
                if not any_rows:
                    self.rings.gather(step.slots[rows], batch)
                homes = np.array([self.rings.row_of[slot] for slot in step.slots[rows]])
                order = np.arange(len(homes)) if any_rows else homes
                values = {name: array[rows] for name, array in sent.items()}
                values[SLOTS] = homes[:, None]
                outputs = self._graph(batch, padded_length).run(values, order)
                for result, own in zip(results, outputs, strict=True):
                    device.copy(result.part(own.n_bytes // batch * rows.start), own)
                places[rows] = rows.start + order
        tokens = (places[:, None] * padded_length + np.arange(length)).ravel()

        vectors = []
        for spec, buffer in zip(self.results, results, strict=True):
            is_hidden = spec == hidden_output(self.contract)
            width = self.contract.hidden_width if is_hidden else math.prod(spec.sized(1, 1))
            found = Rows(buffer, sum(batches) * padded_length, width, is_padded=is_hidden)
            vectors.append(DeviceVectors.of(device, found, self.norm)[tokens])
        return self._predict(step, *vectors)

    def _predict(self, step: Step, *results: DeviceVectors) -> Prediction:
        return Prediction(self.head, results[0], step.lengths, step.targets)

    def _passes(self, count: int) -> list[slice]:
        return [slice(first, first + self._max_batch) for first in range(0, count, self._max_batch)]

    def _graph(self, batch: int, length: int) -> _StepGraph:
        if self._bound is not self.rings.buffers:  # the pool has grown, and graphs hold addresses
            self._graphs, self._bound = {}, self.rings.buffers
        if (batch, length) not in self._graphs:
            self._graphs[batch, length] = _StepGraph(self, batch, length)
        return self._graphs[batch, length]


def _padded_batch(rows: int) -> int:
    """Returns 1, 2, 4, 8, 16, 24, 32, 48, 64 and so on: few graphs, and little padding."""
    size = 1 << (rows - 1).bit_length()
    return size * 3 // 4 if size > 16 and rows <= size * 3 // 4 else size


class _StepGraph:
    """The buffers and the CUDA graph of one padded shape. Rows that nobody fills have length 0."""

    def __init__(self, pool: DevicePool, batch: int, length: int) -> None:
        self._device = device = pool.device
        sizes = [bytes_of(spec, batch, length) for spec in pool.inputs]
        starts = np.cumsum([0, *map(aligned, sizes[:-1])]).tolist()
        self._staged = np.zeros(starts[-1] + sizes[-1], np.uint8)  # so that one copy takes them all
        self._sent = device.allocate(len(self._staged))
        tensors = {s.name: device.allocate(bytes_of(s, batch, length)) for s in pool.results}
        self._results, self._host = list(tensors.values()), {}
        for spec, start, size in zip(pool.inputs, starts, sizes, strict=True):
            raw = self._staged[start : start + size]
            self._host[spec.name] = raw.view(spec.dtype).reshape(spec.sized(batch, length))
            tensors[spec.name] = self._sent.part(start, size)
        self._enqueue = pool.prepare(batch, length, tensors)
        self._replay: Work | None = None

    def run(self, values: Mapping[str, Any], rows: Ints) -> list[Buffer]:
        self._staged[:] = 0
        for name in self._host.keys() & values.keys():
            places: Any = rows, *map(slice, values[name].shape[1:])
            self._host[name][places] = values[name]
        self._device.upload(self._sent, self._staged)
        (self._replay or self._enqueue)()
        if self._replay is None:  # a shape's first run does work that can't be captured
            self._replay = self._device.capture(self._enqueue)
        return self._results
