"""Relative attention over a ring buffer in one pass, flash style.

Time is counted from the segment's first token: query i is in [0, length), and key j is in the
memory if j < 0 and in the segment otherwise. With distance d = i - j,

    score[i, j] = q[i] . k[j] + q[i] . R[min(d, CLAMP)] + bias[min(d, CLAMP)]

A program owns BLOCK_M queries of one head and walks their keys from oldest to newest.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet gives no NaN


@triton.jit(do_not_specialize=["length", "n_slots"])
def relative_attention(
    query, key, value, key_ring, value_ring, positions, position_bias, lengths, seen, slots,
    length, n_slots, splits,
    attended, new_key_ring, new_value_ring, partials,
    HEADS: tl.constexpr, D_HEAD: tl.constexpr, CAPACITY: tl.constexpr, MEM_LEN: tl.constexpr,
    WINDOW: tl.constexpr, CLAMP: tl.constexpr, ZERO_START: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The grid is (query tiles * splits, heads, batch). Without `partials`, `splits` is 1."""
    tl.static_assert(BLOCK_M <= 2 * BLOCK_N, "the shift keeps only two earlier runs")
    RING: tl.constexpr = CAPACITY - 1
    TOKEN: tl.constexpr = HEADS * D_HEAD
    first_query, split = tl.program_id(0) // splits * BLOCK_M, tl.program_id(0) % splits
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)

    # Bounded, because TensorRT times layers on arbitrary data.
    valid = tl.minimum(tl.maximum(tl.load(lengths + row), 0), length).to(tl.int32)
    age = tl.maximum(tl.load(seen + row), 0)
    home = tl.minimum(tl.maximum(tl.load(slots + row), 0), n_slots - 1)
    cursor = (age % RING).to(tl.int32)
    remembered = MEM_LEN if ZERO_START else tl.minimum(age, MEM_LEN).to(tl.int32)

    segment = (row * length * HEADS + head) * D_HEAD
    ring = (home * HEADS + head) * CAPACITY * D_HEAD
    positions += head.to(tl.int64) * (CLAMP + 1) * D_HEAD
    position_bias += head * (CLAMP + 1)
    m, n, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    i = first_query + m
    real = (i < valid)[:, None] & (dims < D_HEAD)[None, :]
    tokens = segment + (i * TOKEN)[:, None] + dims[None, :]
    q = tl.load(query + tokens, real, 0.0)

    # These places hold tokens that are out of every query's reach, so no program reads them.
    if split == 0:
        places = ring + ((cursor + i) % RING * D_HEAD)[:, None] + dims[None, :]
        tl.store(new_key_ring + places, tl.load(key + tokens, real), real)
        tl.store(new_value_ring + places, tl.load(value + tokens, real), real)

    # This program's share of the keys that its queries can see, in whole tiles.
    oldest = tl.maximum(-remembered, first_query - WINDOW)
    end = tl.where(first_query < valid, tl.minimum(first_query + BLOCK_M, valid), oldest)
    share = tl.cdiv(tl.cdiv(end - oldest, BLOCK_N), splits) * BLOCK_N
    start = oldest + split * share
    end = tl.minimum(start + share, end)
    clamped_tiles = tl.maximum(first_query - CLAMP + 1 - start, 0) // BLOCK_N
    near = tl.minimum(start + clamped_tiles * BLOCK_N, end)

    keys, values = (key_ring + ring, key + segment), (value_ring + ring, value + segment)
    peak = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    # Beyond the clamp, the position term is one number for each query.
    furthest = tl.load(positions + CLAMP * D_HEAD + dims, dims < D_HEAD, 0.0).to(tl.float32)
    constant = tl.sum(q.to(tl.float32) * furthest[None, :], 1) + tl.load(position_bias + CLAMP)
    for first_key in range(start, near, BLOCK_N):
        by_key = tl.broadcast_to(constant[:, None], [BLOCK_M, BLOCK_N])
        peak, total, weighted = _absorb(
            q, by_key, keys, values, i, first_key + n, end, cursor, peak, total, weighted,
            RING, TOKEN, WINDOW, D_HEAD,
        )  # fmt: skip

    # The relative shift. Against one tile of keys, a query needs parts of two runs of BLOCK_N
    # distances, and the older run is the previous tile's newer one, so each tile costs one product.
    # The two parts fill one row side by side, rotated by the query's place in the tile. Queries
    # from BLOCK_N onwards are a whole run further away, so they lag one tile behind the others.
    table, lags, turn = (positions, position_bias), (m >= BLOCK_N)[:, None], (m % BLOCK_N)[:, None]
    last_run = _by_distance(q, table, first_query - near + BLOCK_N - n, CLAMP, D_HEAD)
    older = last_run
    if BLOCK_M > BLOCK_N:
        run_before = _by_distance(q, table, first_query - near + 2 * BLOCK_N - n, CLAMP, D_HEAD)
        older = tl.where(lags, run_before, last_run)
    for first_key in range(near, end, BLOCK_N):
        run = _by_distance(q, table, first_query - first_key - n, CLAMP, D_HEAD)
        newer = tl.where(lags, last_run, run) if BLOCK_M > BLOCK_N else run
        rotated = tl.where(turn + n[None, :] < BLOCK_N, newer, older)
        by_key = tl.gather(rotated, (n[None, :] - turn) & (BLOCK_N - 1), 1)
        last_run, older = run, newer
        peak, total, weighted = _absorb(
            q, by_key, keys, values, i, first_key + n, end, cursor, peak, total, weighted,
            RING, TOKEN, WINDOW, D_HEAD,
        )  # fmt: skip

    total = tl.where(total > 0, total, 1.0)
    mean = tl.where(real, weighted * (1 / total)[:, None], 0.0)
    stored = (i < length)[:, None] & (dims < D_HEAD)[None, :]
    if partials is None or splits == 1:
        tl.store(attended + tokens, mean.to(attended.dtype.element_ty), stored)
    else:
        record = partials + (((row * length + i) * HEADS + head) * splits + split) * (BLOCK_D + 4)
        tl.store(record[:, None] + dims[None, :], mean, stored)
        tl.store(record + BLOCK_D, peak + tl.log2(total), i < length)


