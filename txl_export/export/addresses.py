"""A step's place in the ring, worked out once for all layers."""

from dataclasses import dataclass

from txl_export.bundle.contract import LENGTHS, SEEN, TOKEN_TYPES, Contract
from txl_export.bundle.window import Window
from txl_export.export.symbol import BOOL, INT32, Symbol, Symbols, concat, where


@dataclass(frozen=True)
class Addresses:
    batch: Symbol
    length: Symbol
    slots: Symbol
    valid: Symbol  # [batch, length]: false for padding
    writes: Symbol  # ScatterND indices of each token's slot
    columns: Symbol  # [batch, heads, length, slots]: the position table's column for each pair
    other_type: Symbol | None  # [batch, 1, length, slots]: whether a pair's token types differ


def address(contract: Contract, inputs: Symbols, w: Symbols) -> Addresses:
    """Token p of a stream lies in slot p mod ring. Padding writes zeros to the slot after them."""
    config, segment, seen = contract.config, inputs[contract.input], inputs[SEEN]
    batch, length = segment.size(0), segment.size(1)
    slots = inputs[contract.memory_names[0]].size(2 if contract.memory == "kv" else 1)
    ring = slots.op("Squeeze") - 1
    # Looking the steps up makes a segment that would overrun the ring an error in the runtime.
    # Without the Reshape, ONNX Runtime turns that into a Slice, which reports nothing.
    t = w["steps"].op("Gather", length.op("Squeeze").arange().op("Reshape", [-1]), axis=0)
    valid = t < inputs[LENGTHS]
    start = seen % ring
    slot = (start + t) % ring

    key_slot = slots.op("Squeeze").to(INT32).arange()
    in_ring = key_slot < ring.to(INT32)

    def wrapped(steps: Symbol) -> Symbol:
        return where(steps < 0, steps + ring.to(INT32), steps)

    remembered = w["mem_len"] if config.zero_start else seen.op("Min", w["mem_len"])
    furthest = (remembered + t).op("Min", w["max_distance"]).to(INT32).unsqueeze(-1)
    distance = wrapped(slot.to(INT32).unsqueeze(-1) - key_slot)
    unseen = w["clamp"] + 1
    columns = where((distance <= furthest) & in_ring, distance.op("Min", w["clamp"]), unseen)

    # Each slot's place in the segment, [batch, slots], and whether it holds one of its tokens.
    place = wrapped(key_slot - start.to(INT32))
    in_segment = (place < inputs[LENGTHS].to(INT32)) & in_ring
    if config.bidirectional:
        ahead = place.unsqueeze(1) - t.to(INT32).unsqueeze(-1)
        later = in_segment.unsqueeze(1) & (ahead >= 1)
        columns = where(later, unseen + ahead.op("Min", Window.of(contract).ahead), columns)
    other_type = None
    if config.token_types:
        types = inputs[TOKEN_TYPES]
        found = types.op("GatherElements", where(in_segment, place, 0), axis=1)
        key_types = where(in_segment, found, 0).unsqueeze(1, 2)
        other_type = types.unsqueeze(1, 3).op("Equal", key_types, dtype=BOOL).op("Not")

    rows, written = batch.op("Squeeze").arange(), where(valid, slot, ring)
    if contract.memory == "kv":
        index = [rows.unsqueeze(1, 2), rows.like(range(config.n_heads)), written.unsqueeze(2)]
        index = [part.op("Expand", [batch, length, config.n_heads]) for part in index]
    else:
        index = [rows.unsqueeze(1).op("Expand", [batch, length]), written]
    writes = concat([part.unsqueeze(-1) for part in index], axis=-1)
    columns = columns.unsqueeze(1).op("Expand", [1, config.n_heads, 1, 1])
    return Addresses(batch, length, slots, valid, writes, columns, other_type)
