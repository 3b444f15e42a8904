"""ONNX Runtime on the CPU: body.onnx, and then only the vocabulary's clusters that are needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.head import Head
from txl_export.backends.ort.session import open_session, runtime
from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, TOKEN_TYPES
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.memory import Floats, Ints, copy_row, from_rings, write_row, zero_rings

_WORTH_WAKING_THREADS = 2**18  # weights in a cluster
_SMALLEST_GROWTH = 64
_STEPS_BEFORE_SHRINKING = 8
_MOST_VACANT = 1 / 8  # of a bank that isn't stepping


class OrtBackend(Backend):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self.contract, self.device = bundle.contract, cpu_device(threads)
        if self.contract.precision == "bf16":
            self.device += ", bf16 values with fp32 arithmetic"
        self.session = open_session(bundle.path(files.BODY), threads)
        self.pool = _OrtPool(self.contract, self.session, _OrtHead(bundle, threads))


class _OrtHead(Head):
    def __init__(self, bundle: Bundle, threads: int) -> None:
        super().__init__(bundle.contract)
        self._sessions = []
        for index, ids in enumerate(self.clusters if bundle.contract.output == "log_probs" else ()):
            large = len(ids) * bundle.contract.config.width_of(index) > _WORTH_WAKING_THREADS
            graph = bundle.path(files.cluster(index))
            self._sessions.append(open_session(graph, threads if large else 1))

    def cluster(self, index: int, vectors: Floats) -> Floats:
        return self._sessions[index].run(["log_probs"], {"hidden": vectors})[0]


class _OrtPool(Pool):
    """A slot lies in a row of the bank that it last stepped in, or in a bank of its own.

    So a change of batch copies only the rows that changed.
    """

    def __init__(self, contract: Contract, session: Any, head: Head) -> None:
        super().__init__(contract)
        self._session, self.head = session, head
        self._banks: dict[int, _Bank] = {}
        self._thinned: set[_Bank] = set()

    def _put(self, index: int, memory: Memory) -> None:
        bank = self._banks[index] = self._own_bank(memory.seen)
        write_row(self.contract, bank.rings, 0, memory)
        bank.occupants[0], bank.seen[0] = index, memory.seen

    def _get(self, index: int, seen: int) -> Memory:
        bank = self._banks[index]
        return from_rings(self.contract, bank.rings, bank.occupants.index(index), seen)

    def _copy(self, source: int, target: int, seen: int) -> None:
        old, new = self._banks[source], self._own_bank(seen)
        new.copy_in(target, old, old.occupants.index(source))
        self._banks[target] = new

    def _drop(self, index: int) -> None:
        if bank := self._banks.pop(index, None):
            self._vacate(bank, index)

    def _rewind(self, index: int, seen: int) -> None:
        bank = self._banks[index]
        bank.seen[bank.occupants.index(index)] = seen

    def _step(self, step: Step) -> Prediction:
        bank = self._gather(step)
        segment, lengths, types = step.segment, step.lengths, step.token_types
        rows = None if bank.occupants == step.slots else [*map(bank.occupants.index, step.slots)]
        if rows is not None:
            count = len(bank.occupants)
            segment, lengths = _spread(segment, rows, count), _spread(lengths, rows, count)
            types = None if types is None else _spread(types, rows, count)
        hidden = bank.run(self._session, segment, lengths, types)
        vectors = (hidden if rows is None else hidden[rows]).reshape(-1, hidden.shape[-1])
        return Prediction(self.head, vectors, step.lengths, step.targets)

    def _gather(self, step: Step) -> _Bank:
        """One bank that holds all the step's slots. Idle rows cost time too, so under half may be."""
        count, length = len(step.slots), step.segment.shape[1]
        bank, present = Counter(map(self._banks.get, step.slots)).most_common(1)[0]
        assert bank is not None
        reusable = count <= len(bank.occupants) < 2 * count and 2 * present >= count
        oldest = max(step.seen)
        if reusable and len(bank.occupants) > present:
            oldest = max(oldest, int(bank.seen.max()))
        needed, allotted = self._capacity_for(oldest, length)
        # Resizing copies the memory, so a ring grows in proportion and shrinks with a delay.
        bank.oversized_steps = bank.oversized_steps + 1 if bank.capacity > 1.05 * allotted else 0
        if not reusable or bank.capacity < needed or bank.oversized_steps > _STEPS_BEFORE_SHRINKING:
            bank = _Bank(self.contract, count, allotted)
        for slot in step.slots:
            if self._banks[slot] is not bank:
                if None not in bank.occupants:
                    self._move_out(next(i for i in bank.occupants if i not in step.slots))
                self._move(slot, bank)
        if self._thinned:
            self._dissolve_all_but(bank)
        return bank

    def _move(self, slot: int, bank: _Bank) -> None:
        old = self._banks[slot]
        bank.copy_in(slot, old, old.occupants.index(slot))
        self._banks[slot] = bank
        self._vacate(old, slot)

    def _move_out(self, slot: int | None) -> None:
        if slot is not None:
            bank = self._banks[slot]
            self._move(slot, self._own_bank(int(bank.seen[bank.occupants.index(slot), 0])))

    def _vacate(self, bank: _Bank, slot: int) -> None:
        row = bank.occupants.index(slot)
        bank.occupants[row], bank.seen[row] = None, 0
        vacant, rows = bank.occupants.count(None), len(bank.occupants)
        if vacant == rows:
            self._thinned.discard(bank)
        elif vacant > _MOST_VACANT * rows:
            self._thinned.add(bank)

    def _dissolve_all_but(self, stepping: _Bank) -> None:
        """So that an idle stream doesn't keep the rows of its former neighbours alive."""
        if None not in stepping.occupants:
            self._thinned.discard(stepping)
        for bank in self._thinned - {stepping}:
            for slot in list(bank.occupants):
                self._move_out(slot)

    def _own_bank(self, seen: int) -> _Bank:
        _, allotted = self._capacity_for(seen, self.contract.config.segment_len)
        return _Bank(self.contract, 1, allotted)

    def _capacity_for(self, seen: int, length: int) -> tuple[int, int]:
        """Returns the least capacity that serves a segment now, and how much to allot.

        Attention reads all of a ring, so a young stream or a one-token step gains from a small ring.
        """
        contract = self.contract
        most = contract.capacity_for(length)
        needed = min(contract.remembered(seen) + length + 1, most)
        return needed, min(needed + max(_SMALLEST_GROWTH, needed // 4), most)


def _spread(values: NDArray[Any], rows: list[int], count: int) -> NDArray[Any]:
    """`count` rows, of which those that aren't stepping are zero."""
    spread = np.zeros((count, *values.shape[1:]), values.dtype)
    spread[rows] = values
    return spread


class _Bank:
    """Rings whose rows lie side by side, as the graph wants them, bound as input and output."""

    def __init__(self, contract: Contract, rows: int, capacity: int) -> None:
        self.contract, self.capacity = contract, capacity
        self.rings = zero_rings(contract, rows, capacity)
        self.occupants: list[int | None] = [None] * rows  # each row's slot
        self.seen = np.zeros((rows, 1), np.int64)
        self.oversized_steps = 0
        self._lengths, self._new_seen = np.empty_like(self.seen), np.empty_like(self.seen)
        self._segment: NDArray[Any] = np.empty(0)  # bound when its shape is known
        self._types: Ints = np.empty(0, np.int64)
        self._binding: Any = None

    def copy_in(self, slot: int, source: _Bank, source_row: int) -> None:
        """The slot gets a vacant row only once it is filled, in case the copy is interrupted."""
        row, seen = self.occupants.index(None), int(source.seen[source_row, 0])
        if self._binding is not None:  # masked states still meet the products, so no NaN may stay
            for ring in self.rings:
                ring[row] = 0
        copy_row(self.contract, source.rings, source_row, self.rings, row, seen)
        self.occupants[row], self.seen[row] = slot, seen

    def run(
        self, session: Any, segment: NDArray[Any], lengths: Ints, token_types: Ints | None
    ) -> Floats:
        binding = self._binding = self._binding or self._bind(session)
        if self._segment.shape != segment.shape:
            self._segment = np.empty_like(segment)
            _bind_array(binding.bind_input, self.contract.input, self._segment)
            if self.contract.config.token_types:
                self._types = np.empty(segment.shape[:2], np.int64)
                _bind_array(binding.bind_input, TOKEN_TYPES, self._types)
        if self._types.size:
            self._types[:] = 0 if token_types is None else token_types
        self._segment[:], self._lengths[:, 0] = segment, lengths
        values = np.empty((*segment.shape[:2], self.contract.hidden_width), np.float32)
        _bind_array(binding.bind_output, "hidden", values)
        session.run_with_iobinding(binding)
        self.seen[:] = self._new_seen
        return values

    def _bind(self, session: Any) -> Any:
        binding = session.io_binding()
        onnx_type, wrap = DTYPES[self.contract.memory_dtype].onnx, runtime().OrtValue
        for name, ring in zip(self.contract.memory_names, self.rings, strict=True):
            value = wrap.ortvalue_from_numpy_with_onnx_type(ring, onnx_type)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(NEW + name, value)
        _bind_array(binding.bind_input, LENGTHS, self._lengths)
        _bind_array(binding.bind_input, SEEN, self.seen)
        _bind_array(binding.bind_output, NEW + SEEN, self._new_seen)
        return binding


def _bind_array(bind: Callable[..., None], name: str, array: NDArray[Any]) -> None:
    """The runtime uses the array where it lies, so the caller must keep it alive."""
    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
