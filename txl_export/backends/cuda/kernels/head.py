"""The adaptive softmax: every cluster's logits in one launch, and a batch's answers in another.

The head's parts are the tails' totals, the shortlist, and then each tail. Each part's columns are
divided among `splits` programs, and each of those leaves a summary for each row: its greatest
logit, and the sums of exp(logit - that) and of exp((logit - that) / temperature).

A request to sample is a row of floats: 1 / temperature, top-k, top-p, and then the uniforms, which
are used as `backends.sampling` uses them.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

from txl_export import limits
from txl_export.backends.cuda.kernels import VOCABULARY_SPLITS, linear
from txl_export.backends.cuda.kernels.linear import part, pointer, product

MAX_PARTS = tl.constexpr(1 << limits.MAX_CLUSTERS.bit_length())
MAX_SPLITS = tl.constexpr(VOCABULARY_SPLITS)
TOTALS, SHORTLIST = tl.constexpr(0), tl.constexpr(1)
NO_LOGIT = tl.constexpr(-1e30)  # finite, so that a split with no columns gives no NaN


@triton.jit
def cluster_logits(
    rows,
    norm,
    parts,
    targets,
    requests,
    summaries,
    logits,
    n_rows: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    first_part: tl.int32,
    n_parts: tl.int32,
    out_pitch: tl.int32,
    FLOAT: tl.constexpr,
    QUANTIZED: tl.constexpr,
    TILE: tl.constexpr,
):
    """Computes the parts from `first_part` on, on a grid of (row tiles, splits, parts).

    With `targets`, `logits` gets one logit for each row and part. With `requests` it gets them all, by
    id and then the totals. A tail that no row of the tile needs is skipped, where that is known.
    """
    first_row, split, splits = tl.program_id(0) * TILE.rows, tl.program_id(1), tl.num_programs(1)
    r, index = first_row + tl.arange(0, TILE.rows), first_part + tl.program_id(2)
    real, own = r < n_rows, logits + r.to(tl.int64) * out_pitch
    table, scales, bias, first_id, count, depth, offset = part(parts, index)
    span = tl.cdiv(tl.cdiv(count, TILE.columns), splits) * TILE.columns
    start = split * span
    end, needed = tl.minimum(start + span, count), index <= SHORTLIST

    if targets is not None:  # each is an id, and then the number of its cluster
        cluster = tl.load(targets + 2 * r + 1, real, 0).to(tl.int32)
        target = tl.load(targets + 2 * r, real, 0).to(tl.int32)
        column = tl.where(index == TOTALS, cluster - 1, target - first_id)
        needed |= tl.max((cluster + SHORTLIST == index).to(tl.int32), 0) > 0
        sharpness = tl.full([TILE.rows], 1.0, tl.float32)
    else:
        needed |= first_part == TOTALS  # the shortlist is still being computed
        row = first_row
        while (row < tl.minimum(first_row + TILE.rows, n_rows)) & (start < end) & ~needed:
            found = summaries + row * n_parts * splits * 3, logits + row.to(tl.int64) * out_pitch
            request = requests + row * request_size(n_parts)
            needed = _may_need(index, found, request, parts, n_parts, splits)
            row += 1
        sharpness = tl.load(requests + r * request_size(n_parts), real, 1.0)

    peak = tl.full([TILE.rows], NO_LOGIT, tl.float32)
    total, tempered = tl.zeros([TILE.rows], tl.float32), tl.zeros([TILE.rows], tl.float32)
    if needed & (start < end):
        x = linear.rows_of(rows, r, real, pitch) + offset
        standard = linear.statistics(x, real, norm, width, pitch)
        for first in range(start, end, TILE.columns):
            n = first + tl.arange(0, TILE.columns)
            kept, inside = tl.minimum(n, end - 1), (n < end)[None, :]
            if QUANTIZED and scales != 0:
                w, s = pointer(table, tl.int8), pointer(scales, tl.float32)
                y = product(x, real, depth, norm, standard, w, s, kept, depth, TILE.depth)
            else:
                floats = pointer(table, FLOAT)
                y = product(x, real, depth, norm, standard, floats, None, kept, depth, TILE.depth)
            y = tl.where(inside, y + tl.load(pointer(bias, tl.float32) + kept)[None, :], NO_LOGIT)
            if targets is not None:
                picked = tl.sum(tl.where(n[None, :] == column[:, None], y, 0.0), 1)
                here = (column >= first) & (column < tl.minimum(first + TILE.columns, end))
                tl.store(own + index, picked, real & here)
            else:
                tl.store(own[:, None] + first_id + n[None, :], y, real[:, None] & inside)
            new_peak = tl.maximum(peak, tl.max(y, 1))
            below, fallen = y - new_peak[:, None], peak - new_peak
            peak, total = new_peak, total * tl.exp(fallen) + tl.sum(tl.exp(below), 1)
            if requests is not None:
                added = tl.sum(tl.exp(below * sharpness[:, None]), 1)
                tempered = tempered * tl.exp(fallen * sharpness) + added
    record = summaries + ((r * n_parts + index) * splits + split) * 3
    tl.store(record, peak, real)
    tl.store(record + 1, total, real)
    tl.store(record + 2, tempered, real)


@triton.jit
def row_losses(targets, summaries, logits, losses, n_parts: tl.int32, splits: tl.int32):
    """Gives one row's loss in each program, from what `cluster_logits` left for its target."""
    row = tl.program_id(0)
    summaries, picked = summaries + row * n_parts * splits * 3, logits + row * n_parts
    cluster = tl.load(targets + 2 * row + 1)
    loss = normalizer(summaries, splits) - tl.load(picked + SHORTLIST + cluster)
    if cluster > 0:
        peak, log_total, _ = summary(summaries, SHORTLIST + cluster, splits, 1.0)
        loss += peak + log_total - tl.load(picked + TOTALS)
    tl.store(losses + row, loss)


