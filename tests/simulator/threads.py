"""Runs a launch. A register is an array with a lane for every thread of every block."""

import math

import numpy as np

from tests.simulator.instructions import TYPES
from tests.simulator.memory import Fault, GlobalTraffic, SharedMemory

WARP = 32
_LANES_AT_ONCE = 2**15
_MOST_STEPS = 5_000_000


def launch(entry, grid, shared_bytes, arguments, memory):
    """Runs all blocks, in a scrambled order, since a GPU promises none."""
    blocks = np.random.default_rng(0).permutation(math.prod(grid))
    traffic, step = GlobalTraffic(memory), _LANES_AT_ONCE // entry.threads
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            Threads(
                entry, grid, blocks[first : first + step], shared_bytes, arguments, traffic
            ).run()
    traffic.check_races()


class Threads:
    def __init__(self, entry, grid, blocks, shared_bytes, arguments, traffic):
        self.entry, self.traffic, self.count = entry, traffic, len(blocks) * entry.threads
        self.all_lanes = np.arange(self.count)
        self.block, thread = np.divmod(self.all_lanes, entry.threads)
        self.block_id, self.warp = blocks[self.block], (thread // WARP).astype(np.uint8)
        self.shared = SharedMemory(len(blocks), shared_bytes)
        self.barriers = np.zeros(len(blocks), np.int64)  # how many each block has passed
        self.commits = np.zeros(self.count, np.int64)  # each thread's groups of cp.async so far
        self.copies = []  # those that haven't landed
        self.active = None  # the lanes that execute the current instruction; None is all

        special = {"%tid.x": thread, "global_smem": 0}
        places = np.unravel_index(self.block_id, grid)
        for axis, place, size in zip("xyz", places, grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        self._registers = {name: np.full(self.count, v, np.uint32) for name, v in special.items()}
        for (name, size), value in zip(entry.parameters.items(), arguments, strict=True):
            self._registers[name] = np.full(self.count, value, f"u{size}")

    @property
    def lanes(self):
        return self.all_lanes if self.active is None else np.flatnonzero(self.active)

    def run(self):
        """Runs the threads that are furthest back first, so that those which branched meet again."""
        code, waiting = self.entry.code, {0: None}
        for _ in range(_MOST_STEPS):
            if not waiting:
                return
            at, live = self._next(waiting)
            instruction, self.active = code[at], live
            if instruction.guard:
                chosen = self.read(instruction.guard, "pred") ^ instruction.negated
                self.active = _compact(chosen if live is None else chosen & live)
            if instruction.run:
                self._execute(instruction)
                _join(waiting, at + 1, live)
                continue
            if instruction.opcode == "bra":
                _join(waiting, self.entry.labels[instruction.operands[0]], self.active)
            if self.active is not None:
                _join(waiting, at + 1, ~self.active if live is None else live & ~self.active)
        raise Fault(f"{self.entry.name} doesn't end")

    def _next(self, waiting):
        """Takes the earliest lanes that can go on. At a barrier, those are whole blocks."""
        for at in sorted(waiting):
            live, together = waiting[at], self.entry.code[at].together
            if live is None or together is None:
                return at, waiting.pop(at)
            size = WARP if together == "warp" else self.entry.threads
            ready = np.repeat(live.reshape(-1, size).all(axis=1), size)
            if ready.any():
                del waiting[at]
                _join(waiting, at, live & ~ready)
                return at, ready
        raise Fault(f"not all threads reach {self.entry.code[min(waiting)].text}")

    def _execute(self, instruction):
        if instruction.guard and self.active is not None and not self.active.any():
            return
        try:
            instruction.run(self, *instruction.operands)
        except Fault as fault:
            raise Fault(f"{fault}, in {self.entry.name}: {instruction.text}") from None

    def read(self, operand, kind):
        """Returns a register or a number as a PTX type. An unwritten register holds all ones."""
        dtype, bits = TYPES[kind], self._registers.get(operand)
        if bits is None:
            bits = self._registers[operand] = self._first_value(operand)
        if bits.itemsize != dtype.itemsize or kind == "pred":
            bits = bits.astype(bool if kind == "pred" else f"u{dtype.itemsize}", copy=False)
        return bits.view(dtype)

    def write(self, register, values):
        """Sets the active lanes. A value that is narrower than the register is extended."""
        old = self._registers.get(register)
        old = self._first_value(register) if old is None else old
        if values.itemsize < old.itemsize:
            values = values.astype(f"{'i' if values.dtype.kind == 'i' else 'u'}{old.itemsize}")
        values = values.view(old.dtype)
        assert values.shape == old.shape, f"{register} is narrower than its value"
        self._registers[register] = (
            values if self.active is None else np.where(self.active, values, old)
        )

    def _first_value(self, operand):
        if operand[0] == "%":
            bits = self.entry.register_bits.get(operand.rstrip("0123456789"))
            if bits is None:
                raise Fault(f"unknown register {operand}")
            return (
                np.ones(self.count, bool)
                if bits == 1
                else np.full(self.count, 2**bits - 1, f"u{bits // 8}")
            )
        number = (
            int(operand[2:], 16) if operand[:2] in ("0f", "0F") else int(operand.rstrip("U"), 0)
        )
        return np.full(self.count, number % 2**64, np.uint64)


def _compact(mask):
    return None if mask.all() else mask


def _join(waiting, at, mask):
    if mask is not None and not mask.any():
        return
    waiting[at] = _compact(waiting[at] | mask) if at in waiting else mask
