"""Matrix products, with the norm before them and the activation and residual after them folded in.

A matrix has a row of `depth` inputs for each output, padded with zeros to a multiple of 16.
Quantized ones stay integers until they are in registers. Sizes are run-time arguments, so every
model shares these few kernels.
"""

# Triton reads annotations as part of a kernel's signature, and its tensors have no static types.
# mypy: ignore-errors

import triton
import triton.language as tl

from txl_export.backends.cuda.kernels.attention import dot

INT4_BLOCK = tl.constexpr(64)  # inputs that share a scale; byte b holds inputs b and b + 32 of them
PART_FIELDS = tl.constexpr(8)  # in `weights.parts_table`


@triton.jit
def linear(
    x,
    rows,
    norm,
    normed,
    matrix,
    scales,
    bias,
    addend,
    residual,
    out,
    n_rows: tl.int32,
    group: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    depth: tl.int32,
    n_outputs: tl.int32,
    out_pitch: tl.int32,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = activation(norm(x) @ matrix + bias + addend) + residual, and normed = norm(x).

    The rows of x are `width` wide and `pitch` apart. With `rows`, they are the runs of `group` rows
    that it numbers or, without x, the rows at its addresses. The grid is (row tiles, column tiles).
    """
    r = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    real, wide_r = r < n_rows, r.to(tl.int64)
    if x is None:
        sources = at_addresses(rows + r, real)
    elif rows is None:
        sources = x + wide_r * pitch
    else:
        sources = x + (tl.load(rows + r // group, real, 0) * group + r % group) * pitch
    mean, spread = statistics(sources, real, norm, width, pitch, EPS)

    if normed is not None:  # each program stores the columns that it has the number of
        inside = real[:, None] & (n < pitch)[None, :]
        values = _inputs(sources, real, n, pitch, norm, mean, spread)
        tl.store(normed + (wide_r * pitch)[:, None] + n[None, :], values, inside)
    if matrix is not None:
        kept = tl.minimum(n, n_outputs - 1)
        y = product(sources, real, pitch, norm, mean, spread, matrix, scales, kept, depth, BLOCK_K)
        if bias is not None:
            y += tl.load(bias + kept)[None, :]
        places = (wide_r * out_pitch)[:, None] + n[None, :]
        inside = real[:, None] & (n < out_pitch)[None, :]
        if addend is not None:
            y += tl.load(addend + places, inside, 0.0)
        y = _activate(y, ACTIVATION)
        if residual is not None:
            y += tl.load(residual + places, inside, 0.0)
        y = tl.where((n < n_outputs)[None, :], y, 0.0)
        tl.store(out + places, y.to(out.dtype.element_ty), inside)


@triton.jit
def gate(
    x,
    y,
    branch,
    bias,
    stream,
    reset,
    out,
    n_rows: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Joins the stream x and a branch y by a GRU's gate, as `export.folding` lays out its weights.

    Each column of h needs all of r, so each program computes r again. That saves two launches, and
    gated models are narrow.
    """
    r, c = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    real, offsets = r < n_rows, r.to(tl.int64) * pitch
    x, y, n = x + offsets, y + offsets, tl.program_id(1) * BLOCK_N + c
    kept = tl.minimum(n, width - 1)

    h = _affine(y, real, branch, bias, 2 * width + kept, pitch, BLOCK_K)
    for first in range(0, width, BLOCK_N):
        k = first + c
        of_r = tl.minimum(k, width - 1)
        opened = _affine(y, real, branch, bias, of_r, pitch, BLOCK_K)
        opened = tl.sigmoid(opened + _affine(x, real, stream, None, of_r, pitch, BLOCK_K))
        passed = opened * _inputs(x, real, k, pitch, None, 0.0, 0.0)
        w = tl.load(reset + (kept * pitch)[:, None] + k[None, :], (k < pitch)[None, :], 0.0)
        h = dot(passed.to(w.dtype), tl.trans(w), h)
    z = _affine(y, real, branch, bias, width + kept, pitch, BLOCK_K)
    z = tl.sigmoid(z + _affine(x, real, stream, None, width + kept, pitch, BLOCK_K))
    old = _inputs(x, real, n, pitch, None, 0.0, 0.0)
    new = tl.where((n < width)[None, :], old + z * (_activate(h, "tanh") - old), 0.0)
    tl.store(out + offsets[:, None] + n[None, :], new, real[:, None] & (n < pitch)[None, :])


@triton.jit
def embed(
    tokens,
    parts,
    out,
    n_rows: tl.int32,
    n_parts: tl.int32,
    pitch: tl.int32,
    SCALE: tl.constexpr,
    FLOAT: tl.constexpr,
    QUANTIZED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Looks each token up in its cluster's table, and projects it if the cluster has a projection."""
    r = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ids, y = tl.load(tokens + r, r < n_rows, -1), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for index in range(n_parts):
        table, scales, projection, first, count, depth, _ = part(parts, index)
        mine = (ids >= first) & (ids < first + count)
        if tl.max(mine.to(tl.int32), 0) > 0:
            row = (ids - first).to(tl.int64)
            if QUANTIZED and scales != 0:
                integers = pointer(table, tl.int8) + row * depth
                found = _embedded(integers, mine, projection, n, pitch, depth, FLOAT, BLOCK_K)
                y += found * tl.load(pointer(scales, tl.float32) + row, mine, 0.0)[:, None]
            else:
                floats = pointer(table, FLOAT) + row * depth
                y += _embedded(floats, mine, projection, n, pitch, depth, FLOAT, BLOCK_K)
    inside = (r < n_rows)[:, None] & (n < pitch)[None, :]
    tl.store(out + (r.to(tl.int64) * pitch)[:, None] + n[None, :], y * SCALE, inside)


@triton.jit
def part(parts, index):
    """Returns the fields of a row of `weights.parts_table`: three addresses, and four numbers."""
    at = parts + index * PART_FIELDS
    first, count = tl.load(at + 3).to(tl.int32), tl.load(at + 4).to(tl.int32)
    depth, offset = tl.load(at + 5).to(tl.int32) * 16, tl.load(at + 6).to(tl.int32) * 16
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), first, count, depth, offset


@triton.jit
def pointer(address, TYPE: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), 16)


