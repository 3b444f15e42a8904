"""Relative attention in one pass, flash style, and the writes to the memory's rings.

Time is counted from the first query: query i is in [0, length), and key j is in the memory if
j < 0. `bundle.operator` defines the score. A program owns BLOCK_M queries of one head, and walks
their keys, or its share of them, from oldest to newest.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

from txl_export.backends.cuda import kernels

KEY_SPLITS, SPLIT_PROGRAMS = tl.constexpr(kernels.KEY_SPLITS), tl.constexpr(kernels.SPLIT_PROGRAMS)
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
    SPEC: tl.constexpr,
    STRIDES: tl.constexpr,
    TILE: tl.constexpr,
):
    """Attends on a grid of (query tiles * splits, heads, batch). Only a workspace allows splits."""
    D_HEAD: tl.constexpr = SPEC.d_head
    BLOCK_M: tl.constexpr = TILE.rows
    BLOCK_N: tl.constexpr = TILE.columns
    tl.static_assert(BLOCK_M <= 2 * BLOCK_N, "the shift keeps only two earlier runs")
    if workspace is None:
        splits = 1
    first_query, split = tl.program_id(0) // splits * BLOCK_M, tl.program_id(0) % splits
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    m, n, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, TILE.depth)
    i, in_head = first_query + m, (dims < D_HEAD)[None, :]

    earlier, key_head = n_keys - length, head // (SPEC.heads // SPEC.key_heads)
    first_token = row * n_keys + earlier
    key += first_token * STRIDES.key + key_head * D_HEAD
    value += first_token * STRIDES.key + key_head * D_HEAD
    if key_ring is None:
        valid, remembered, cursor = length, earlier, 0
    else:
        # These are bounded, because TensorRT times layers on arbitrary data.
        valid = _within(tl.load(lengths + row), length).to(tl.int32)
        age = tl.maximum(tl.load(seen + row), 0)
        slot = row if slots is None else _within(tl.load(slots + row), n_slots - 1)
        remembered = SPEC.mem_len if SPEC.zero_start else tl.minimum(age, SPEC.mem_len).to(tl.int32)
        cursor = (age % (SPEC.capacity - 1)).to(tl.int32)
        ring = slot * STRIDES.slot + key_head * STRIDES.head
        key_ring += ring
        value_ring += ring

    real = (i < valid)[:, None] & in_head
    query += row * length * STRIDES.query + head * D_HEAD
    q = tl.load(query + (i * STRIDES.query)[:, None] + dims[None, :], real, 0.0)

    # The tokens that these overwrite are out of every query's reach, so no program reads them.
    if new_key_ring is not None:  # noqa: SIM102 (only this test is made at compile time)
        if (split == 0) & (head == key_head * (SPEC.heads // SPEC.key_heads)):
            sources = (i * STRIDES.key)[:, None] + dims[None, :]
            position = (cursor + i) % (SPEC.capacity - 1)
            targets = ring + (position * STRIDES.position)[:, None] + dims[None, :]
            tl.store(new_key_ring + targets, tl.load(key + sources, real), real)
            tl.store(new_value_ring + targets, tl.load(value + sources, real), real)

    positions += head.to(tl.int64) * n_positions * D_HEAD
    position_bias += head * n_positions
    origin = length - 1 if SPEC.ahead < 0 else SPEC.ahead  # the table's row for distance 0
    last = n_positions - (1 if token_types is None else 2)
    if key_mask is not None:
        key_mask += first_token
    if token_types is not None:
        token_types += first_token
        own_type = tl.load(token_types + i, i < valid, 0)
        other_type = _one_position(q, positions, position_bias, last + 1, D_HEAD)

    # This program's share of the keys that its queries can see, in whole tiles.
    oldest = tl.maximum(-remembered, first_query - SPEC.window)
    newest = valid if SPEC.two_way else tl.minimum(first_query + BLOCK_M, valid)
    newest = tl.where(first_query < valid, newest, oldest)
    share = tl.cdiv(tl.cdiv(newest - oldest, BLOCK_N), splits) * BLOCK_N
    start = oldest + split * share
    end = tl.minimum(start + share, newest)
    clamped = tl.maximum(first_query - (last - origin) + 1 - start, 0) // BLOCK_N * BLOCK_N
    near = tl.minimum(start + clamped, end)

    peak = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, TILE.depth], tl.float32)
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
            visible = present[None, :] & (distance <= SPEC.window)
            if not SPEC.two_way:
                visible &= distance >= 0
            if key_mask is not None:
                shown = tl.load(key_mask + j, present, 0) != 0
                visible &= shown[None, :] | (distance == 0) if SPEC.sees_itself else shown[None, :]
                present = present if SPEC.sees_itself else shown
            if token_types is not None:
                key_type = tl.load(token_types + j, present & (j >= -earlier), 0)
                scores += tl.where(own_type[:, None] != key_type[None, :], other_type[:, None], 0.0)

            loaded = present[:, None] & in_head
            rows = _rows(key, key_ring, j, cursor, SPEC, STRIDES)
            k = tl.load(rows[:, None] + dims[None, :], loaded, 0.0)
            scores = _match(q, k, scores) * LOG2_E
            if score_bias is not None:
                pairs = score_bias + (row * length + i)[:, None] * n_keys + (earlier + j)[None, :]
                added = tl.load(pairs, (i < valid)[:, None] & (j < end)[None, :], 0.0)
                scores += tl.maximum(added.to(tl.float32) * LOG2_E, NO_SCORE / 10)
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            rows = _rows(value, value_ring, j, cursor, SPEC, STRIDES)
            v = tl.load(rows[:, None] + dims[None, :], loaded, 0.0)
            weighted = dot(weights.to(v.dtype), v, weighted * decay[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

    out = attended + row * length * STRIDES.attended + head * D_HEAD + i * STRIDES.attended
    if workspace is None or splits == 1:
        _store_mean(out, weighted, total[:, None], i, valid, length, D_HEAD)
    else:
        tiles = tl.cdiv(length, BLOCK_M)
        tile = (tl.program_id(2) * SPEC.heads + head) * tiles + first_query // BLOCK_M
        records = workspace + SPLIT_PROGRAMS + (tile * splits * BLOCK_M + m) * (TILE.depth + 4)
        own = records + split * BLOCK_M * (TILE.depth + 4)
        tl.store(own[:, None] + dims[None, :], weighted, (i < valid)[:, None])
        tl.store(own + TILE.depth, peak, i < valid)
        tl.store(own + TILE.depth + 1, total, i < valid)
        # The last split to arrive merges them all, and leaves the counter at 0 for the next launch.
        counter = workspace.to(tl.pointer_type(tl.int32)) + tile
        tl.debug_barrier()
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            merged, merged_total = _merge(records, splits, i < valid, TILE.depth)
            _store_mean(out, merged, merged_total, i, valid, length, D_HEAD)
            tl.store(counter, 0)


@triton.jit
def remember(
    states, rings, lengths, seen, slots, pitch: tl.int32, lines: tl.int32, SHAPE: tl.constexpr
):
    """Writes `states`, [memories, batch, length, pitch], into rings that attention only read.

    The grid is (length, batch, memories). Rings start `lines` times 256 bytes apart, and a stream's
    SHAPE in one is (heads, capacity, width).
    """
    t, row, memory = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    heads, capacity, width = SHAPE[0], SHAPE[1], SHAPE[2]
    if t < tl.load(lengths + row):
        states += ((memory * tl.num_programs(1) + row) * tl.num_programs(0) + t) * pitch
        rings += memory * lines * (256 * 8 // rings.dtype.element_ty.primitive_bitwidth)
        slot = row if slots is None else tl.load(slots + row)
        rings += (slot * heads * capacity + (tl.load(seen + row) + t) % (capacity - 1)) * width
        for first in range(0, heads * width, 512):
            c = first + tl.arange(0, 512)
            state = tl.load(states + c, c < heads * width).to(rings.dtype.element_ty)
            tl.store(rings + c // width * capacity * width + c % width, state, c < heads * width)


@triton.jit
def dot(a, b, sums):
    """Accumulates in fp32. For fp32 operands, three TF32 products keep fp32's accuracy."""
    return tl.dot(a, b, sums, input_precision="tf32x3")