@triton.jit
def merge_splits(
    partials, splits, attended,
    D_HEAD: tl.constexpr, BLOCK_D: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """One program for each query and head. A record is a mean, then the log2 of its weight."""
    vector, split, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    record = partials + (vector * splits + split) * (BLOCK_D + 4)
    log_weight = tl.load(record + BLOCK_D, split < splits, float("-inf"))
    weight = tl.exp2(log_weight - tl.max(log_weight, 0))
    present = (split < splits)[:, None] & (dims < D_HEAD)[None, :]
    means = tl.load(record[:, None] + dims[None, :], present, 0.0)
    merged = tl.sum(means * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(attended + vector * D_HEAD + dims, merged.to(attended.dtype.element_ty), dims < D_HEAD)


@triton.jit
def _by_distance(q, table, distances, CLAMP: tl.constexpr, D_HEAD: tl.constexpr):
    """The position terms of every query at each of these distances."""
    positions, position_bias = table
    dims = tl.arange(0, q.shape[1])
    d = tl.minimum(tl.maximum(distances, 0), CLAMP)
    r = tl.load(positions + (d * D_HEAD)[:, None] + dims[None, :], (dims < D_HEAD)[None, :], 0.0)
    return _dot(q, tl.trans(r), None) + tl.load(position_bias + d).to(tl.float32)[None, :]


@triton.jit
def _absorb(
    q, by_key, keys, values, i, j, end, cursor, peak, total, weighted,
    RING: tl.constexpr, TOKEN: tl.constexpr, WINDOW: tl.constexpr, D_HEAD: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax, over keys j, each read from the ring or from the segment."""
    dims = tl.arange(0, q.shape[1])
    present = (j < end)[:, None] & (dims < D_HEAD)[None, :]
    place = tl.where(cursor + j < 0, cursor + j + RING, cursor + j)
    offset = tl.where(j < 0, place * D_HEAD, j * TOKEN)
    k = tl.load(_rows(keys, j, offset, D_HEAD)[:, None] + dims[None, :], present, 0.0)
    # Splits end on whole tiles, so a key past `end` lies after every query of this tile.
    d = i[:, None] - j[None, :]
    scores = tl.where((d >= 0) & (d <= WINDOW), _dot(q, tl.trans(k), by_key), float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_E)
    weights = tl.exp2(scores * LOG2_E - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    v = tl.load(_rows(values, j, offset, D_HEAD)[:, None] + dims[None, :], present, 0.0)
    weighted = _dot(weights.to(v.dtype), v, weighted * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def _rows(places, j, offset, D_HEAD: tl.constexpr):
    """Choosing between pointers hides their alignment, without which loads aren't vectorized."""
    ring, segment = places
    rows = tl.where(j < 0, ring, segment) + offset
    ROW_BYTES: tl.constexpr = D_HEAD * ring.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(rows, 16) if ROW_BYTES % 16 == 0 else rows


@triton.jit
def _dot(a, b, accumulator):
    """Accumulates in fp32. For fp32 operands, three TF32 products keep fp32's accuracy."""
    return tl.dot(a, b, accumulator, input_precision="tf32x3")
