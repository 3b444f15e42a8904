"""The memory update, for an engine whose attention only reads the rings."""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pitch"])
def remember(
    states, rings, lengths, seen, pitch,
    HEADS: tl.constexpr, D_HEAD: tl.constexpr, CAPACITY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (length, batch, memories), and row b is in slot b.

    `states` is [memories, batch, length, heads * d_head], and rings are `pitch` elements apart.
    """
    t, row, memory = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    c = tl.arange(0, BLOCK)
    real = c < tl.where(t < tl.load(lengths + row), HEADS * D_HEAD, 0)
    token = (memory * tl.num_programs(1) + row) * tl.num_programs(0) + t
    place = (tl.load(seen + row) + t) % (CAPACITY - 1)
    target = memory * pitch + ((row * HEADS + c // D_HEAD) * CAPACITY + place) * D_HEAD + c % D_HEAD
    tl.store(rings + target, tl.load(states + token * (HEADS * D_HEAD) + c, real), real)
