"""The vocabulary head: a cluster's logits, their normalizer, and a draw from them."""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_rows", "n_outputs", "pitch"])
def project(
    vectors, rows, table, scales, bias, out, n_rows, n_outputs, pitch,
    WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out[r, n] = vectors[rows[r]] . table[n] * scales[n] + bias[n], with `pitch` between rows.

    Integers are widened a tile at a time. Programs that share a tile of the table run together.
    """
    row_tiles = tl.cdiv(n_rows, BLOCK_M)
    r = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    n = (tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    source = (r if rows is None else tl.load(rows + r, r < n_rows, 0)).to(tl.int64)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inside = (k < WIDTH)[None, :]
        x = tl.load(
            vectors + (source * WIDTH)[:, None] + k[None, :], (r < n_rows)[:, None] & inside, 0.0
        )
        across = n if TRANSPOSED else n * WIDTH
        down = k.to(tl.int64) * n_outputs if TRANSPOSED else k
        places = across[:, None] + down[None, :]
        w = tl.load(table + places, (n < n_outputs)[:, None] & inside, 0)
        if scales is not None:
            w = w.to(tl.float16)
        sums = tl.dot(x.to(w.dtype), tl.trans(w), sums, input_precision="tf32x3")
    if scales is not None:
        sums *= tl.load(scales + n, n < n_outputs, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + n, n < n_outputs, 0.0).to(tl.float32)[None, :]
    stored = (r < n_rows)[:, None] & (n < n_outputs)[None, :]
    tl.store(out + (r.to(tl.int64) * pitch)[:, None] + n[None, :], sums, stored)


@triton.jit(do_not_specialize=["n", "n_picked"])
def summarize(logits, columns, out, n, n_picked, BLOCK: tl.constexpr):
    """For each row: its logsumexp, then `n_picked` of its logits from `columns[row]` on."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * n
    out += row * (1 + n_picked)
    peak = largest(logits, n, BLOCK)
    tl.store(out, peak + tl.log(_total(logits, n, peak, 1.0, BLOCK)))
    j = tl.arange(0, BLOCK)
    picked = tl.load(logits + tl.load(columns + row) + j, j < n_picked, 0.0)
    tl.store(out + 1 + j, picked, j < n_picked)


@triton.jit(do_not_specialize=["n"])
def draw(logits, out, n, coldness, uniform, BLOCK: tl.constexpr):
    """The peak, the sum of exp((logit - peak) * coldness), and the index that `uniform` falls on."""
    peak = largest(logits, n, BLOCK)
    total = _total(logits, n, peak, coldness, BLOCK)
    found, last, before = n, 0, 0.0
    for first in range(0, n, BLOCK):
        j = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(logits + j, j < n, float("-inf")) - peak) * coldness)
        passed = before + tl.cumsum(weights, 0) > uniform * total
        found = tl.minimum(found, tl.min(tl.where(passed & (weights > 0), j, n), 0))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, j, 0), 0))
        before += tl.sum(weights, 0)
    tl.store(out, peak)
    tl.store(out + 1, total)
    tl.store(out + 2, tl.minimum(found, last).to(tl.float32))  # rounding may pass the last weight


@triton.jit(do_not_specialize=["n"])
def shift(logits, out, n, by, BLOCK: tl.constexpr):
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + j, tl.load(logits + j, j < n, 0.0) + by, j < n)


@triton.jit
def largest(values, n, BLOCK: tl.constexpr):
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, n, BLOCK):
        j = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(values + j, j < n, float("-inf")))
    return tl.max(peaks, 0)


@triton.jit
def _total(values, n, peak, coldness, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, n, BLOCK):
        j = first + tl.arange(0, BLOCK)
        sums += tl.exp((tl.load(values + j, j < n, float("-inf")) - peak) * coldness)
    return tl.sum(sums, 0)
