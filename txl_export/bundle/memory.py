"""A stream's memory in time order, and its place in the graph's ring buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.contract import Contract
from txl_export.bundle.dtypes import DTYPES

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

MAX_SEEN = 2**62


@dataclass(frozen=True)
class Memory:
    """All that one stream remembers, independent of backend and capacity.

    `tensors` follows `Contract.memory_names`, oldest state first. In the hidden form they are the
    reference model's memories for one row, [remembered, d_model]; in the kv form they are
    [heads, remembered, d_head].
    """

    seen: int
    tensors: list[Floats]

    @classmethod
    def fresh(cls, contract: Contract) -> "Memory":
        zeros = np.broadcast_to(np.float32(0), contract.memory_shape(contract.remembered(0)))
        return cls(0, [zeros] * len(contract.memory_names))


def to_rings(contract: Contract, memories: Sequence[Memory], capacity: int) -> list[NDArray[Any]]:
    """The graph's memory inputs, one row for each memory."""
    rings = zero_rings(contract, len(memories), capacity)
    for row, memory in enumerate(memories):
        write_row(contract, rings, row, memory)
    return rings


def write_row(contract: Contract, rings: Sequence[NDArray[Any]], row: int, memory: Memory) -> None:
    """The row has to be zero."""
    count = contract.remembered(memory.seen)
    for places, states in _runs(memory.seen, count, rings[0].shape[-2]) if memory.seen else []:
        for ring, tensor in zip(rings, memory.tensors, strict=True):
            ring[row, ..., places, :] = tensor[..., states, :]


def from_rings(contract: Contract, rings: Sequence[NDArray[Any]], row: int, seen: int) -> Memory:
    """One row of the graph's memory outputs."""
    runs = _runs(seen, contract.remembered(seen), rings[0].shape[-2])
    joined = (
        np.concatenate([ring[row, ..., places, :] for places, _ in runs], axis=-2) for ring in rings
    )
    return Memory(seen, [tensor.astype(np.float32, copy=False) for tensor in joined])


def copy_row(
    contract: Contract,
    source: Sequence[NDArray[Any]],
    source_row: int,
    target: Sequence[NDArray[Any]],
    target_row: int,
    seen: int,
) -> None:
    """One memory into a zero row of rings that may have another capacity."""
    old_ring, new_ring = source[0].shape[-2] - 1, target[0].shape[-2] - 1
    token = seen - min(seen, contract.config.mem_len)
    while token < seen:
        old, new = token % old_ring, token % new_ring
        run = min(seen - token, old_ring - old, new_ring - new)
        for a, b in zip(source, target, strict=True):
            b[target_row, ..., new : new + run, :] = a[source_row, ..., old : old + run, :]
        token += run


def zero_rings(contract: Contract, batch: int, capacity: int) -> list[NDArray[Any]]:
    # One large block, because NumPy asks for huge pages for those.
    shape = (len(contract.memory_names), batch, *contract.memory_shape(capacity))
    return list(_aligned_zeros(shape, DTYPES[contract.memory_dtype].numpy))


def _runs(seen: int, count: int, capacity: int) -> list[tuple[slice, slice]]:
    """Where the last `count` states lie: token p is at index p mod (capacity - 1)."""
    ring = capacity - 1
    start = (seen - count) % ring
    first = min(count, ring - start)
    return [
        (slice(start, start + first), slice(0, first)),
        (slice(0, count - first), slice(first, count)),
    ]


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that start on a cache line, so that vector loads don't straddle two."""
    n_bytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
