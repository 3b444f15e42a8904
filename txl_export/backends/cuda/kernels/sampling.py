"""A token for each row of a batch in one launch, with top-k and top-p but no sort.

Tokens rank by their gap below the likeliest, and then by id. The few that can matter are first
copied out as candidates. A gap is never negative, so its bits order as integers do, and a search
on those bits finds where a sum of weights, taken in rank order, reaches a target.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

from txl_export.backends.cuda.kernels import head
from txl_export.backends.cuda.kernels.head import MAX_PARTS, MAX_SPLITS, SHORTLIST, element
from txl_export.backends.cuda.kernels.linear import part

BLOCK = tl.constexpr(1024)  # logits or candidates that a program reads at a time
WAYS = tl.constexpr(8)  # each pass over the candidates leaves an eighth of the range
FAR = tl.constexpr(1e30)  # the gap of a token that can't occur; finite, so that 0 * FAR is 0


@triton.jit
def sample(
    requests,
    parts,
    summaries,
    logits,
    candidates,
    tokens,
    n_parts: tl.int32,
    splits: tl.int32,
    out_pitch: tl.int32,
):
    """Gives one row's token in each program, or -1 if its distribution isn't finite.

    A row has room for `out_pitch` pairs in `candidates`. With top-k or top-p, the first pair gets their
    count and the best log-probability, and each later one a candidate's gap and its id.
    """
    row, index = tl.program_id(0), tl.arange(0, MAX_PARTS)
    request = requests + row * head.request_size(n_parts)
    summaries += row * n_parts * splits * 3
    logits += row.to(tl.int64) * out_pitch
    pairs = candidates + row.to(tl.int64) * out_pitch * 2
    sharpness, top_k, top_p = tl.load(request), tl.load(request + 1), tl.load(request + 2)
    origin, totals, masses = head.weigh((summaries, logits), sharpness, parts, n_parts, splits)

    # For each cluster: its greatest logit, that token's log-probability less the shortlist's best,
    # and the log of its tempered mass in units of that token's. A skipped tail has no tokens.
    peaks, tops = tl.zeros([MAX_PARTS], tl.float32), tl.full([MAX_PARTS], -FAR, tl.float32)
    log_masses, log_total = tl.full([MAX_PARTS], float("-inf"), tl.float32), 0.0
    check = head.normalizer(summaries, splits)
    for at in range(SHORTLIST, n_parts):
        peak, log_total, log_mass = head.summary(summaries, at, splits, sharpness)
        if log_total != float("-inf"):
            top = tl.where(at == SHORTLIST, 0.0, element(totals, at) - log_total)
            peaks, tops = tl.where(index == at, peak, peaks), tl.where(index == at, top, tops)
            log_masses = tl.where(index == at, log_mass, log_masses)
            check += 0 * log_total

    token = -1
    if tl.abs(check) < FAR:
        if (top_k == 0) & (top_p == 1):
            exact = tops * sharpness + log_masses
            at, uniform = _choose_cluster(masses, exact, request + 3, n_parts)
            _, _, _, first_id, count, _, _ = part(parts, at)
            target, peak = uniform * tl.exp(element(log_masses, at)), element(peaks, at)
            token = first_id + _pick(logits + first_id, count, peak, sharpness, target)
        else:
            best = tl.max(tops, 0)
            mass = tl.sum(tl.exp((tops - best) * sharpness + log_masses), 0)
            if top_k > 0:
                limit = _bound_on_top_k(summaries, splits, origin, top_k) + best
            else:  # all the tokens beyond this weigh less than half of what top-p leaves out
                limit = tl.log(2 * out_pitch / ((1 - top_p) * mass)) / sharpness
            clusters = parts, n_parts, peaks, best - tops
            count, widest = _collect(logits, clusters, limit, pairs + 2)
            tl.store(pairs, count.to(tl.float32))
            tl.store(pairs + 1, origin + best - check)
            tl.debug_barrier()
            token = _pick_ranked(pairs + 2, count, widest, mass, request)
    tl.store(tokens + row, token.to(tl.int64))


@triton.jit
def _choose_cluster(masses, exact, uniforms, n_parts):
    """Returns a part, and the uniform that picks within it, as `backends.sampling` does."""
    index, at, used = tl.arange(0, masses.shape[0]), SHORTLIST + 0 * n_parts, 0
    is_known, choosing = index == SHORTLIST, n_parts > SHORTLIST + 1
    while choosing:
        shares = tl.exp(masses - tl.max(masses, 0))
        passed = tl.cumsum(shares, 0) > tl.load(uniforms + used) * tl.sum(shares, 0)
        at = tl.min(tl.where(passed & (shares > 0), index, n_parts - 1), 0)
        is_new = element(is_known.to(tl.float32), at) == 0
        share = tl.exp(tl.minimum(element(exact, at) - element(masses, at), 0.0))
        choosing = is_new & (tl.load(uniforms + used + 1, is_new, 0.0) > share)
        masses, is_known = tl.where(index == at, exact, masses), is_known | (index == at)
        used += 1 + is_new.to(tl.int32)
    return at, tl.load(uniforms + used)


@triton.jit
def _pick(logits, n, peak, sharpness, target):
    """Returns the index at which the tempered weights, in order, pass the target."""
    first, found, last, before = 0, n, 0, 0.0
    while (first < n) & (found == n):
        j = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(logits + j, j < n, float("-inf")) - peak) * sharpness)
        passed = (before + tl.cumsum(weights, 0) > target) & (weights > 0)
        found = tl.min(tl.where(passed, j, n), 0)
        last = tl.maximum(last, tl.max(tl.where(weights > 0, j, 0), 0))
        first, before = first + BLOCK, before + tl.sum(weights, 0)
    return tl.minimum(found, last)  # rounding may leave the sum short


@triton.jit
def _bound_on_top_k(summaries, splits, origin, top_k):
    """Returns a gap below the shortlist's best within which k of its splits have their own best."""
    split = tl.arange(0, MAX_SPLITS)
    peaks = summaries + (SHORTLIST * splits + split) * 3
    gaps = origin - tl.load(peaks, split < splits, head.NO_LOGIT)
    low, high = 0.0, 64.0
    for _ in range(10):
        middle = (low + high) / 2
        enough = tl.sum((gaps <= middle).to(tl.float32), 0) >= top_k
        low, high = tl.where(enough, low, middle), tl.where(enough, middle, high)
    return tl.where(high < 64, high, FAR)