@triton.jit
def request_size(n_parts):
    return 3 + 2 * (n_parts - 1)


@triton.jit
def summary(summaries, index, splits, sharpness):
    """Returns a part's greatest logit and the logs of its two sums, which are -inf if it is absent."""
    split = tl.arange(0, MAX_SPLITS)
    record, present = summaries + (index * splits + split) * 3, split < splits
    peaks = tl.load(record, present, NO_LOGIT)
    peak = tl.max(peaks, 0)
    totals = tl.load(record + 1, present, 0.0) * tl.exp(peaks - peak)
    tempered = tl.load(record + 2, present, 0.0) * tl.exp((peaks - peak) * sharpness)
    # A product fused into a sum's first step would leave lanes with sums that differ in a last bit.
    total, tempered = tl.sum(tl.where(present, totals, 0)), tl.sum(tl.where(present, tempered, 0))
    return peak, tl.log(total), tl.log(tempered)


@triton.jit
def normalizer(summaries, splits):
    """Returns the logsumexp of the shortlist and the totals."""
    peak, log_total, _ = summary(summaries, SHORTLIST, splits, 1.0)
    other_peak, log_other, _ = summary(summaries, TOTALS, splits, 1.0)
    best = tl.maximum(peak, other_peak)
    return best + tl.log(tl.exp(peak - best + log_total) + tl.exp(other_peak - best + log_other))


@triton.jit
def weigh(found, sharpness, parts, n_parts, splits):
    """Returns the shortlist's greatest logit, and two vectors by part that are measured from it.

    One has each tail's total. The other has the log of the shortlist's tempered mass, and a bound
    on that of each tail.
    """
    summaries, row_logits = found
    index = tl.arange(0, MAX_PARTS)
    is_tail = (index > SHORTLIST) & (index < n_parts)
    peak, _, log_mass = summary(summaries, SHORTLIST, splits, sharpness)
    first_total = tl.load(parts + TOTALS * linear.PART_FIELDS + 3)
    totals = tl.load(row_logits + first_total + index - 2, is_tail, NO_LOGIT) - peak
    counts = tl.load(parts + index * linear.PART_FIELDS + 4, is_tail, 1).to(tl.float32)
    bounds = totals * sharpness + tl.maximum(1 - sharpness, 0.0) * tl.log(counts)
    masses = tl.where(index == SHORTLIST, log_mass, tl.where(is_tail, bounds, float("-inf")))
    return peak, totals, masses


@triton.jit
def element(vector, index):
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0.0), 0)


@triton.jit
def _may_need(index, found, request, parts, n_parts, splits):
    """Returns whether a row's token may depend on this tail. In doubt, it does."""
    sharpness, top_k, top_p = tl.load(request), tl.load(request + 1), tl.load(request + 2)
    _, totals, masses = weigh(found, sharpness, parts, n_parts, splits)
    shares = tl.exp(masses - tl.max(masses, 0))
    stays = tl.load(request + 3) * tl.sum(shares, 0) < 0.999 * element(shares, SHORTLIST)
    is_plain, is_beaten = (top_k == 0) & (top_p == 1), element(totals, index) < 0
    return ~((is_plain & stays) | ((top_k == 1) & is_beaten))