@triton.jit
def at_addresses(addresses, real):
    return pointer(tl.load(addresses, real, 0), tl.float32)


@triton.jit
def statistics(x, real, norm, width, pitch, EPS: tl.constexpr):
    """Returns each row's mean, and the reciprocal of its standard deviation, if there is a norm."""
    mean, spread = tl.zeros(real.shape, tl.float32), tl.zeros(real.shape, tl.float32)
    if norm is not None:
        # One pass, measured from the row's first value so that a large mean cancels no digits.
        BLOCK: tl.constexpr = 4096 // real.shape[0]
        origin = tl.load(x, real, 0.0).to(tl.float32)
        for first in range(0, width, BLOCK):
            k = first + tl.arange(0, BLOCK)
            values = _inputs(x, real, k, pitch, None, 0.0, 0.0).to(tl.float32)
            values = tl.where((k < width)[None, :], values - origin[:, None], 0.0)
            mean += tl.sum(values, 1)
            spread += tl.sum(values * values, 1)
        mean /= width
        spread = tl.rsqrt(tl.maximum(spread / width - mean * mean, 0.0) + EPS)
        mean += origin
    return mean, spread


@triton.jit
def product(x, real, pitch, norm, mean, spread, matrix, scales, n, depth, BLOCK_K: tl.constexpr):
    """Returns the rows at x, through the norm if there is one, times rows n of the matrix."""
    INT4: tl.constexpr = matrix.dtype.element_ty == tl.uint8
    tl.static_assert(BLOCK_K == INT4_BLOCK or not INT4)
    sums, c = tl.zeros([real.shape[0], n.shape[0]], tl.float32), tl.arange(0, BLOCK_K)
    n = n.to(tl.int64)
    for first in range(0, depth, BLOCK_K):
        a = _inputs(x, real, first + c, pitch, norm, mean, spread)
        if INT4:
            pairs = matrix + (n * (depth // INT4_BLOCK) + first // INT4_BLOCK) * 32
            w = tl.load(pairs[:, None] + (c % 32)[None, :]).to(tl.int8, bitcast=True)
            w = (tl.where((c < 32)[None, :], w << 4, w) >> 4).to(tl.float16)
            scale = tl.load(scales + n * (depth // INT4_BLOCK) + first // INT4_BLOCK)
            sums += dot(a.to(tl.float16), tl.trans(w), None) * scale[None, :]
        else:
            k = (first + c)[None, :]
            w = tl.load(matrix + (n * depth)[:, None] + k, k < depth, 0)
            w = w if scales is None else w.to(tl.float16)
            sums = dot(a.to(w.dtype), tl.trans(w), sums)
    if scales is not None and not INT4:
        sums *= tl.load(scales + n)[None, :]
    return sums


@triton.jit
def _inputs(x, real, k, pitch, norm, mean, spread):
    """Returns columns k of the rows. A norm is its scales, and then its shifts, `pitch` of each."""
    values = tl.load(x[:, None] + k[None, :], real[:, None] & (k < pitch)[None, :], 0)
    if norm is not None:
        scale, shift = tl.load(norm + k, k < pitch, 0.0), tl.load(norm + pitch + k, k < pitch, 0.0)
        standard = (values.to(tl.float32) - mean[:, None]) * spread[:, None]
        values = standard * scale[None, :] + shift[None, :]
    return values


@triton.jit
def _affine(x, real, matrix, bias, n, pitch, BLOCK_K: tl.constexpr):
    y = product(x, real, pitch, None, 0.0, 0.0, matrix, None, n, pitch, BLOCK_K)
    return y if bias is None else y + tl.load(bias + n)[None, :]


@triton.jit
def _embedded(rows, mine, projection, n, pitch, depth, FLOAT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Returns columns n of these embeddings. A projection has `pitch` outputs, padding included."""
    if projection == 0:
        found = _inputs(rows, mine, n, depth, None, 0.0, 0.0).to(tl.float32)
    else:
        matrix, kept = pointer(projection, FLOAT), tl.minimum(n, pitch - 1)
        found = product(rows, mine, depth, None, 0.0, 0.0, matrix, None, kept, depth, BLOCK_K)
    return found


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x