@triton.jit
def _collect(logits, clusters, limit, pairs):
    """Copies out the tokens within a gap, by id. Returns their count and the widest gap's bits."""
    parts, n_parts, peaks, top_gaps = clusters
    count, widest = 0, 0.0
    for at in range(SHORTLIST, n_parts):
        _, _, _, first_id, n, _, _ = part(parts, at)
        peak, top_gap = element(peaks, at), element(top_gaps, at)
        for first in range(0, tl.where((top_gap <= limit) & (top_gap < FAR), n, 0), BLOCK):
            j = first + tl.arange(0, BLOCK)
            gaps = tl.minimum(top_gap + (peak - tl.load(logits + first_id + j, j < n, 0.0)), FAR)
            chosen = (j < n) & (gaps <= limit)
            added = tl.sum(chosen.to(tl.int32), 0)
            if added > 0:
                pair = pairs + 2 * (count + tl.cumsum(chosen.to(tl.int32), 0) - 1)
                tl.store(pair, gaps, chosen)
                tl.store(pair + 1, (first_id + j).to(tl.float32, bitcast=True), chosen)
                widest = tl.maximum(widest, tl.max(tl.where(chosen, gaps, 0.0), 0))
                count += added
    return count, widest.to(tl.int32, bitcast=True)


@triton.jit
def _pick_ranked(pairs, n, gap, mass, request):
    """Cuts the candidates by count and then by mass, and returns the one that the uniform falls on.

    Each of the three is a cut, which keeps the tokens within `gap` and the first `ties` at it.
    """
    sharpness, top_k, top_p = tl.load(request), tl.load(request + 1), tl.load(request + 2)
    uniform, ties = tl.load(request + 3), n.to(tl.float32)
    for cut in range(tl.where(top_k > 0, 0, 1), 3):
        if (cut != 1) | (top_p < 1):
            counts = cut == 0
            target = tl.where(counts, top_k, tl.where(cut == 1, top_p, uniform) * mass)
            new_gap = _search(pairs, n, tl.where(counts, 0.0, sharpness), target, gap)
            within, below, tied = 0.0, 0.0, 0.0
            for first in range(0, n, BLOCK):
                bits, weights = _candidates(pairs, n, first, sharpness)
                within += tl.sum((bits < new_gap).to(tl.float32), 0)
                below += tl.sum(tl.where(bits < new_gap, weights, 0.0), 0)
                tied += tl.sum((bits == new_gap).to(tl.float32), 0)
            weight = tl.exp(-new_gap.to(tl.float32, bitcast=True) * sharpness)
            wanted = tl.where(counts, target - within, tl.ceil((target - below) / weight))
            most = tl.where(new_gap == gap, tl.minimum(tied, ties), tied)
            gap, ties = new_gap, tl.maximum(tl.minimum(wanted, most), 1.0)
            mass = below + ties * weight

    found = 0
    for first in range(0, n, BLOCK):
        bits, _ = _candidates(pairs, n, first, 0.0)
        is_tied = (bits == gap).to(tl.float32)
        is_last = (bits == gap) & (tl.cumsum(is_tied, 0) == ties)
        found = tl.maximum(found, tl.max(tl.where(is_last, first + tl.arange(0, BLOCK), 0), 0))
        ties -= tl.sum(is_tied, 0)
    return tl.load(pairs + 2 * found + 1).to(tl.int32, bitcast=True)


@triton.jit
def _search(pairs, n, sharpness, target, widest):
    """Returns the bits of the least gap within which the weights reach the target, or `widest`."""
    low, high = 0, tl.where(target <= 1, 0, widest)  # the likeliest token weighs 1
    while low < high:
        stride = (high - low) // WAYS + 1
        pivots = tl.minimum(low + stride * (tl.arange(0, WAYS) + 1) - 1, high)
        sums = tl.zeros([WAYS, BLOCK], tl.float32)
        for first in range(0, n, BLOCK):
            bits, weights = _candidates(pairs, n, first, sharpness)
            sums += tl.where(bits[None, :] <= pivots[:, None], weights[None, :], 0.0)
        high = tl.min(tl.where(tl.sum(sums, 1) >= target, pivots, high), 0)
        low = tl.max(tl.where(pivots < high, pivots + 1, low), 0)
    return high


@triton.jit
def _candidates(pairs, n, first, sharpness):
    """Returns the bits of a block's gaps, and their weights. At a sharpness of 0 each weighs 1."""
    j = first + tl.arange(0, BLOCK)
    gaps = tl.load(pairs + 2 * j, j < n, 2 * FAR)
    return gaps.to(tl.int32, bitcast=True), tl.exp(-gaps * sharpness)
