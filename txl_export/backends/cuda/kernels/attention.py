"""Relative attention in one pass, flash style, and the writes to the memory's rings.

Time is counted from the first query: query i is in [0, length), and key j is in the memory if
j < 0. `bundle.operator` defines the score. A program owns BLOCK_M queries of one head, and walks
their keys, or its share of them, from oldest to newest.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query with no visible key yet gives no NaN


@triton.jit
def relative_attention(
    query,
    key,
    value,
    positions,
    position_bias,
    key_mask,
    token_types,
    score_bias,
    key_ring,
    value_ring,
    lengths,
    seen,
    slots,
    attended,
    new_key_ring,
    new_value_ring,
    workspace,
    length: tl.int32,
    n_keys: tl.int32,
    n_positions: tl.int32,
    n_slots: tl.int32,
    splits: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D_HEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    TWO_WAY: tl.constexpr,
    AHEAD: tl.constexpr,
    SEES_ITSELF: tl.constexpr,
    RING: tl.constexpr,
    MEM_LEN: tl.constexpr,
    ZERO_START: tl.constexpr,
    QUERY_PITCH: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    RING_STRIDES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MAX_PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Attends on a grid of (query tiles * splits, heads, batch). Only a workspace allows splits."""
    tl.static_assert(BLOCK_M <= 2 * BLOCK_N, "the shift keeps only two earlier runs")
    if workspace is None:
        splits = 1
    first_query, split = tl.program_id(0) // splits * BLOCK_M, tl.program_id(0) % splits
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    m, n, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    i, in_head = first_query + m, (dims < D_HEAD)[None, :]

    earlier = n_keys - length
    first_token = row * n_keys + earlier
    key += first_token * KEY_PITCH + head // GROUP * D_HEAD
    value += first_token * KEY_PITCH + head // GROUP * D_HEAD
    if key_ring is None:
        valid, remembered, cursor = length, earlier, 0
    else:
        # These are bounded, because TensorRT times layers on arbitrary data.
        valid = tl.minimum(tl.maximum(tl.load(lengths + row), 0), length).to(tl.int32)
        age = tl.maximum(tl.load(seen + row), 0)
        slot = (
            row if slots is None else tl.minimum(tl.maximum(tl.load(slots + row), 0), n_slots - 1)
        )
        remembered = MEM_LEN if ZERO_START else tl.minimum(age, MEM_LEN).to(tl.int32)
        cursor = (age % RING).to(tl.int32)
        ring = slot * RING_STRIDES[0] + head // GROUP * RING_STRIDES[1]
        key_ring += ring
        value_ring += ring

    real = (i < valid)[:, None] & in_head
    query += row * length * QUERY_PITCH + head * D_HEAD
    q = tl.load(query + (i * QUERY_PITCH)[:, None] + dims[None, :], real, 0.0)

    # The tokens that these overwrite are out of every query's reach, so no program reads them.
    if new_key_ring is not None:  # noqa: SIM102 (only this test is made at compile time)
        if (split == 0) & (head % GROUP == 0):
            sources = (i * KEY_PITCH)[:, None] + dims[None, :]
            targets = ring + ((cursor + i) % RING * RING_STRIDES[2])[:, None] + dims[None, :]
            tl.store(new_key_ring + targets, tl.load(key + sources, real), real)
            tl.store(new_value_ring + targets, tl.load(value + sources, real), real)

    positions += head.to(tl.int64) * n_positions * D_HEAD
    position_bias += head * n_positions
    origin = length - 1 if AHEAD < 0 else AHEAD  # the table's row for distance 0
    last = n_positions - (1 if token_types is None else 2)
    if key_mask is not None:
        key_mask += first_token
    if token_types is not None:
        token_types += first_token
        own_type = tl.load(token_types + i, i < valid, 0)
        other_type = _one_position(q, positions, position_bias, last + 1, D_HEAD)

    # This program's share of the keys that its queries can see, in whole tiles.
    oldest = tl.maximum(-remembered, first_query - WINDOW)
    newest = valid if TWO_WAY else tl.minimum(first_query + BLOCK_M, valid)
    newest = tl.where(first_query < valid, newest, oldest)
    share = tl.cdiv(tl.cdiv(newest - oldest, BLOCK_N), splits) * BLOCK_N
    start = oldest + split * share
    end = tl.minimum(start + share, newest)
    clamped = tl.maximum(first_query - (last - origin) + 1 - start, 0) // BLOCK_N * BLOCK_N
    near = tl.minimum(start + clamped, end)

    peak = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    furthest = _one_position(q, positions, position_bias, last, D_HEAD)
    table = positions, position_bias, last
    lags, place = (m >= BLOCK_N)[:, None], (m % BLOCK_N)[:, None]

    # First the keys beyond the clamp, whose position term is one number for each query.
    for shifts in tl.static_range(2):
        if shifts:
            last_run = _positions(q, table, origin + first_query - near + BLOCK_N - n, D_HEAD)
            older = last_run
            if BLOCK_M > BLOCK_N:
                before = _positions(q, table, origin + first_query - near + 2 * BLOCK_N - n, D_HEAD)
                older = tl.where(lags, before, last_run)
        for first_key in range(near if shifts else start, end if shifts else near, BLOCK_N):
            if shifts:
                # The relative shift. Against a tile of keys, a query needs parts of two runs of
                # BLOCK_N distances. The older run is the previous tile's newer one, so a tile costs
                # one product. The parts fill a row side by side, rotated by the query's place in
                # the tile. Queries from BLOCK_N on are a run further away, and lag a tile behind.
                run = _positions(q, table, origin + first_query - first_key - n, D_HEAD)
                newer = tl.where(lags, last_run, run) if BLOCK_M > BLOCK_N else run
                rotated = tl.where(place + n[None, :] < BLOCK_N, newer, older)
                scores = tl.gather(rotated, (n[None, :] - place) & (BLOCK_N - 1), 1)
                last_run, older = run, newer
            else:
                scores = tl.broadcast_to(furthest[:, None], [BLOCK_M, BLOCK_N])

            j = first_key + n
            distance, present = i[:, None] - j[None, :], j < end
            visible = present[None, :] & (distance <= WINDOW)
            if not TWO_WAY:
                visible &= distance >= 0
            if key_mask is not None:
                shown = tl.load(key_mask + j, present, 0) != 0
                visible &= (shown[None, :] | (distance == 0)) if SEES_ITSELF else shown[None, :]
                present = present if SEES_ITSELF else shown
            if token_types is not None:
                key_type = tl.load(token_types + j, present & (j >= -earlier), 0)
                scores += tl.where(own_type[:, None] != key_type[None, :], other_type[:, None], 0.0)

            loaded = present[:, None] & in_head
            rows = _rows(key, key_ring, j, cursor, KEY_PITCH, RING, RING_STRIDES[2], D_HEAD)
            k = tl.load(rows[:, None] + dims[None, :], loaded, 0.0)
            scores = dot(q, tl.trans(k), scores) * LOG2_E
            if score_bias is not None:
                pairs = score_bias + (row * length + i)[:, None] * n_keys + (earlier + j)[None, :]
                added = tl.load(pairs, (i < valid)[:, None] & (j < end)[None, :], 0.0)
                scores += tl.maximum(added.to(tl.float32) * LOG2_E, NO_SCORE / 10)
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            rows = _rows(value, value_ring, j, cursor, KEY_PITCH, RING, RING_STRIDES[2], D_HEAD)
            v = tl.load(rows[:, None] + dims[None, :], loaded, 0.0)
            weighted = dot(weights.to(v.dtype), v, weighted * decay[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

    out = attended + row * length * OUT_PITCH + head * D_HEAD + i * OUT_PITCH
    if workspace is None or splits == 1:
        _store_mean(out, weighted, total[:, None], i, valid, length, D_HEAD)
    else:
        tile = (tl.program_id(2) * HEADS + head) * tl.cdiv(length, BLOCK_M) + first_query // BLOCK_M
        records = workspace + MAX_PROGRAMS + (tile * splits * BLOCK_M + m) * (BLOCK_K + 4)
        own = records + split * BLOCK_M * (BLOCK_K + 4)
        tl.store(own[:, None] + dims[None, :], weighted, (i < valid)[:, None])
        tl.store(own + BLOCK_K, peak, i < valid)
        tl.store(own + BLOCK_K + 1, total, i < valid)
        # The last split to arrive merges them all, and leaves the counter at 0 for the next launch.
        counter = workspace.to(tl.pointer_type(tl.int32)) + tile
        tl.debug_barrier()
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            merged, merged_total = _merge(records, splits, i < valid, MAX_SPLITS, BLOCK_K)
            _store_mean(out, merged, merged_total, i, valid, length, D_HEAD)
            tl.store(counter, 0)


@triton.jit
def remember(
    states,
    rings,
    lengths,
    seen,
    slots,
    pitch: tl.int32,
    ring_lines: tl.int32,
    HEADS: tl.constexpr,
    D_HEAD: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Writes `states`, [memories, batch, length, pitch], into rings that attention only read.

    The grid is (length, batch, memories). Rings start `ring_lines` times 256 bytes apart.
    """
    t, row, memory = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    if t < tl.load(lengths + row):
        states += ((memory * tl.num_programs(1) + row) * tl.num_programs(0) + t) * pitch
        rings += memory * ring_lines * (256 * 8 // rings.dtype.element_ty.primitive_bitwidth)
        slot = row if slots is None else tl.load(slots + row)
        rings += (slot * HEADS * CAPACITY + (tl.load(seen + row) + t) % (CAPACITY - 1)) * D_HEAD
        for first in range(0, HEADS * D_HEAD, BLOCK_K):
            c = first + tl.arange(0, BLOCK_K)
            state = tl.load(states + c, c < HEADS * D_HEAD).to(rings.dtype.element_ty)
            tl.store(
                rings + c // D_HEAD * CAPACITY * D_HEAD + c % D_HEAD, state, c < HEADS * D_HEAD
            )


@triton.jit
def dot(a, b, sums):
    """Accumulates in fp32. For fp32 operands, three TF32 products keep fp32's accuracy."""
    return tl.dot(a, b, sums, input_precision="tf32x3")


@triton.jit
def _store_mean(out, weighted, total, i, valid, length, D_HEAD: tl.constexpr):
    """Gives zeros for padding, and for a query that saw no key."""
    dims = tl.arange(0, weighted.shape[1])[None, :]
    mean = tl.where((i < valid)[:, None] & (total != 0), weighted * (1 / total), 0.0)
    stored = (i < length)[:, None] & (dims < D_HEAD)
    tl.store(out[:, None] + dims, mean.to(out.dtype.element_ty), stored)


@triton.jit
def _merge(records, splits, wanted, MOST: tl.constexpr, BLOCK_K: tl.constexpr):
    """Joins the splits. A query's record is its weighted values, its peak and its total weight."""
    BLOCK_M: tl.constexpr = records.shape[0]
    dims, peak = tl.arange(0, BLOCK_K)[None, :], tl.full([BLOCK_M, 1], NO_SCORE, tl.float32)
    total, merged = tl.zeros([BLOCK_M, 1], tl.float32), tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    # Unrolled, so that the loads overlap. They bypass L1, which other programs' stores don't reach.
    for split in tl.range(0, MOST, loop_unroll_factor=MOST if BLOCK_K <= 64 else 2):
        record = (records + split * BLOCK_M * (BLOCK_K + 4))[:, None]
        present = (wanted & (split < splits))[:, None]
        own = tl.load(record + dims, present, 0.0, cache_modifier=".cg")
        own_peak = tl.load(record + BLOCK_K, present, NO_SCORE, cache_modifier=".cg")
        own_total = tl.load(record + BLOCK_K + 1, present, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, own_peak)
        weight, decay = tl.exp2(own_peak - new_peak), tl.exp2(peak - new_peak)
        total, merged = total * decay + own_total * weight, merged * decay + own * weight
        peak = new_peak
    return merged, total


@triton.jit
def _positions(q, table, rows, D_HEAD: tl.constexpr):
    """Returns each query's position term at each of these rows of the table."""
    positions, position_bias, last = table
    dims, rows = tl.arange(0, q.shape[1])[None, :], tl.minimum(tl.maximum(rows, 0), last)
    r = tl.load(positions + (rows * D_HEAD)[:, None] + dims, dims < D_HEAD, 0.0)
    return dot(q, tl.trans(r), None) + tl.load(position_bias + rows).to(tl.float32)[None, :]


@triton.jit
def _one_position(q, positions, position_bias, row, D_HEAD: tl.constexpr):
    dims = tl.arange(0, q.shape[1])
    r = tl.load(positions + row * D_HEAD + dims, dims < D_HEAD, 0.0).to(tl.float32)
    return tl.sum(q.to(tl.float32) * r[None, :], 1) + tl.load(position_bias + row).to(tl.float32)


@triton.jit
def _rows(
    given,
    ring,
    j,
    cursor,
    PITCH: tl.constexpr,
    RING: tl.constexpr,
    RING_PITCH: tl.constexpr,
    D_HEAD: tl.constexpr,
):
    """Returns where keys or values j lie: among those given, or in the ring."""
    if ring is None:
        rows = given + j * PITCH
    else:
        position = tl.where(cursor + j < 0, cursor + j + RING, cursor + j)
        rows = tl.where(j < 0, ring, given) + tl.where(j < 0, position * RING_PITCH, j * PITCH)
        # Choosing between pointers hides their alignment, without which loads aren't vectorized.
        if D_HEAD * given.dtype.element_ty.primitive_bitwidth % 128 == 0:
            rows = tl.multiple_of(rows, 16)
    return rows
