"""ONNX Runtime on the CPU. A change of batch copies only the rows that changed."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.head import Head
from txl_export.backends.ort.bank import Bank
from txl_export.backends.ort.clusters import ClusterSessions
from txl_export.backends.ort.session import open_session
from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import DensePrediction, HiddenPrediction, Prediction
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import from_rings, write_row
from txl_export.errors import UnavailableError

_SMALLEST_GROWTH = 64
_STEPS_BEFORE_SHRINKING = 8
_MOST_VACANT = 1 / 8  # of a bank that isn't stepping


class OrtBackend(Backend):
    """Runs body.onnx, and then only those clusters of the vocabulary that are needed.

    With `whole`, it runs model.onnx instead, as any other host of the bundle would.
    """

    def __init__(self, bundle: Bundle, threads: int, *, whole: bool = False) -> None:
        self.contract, self.whole = bundle.contract, whole
        self.name = "onnxruntime-whole" if whole else "onnxruntime"
        self.device = cpu_device(threads)
        if self.contract.precision == "bf16":
            if whole:
                raise UnavailableError(
                    "ONNX Runtime has no bf16 products on a CPU, so it can't run this model.onnx; "
                    "use --backend onnxruntime, or a GPU"
                )
            self.device += ", bf16 values with fp32 arithmetic"
        self.session = open_session(bundle.path(files.MODEL if whole else files.BODY), threads)
        head = Head(self.contract, ClusterSessions(bundle, threads))
        self.pool = _OrtPool(self.contract, self.session, head, whole)

    @property
    def gives_hidden(self) -> bool:
        return not self.whole or super().gives_hidden


class _OrtPool(Pool):
    """A slot lies in a row of the bank that it last stepped in, or in a bank of its own."""

    def __init__(self, contract: Contract, session: Any, head: Head, whole: bool) -> None:
        super().__init__(contract)
        self._session, self._head, self._whole = session, head, whole
        self._banks: dict[int, Bank] = {}
        self._thinned: set[Bank] = set()

    def _put(self, index: int, memory: Memory) -> None:
        bank = self._banks[index] = self._own_bank(memory.seen)
        write_row(self.contract, bank.rings, bank.admit(index, memory.seen), memory)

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

    def _step(self, step: Step) -> Prediction:
        bank = self._gather(step)
        segment, lengths, types = step.segment, step.lengths, step.token_types
        rows = None if bank.occupants == step.slots else [*map(bank.occupants.index, step.slots)]
        if rows is not None:
            count = len(bank.occupants)
            segment, lengths = _spread(segment, rows, count), _spread(lengths, rows, count)
            types = None if types is None else _spread(types, rows, count)
        output = self.contract.output if self._whole else "hidden"
        width = self.contract.output_width if self._whole else self.contract.hidden_width
        values = bank.run(self._session, output, width, segment, lengths, types)
        values = values if rows is None else values[rows]
        if output == "log_probs":
            return DensePrediction(values, step.lengths, step.targets)
        return HiddenPrediction(self._head, values, step.lengths, step.targets)

    def _gather(self, step: Step) -> Bank:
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
            bank = Bank(self.contract, count, allotted)
        for slot in step.slots:
            if self._banks[slot] is not bank:
                if None not in bank.occupants:
                    self._move_out(next(i for i in bank.occupants if i not in step.slots))
                self._move(slot, bank)
        if self._thinned:
            self._dissolve_all_but(bank)
        return bank

    def _move(self, slot: int, bank: Bank) -> None:
        old = self._banks[slot]
        bank.copy_in(slot, old, old.occupants.index(slot))
        self._banks[slot] = bank
        self._vacate(old, slot)

    def _move_out(self, slot: int | None) -> None:
        if slot is not None:
            bank = self._banks[slot]
            self._move(slot, self._own_bank(int(bank.seen[bank.occupants.index(slot), 0])))

    def _vacate(self, bank: Bank, slot: int) -> None:
        row = bank.occupants.index(slot)
        bank.occupants[row], bank.seen[row] = None, 0
        vacant, rows = bank.occupants.count(None), len(bank.occupants)
        if vacant == rows:
            self._thinned.discard(bank)
        elif vacant > _MOST_VACANT * rows:
            self._thinned.add(bank)

    def _dissolve_all_but(self, stepping: Bank) -> None:
        """So that an idle stream doesn't keep the rows of its former neighbours alive."""
        if None not in stepping.occupants:
            self._thinned.discard(stepping)
        for bank in self._thinned - {stepping}:
            for slot in list(bank.occupants):
                self._move_out(slot)

    def _own_bank(self, seen: int) -> Bank:
        return Bank(self.contract, 1, self._capacity_for(seen, self.contract.config.segment_len)[1])

    def _capacity_for(self, seen: int, length: int) -> tuple[int, int]:
        """The fewest slots that serve a segment now, and how many to allot.

        Attention reads every slot, so a young stream or a one-token step gains from a small ring.
        """
        contract = self.contract
        if self._whole:
            return contract.capacity, contract.capacity
        most = contract.capacity_for(length)
        needed = min(contract.remembered(seen) + length + 1, most)
        return needed, min(needed + max(_SMALLEST_GROWTH, needed // 4), most)


def _spread(values: NDArray[Any], rows: list[int], count: int) -> NDArray[Any]:
    """`count` rows, of which those that aren't stepping are zero."""
    spread = np.zeros((count, *values.shape[1:]), values.dtype)
    spread[rows] = values
    return spread