@triton.jit
def _match(q, k, sums):
    """Adds q @ k.T. Wide fp32 heads go a part to each warp, because all of q would spill."""
    DEPTH: tl.constexpr = q.shape[1]
    if q.dtype == tl.float32 and DEPTH > 64:
        a = tl.reshape(q, q.shape[0], 8, DEPTH // 8).permute(1, 0, 2)
        b = tl.reshape(k, k.shape[0], 8, DEPTH // 8).permute(1, 2, 0)
        found = tl.sum(dot(a, b, None), 0)
        found = found if sums is None else found + sums
    else:
        found = dot(q, tl.trans(k), sums)
    return found


@triton.jit
def _store_mean(out, weighted, total, i, valid, length, D_HEAD: tl.constexpr):
    """Gives zeros for padding, and for a query that saw no key."""
    dims = tl.arange(0, weighted.shape[1])[None, :]
    mean = tl.where((i < valid)[:, None] & (total != 0), weighted * (1 / total), 0.0)
    stored = (i < length)[:, None] & (dims < D_HEAD)
    tl.store(out[:, None] + dims, mean.to(out.dtype.element_ty), stored)


@triton.jit
def _merge(records, splits, wanted, BLOCK_K: tl.constexpr):
    """Joins the splits. A query's record is its weighted values, its peak and its total weight."""
    BLOCK_M: tl.constexpr = records.shape[0]
    dims, peak = tl.arange(0, BLOCK_K)[None, :], tl.full([BLOCK_M, 1], NO_SCORE, tl.float32)
    total, merged = tl.zeros([BLOCK_M, 1], tl.float32), tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    # Unrolled, so that the loads overlap. They bypass L1, which other programs' stores don't reach.
    for split in tl.range(0, KEY_SPLITS, loop_unroll_factor=KEY_SPLITS if BLOCK_K <= 64 else 2):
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
    dims, rows = tl.arange(0, q.shape[1])[None, :], _within(rows, last)
    r = tl.load(positions + (rows * D_HEAD)[:, None] + dims, dims < D_HEAD, 0.0)
    return _match(q, r, None) + tl.load(position_bias + rows).to(tl.float32)[None, :]


@triton.jit
def _one_position(q, positions, position_bias, row, D_HEAD: tl.constexpr):
    dims = tl.arange(0, q.shape[1])
    r = tl.load(positions + row * D_HEAD + dims, dims < D_HEAD, 0.0).to(tl.float32)
    return tl.sum(q.to(tl.float32) * r[None, :], 1) + tl.load(position_bias + row).to(tl.float32)


@triton.jit
def _rows(given, ring, j, cursor, SPEC: tl.constexpr, STRIDES: tl.constexpr):
    """Returns where keys or values j lie: among those given, or in the ring."""
    if ring is None:
        rows = given + j * STRIDES.key
    else:
        position = tl.where(cursor + j < 0, cursor + j + (SPEC.capacity - 1), cursor + j)
        offsets = tl.where(j < 0, position * STRIDES.position, j * STRIDES.key)
        rows = tl.where(j < 0, ring, given) + offsets
        # Choosing between pointers hides their alignment, without which loads aren't vectorized.
        if SPEC.d_head * given.dtype.element_ty.primitive_bitwidth % 128 == 0:
            rows = tl.multiple_of(rows, 16)
    return rows


@triton.jit
def _within(x, last):
    return tl.minimum(tl.maximum(x, 0), last)
