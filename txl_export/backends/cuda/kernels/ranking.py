"""Top-k and top-p without a sort.

Tokens rank by their gap below the likeliest, and then by index. A gap is never negative, so its
bits order as integers do, and a search on those bits finds the token at which a sum of weights,
taken in rank order, reaches a target. At a coldness of 0 each weight is 1, so the sum counts.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

from txl_export.backends.cuda.kernels.head import largest

WAYS = tl.constexpr(8)  # each pass over the values leaves an eighth of the range
FAR = tl.constexpr(1e30)  # the gap of a token that can't occur; finite, so that 0 * FAR is 0
BEYOND = tl.constexpr(0x7F000000)  # the bits of a gap greater than FAR


@triton.jit(do_not_specialize=["n", "top_k"])
def draw_ranked(log_probs, out, n, top_k, top_p, whole, coldness, uniform, BLOCK: tl.constexpr):
    """The index that `uniform` falls on, and what a token from elsewhere must reach to matter.

    `top_k` is 0 for off. If `whole` is 1, `top_p` is a share of 1 rather than of these values.
    """
    peak = largest(log_probs, n, BLOCK)
    values = log_probs, n, peak
    gap, index, bar = _widest(values, BLOCK), n, float("-inf")
    if (top_k > 0) & (top_k <= n):
        gap, index = _seek(values, 0.0, top_k.to(tl.float32), gap, BLOCK)
        bar = tl.load(log_probs + index)
    kept = _weight_up_to(values, coldness, gap, index, BLOCK)
    if top_p < 1:
        wanted = top_p * tl.where(whole > 0, tl.exp(-peak), kept)
        if wanted <= kept:
            cut_gap, cut = _seek(values, coldness, wanted, gap, BLOCK)
            gap, index = cut_gap, tl.where(cut_gap == gap, tl.minimum(cut, index), cut)
            kept = _weight_up_to(values, coldness, gap, index, BLOCK)
            bar = tl.where(top_k > 0, bar, tl.load(log_probs + index))
    drawn_gap, drawn = _seek(values, coldness, uniform * kept, gap, BLOCK)
    tl.store(out, tl.where(drawn_gap == gap, tl.minimum(drawn, index), drawn).to(tl.float32))
    tl.store(out + 1, bar)


@triton.jit(do_not_specialize=["n", "k"])
def take_top(log_probs, out, n, k, BLOCK: tl.constexpr):
    """The k likeliest, in no order, each as its index and then its value. k is at most n."""
    values = log_probs, n, largest(log_probs, n, BLOCK)
    gap, index = _seek(values, 0.0, k.to(tl.float32), _widest(values, BLOCK), BLOCK)
    taken = 0
    for first in range(0, n, BLOCK):
        j, bits, _ = _block(values, first, 0.0, BLOCK)
        chosen = (bits < gap) | ((bits == gap) & (j <= index))
        record = out + 2 * (taken + tl.cumsum(chosen.to(tl.int32), 0) - 1)
        tl.store(record, j.to(tl.float32), chosen)
        tl.store(record + 1, tl.load(log_probs + j, chosen, 0.0), chosen)
        taken += tl.sum(chosen.to(tl.int32), 0)


@triton.jit
def _seek(values, coldness, target, widest, BLOCK: tl.constexpr):
    """The gap's bits and the index of the token at which the sum reaches `target`.

    If rounding keeps the sum short of it, the answer is the last token whose gap is `widest`.
    """
    n = values[1]
    low, high = 0, tl.where(target <= 1, 0, widest)  # the likeliest token weighs 1
    while low < high:
        stride = (high - low) // WAYS + 1
        pivots = tl.minimum(low + stride * (tl.arange(0, WAYS) + 1) - 1, high)
        sums = tl.zeros([WAYS, BLOCK], tl.float32)
        for first in range(0, n, BLOCK):
            _, bits, weights = _block(values, first, coldness, BLOCK)
            sums += tl.where(bits[None, :] <= pivots[:, None], weights[None, :], 0.0)
        high = tl.min(tl.where(tl.sum(sums, 1) >= target, pivots, high), 0)
        low = tl.max(tl.where(pivots < high, pivots + 1, low), 0)

    found, last, before = n, 0, _weight_up_to(values, coldness, high, -1, BLOCK)
    for first in range(0, n, BLOCK):
        j, bits, weights = _block(values, first, coldness, BLOCK)
        tied = tl.where(bits == high, weights, 0.0)
        reached = (bits == high) & (before + tl.cumsum(tied, 0) >= target)
        found = tl.minimum(found, tl.min(tl.where(reached, j, n), 0))
        last = tl.maximum(last, tl.max(tl.where(bits == high, j, 0), 0))
        before += tl.sum(tied, 0)
    return high, tl.minimum(found, last)


@triton.jit
def _weight_up_to(values, coldness, gap, index, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, values[1], BLOCK):
        j, bits, weights = _block(values, first, coldness, BLOCK)
        sums += tl.where((bits < gap) | ((bits == gap) & (j <= index)), weights, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _widest(values, BLOCK: tl.constexpr):
    widest = tl.zeros([BLOCK], tl.int32)
    for first in range(0, values[1], BLOCK):
        _, bits, _weights = _block(values, first, 0.0, BLOCK)
        widest = tl.maximum(widest, tl.where(bits < BEYOND, bits, 0))
    return tl.max(widest, 0)


@triton.jit
def _block(values, first, coldness, BLOCK: tl.constexpr):
    """Indices, the bits of their gaps, and their weights."""
    log_probs, n, peak = values
    j = first + tl.arange(0, BLOCK)
    gaps = tl.minimum(tl.abs(peak - tl.load(log_probs + j, j < n, 0.0)), FAR)
    return j, tl.where(j < n, gaps.to(tl.int32, bitcast=True), BEYOND), tl.exp(-gaps * coldness)
