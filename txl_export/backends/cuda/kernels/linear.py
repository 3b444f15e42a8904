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
PART_FIELDS = tl.constexpr(7)


@triton.jit
def linear(
    x,
    slots,
    norm,
    normed,
    matrix,
    scales,
    bias,
    addend,
    residual,
    out,
    n_rows: tl.int32,
    run: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    depth: tl.int32,
    n_outputs: tl.int32,
    out_pitch: tl.int32,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """Computes out = activation(norm(x) @ matrix + bias + addend) + residual, and normed = norm(x).

    The rows of x are `width` wide and `pitch` apart. With `slots`, only the runs of `run` rows that
    it numbers are read. Without a matrix, it only norms. The grid is (row tiles, column tiles).
    """
    r, n = _tile(TILE)
    real = r < n_rows
    sources = r if slots is None else tl.load(slots + r // run, real, 0) * run + r % run
    rows = rows_of(x, sources, real, pitch)
    standard = statistics(rows, real, norm, width, pitch)
    if normed is not None:  # each program stores the columns that it has the number of
        _store(normed, r, n, n_rows, pitch, _inputs(rows, real, n, pitch, norm, standard))
    if matrix is not None:
        kept = tl.minimum(n, n_outputs - 1)
        y = product(rows, real, pitch, norm, standard, matrix, scales, kept, depth, TILE.depth)
        y += tl.load(bias + kept)[None, :]
        if addend is not None:
            y += _inputs(addend + r * out_pitch, real, n, out_pitch)
        y = _activate(y, ACTIVATION)
        if residual is not None:
            y += _inputs(residual + r * out_pitch, real, n, out_pitch)
        _store(out, r, n, n_rows, out_pitch, tl.where((n < n_outputs)[None, :], y, 0.0))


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
    TILE: tl.constexpr,
):
    """Joins the stream x and a branch y by a GRU's gate, as `export.folding` lays out its weights.

    Each column of h needs all of r, so each program computes r again. That saves two launches, and
    gated models are narrow.
    """
    r, n = _tile(TILE)
    real, x, y, kept = r < n_rows, x + r * pitch, y + r * pitch, tl.minimum(n, width - 1)
    weights = branch, bias, stream
    h = _times(y, real, branch, 2 * width + kept, pitch, TILE) + tl.load(bias + 2 * width + kept)
    for first in range(0, width, TILE.columns):
        k = first + tl.arange(0, TILE.columns)
        opened = _opening(x, y, real, weights, tl.minimum(k, width - 1), pitch, TILE)
        w = tl.load(reset + (kept * pitch)[:, None] + k[None, :], (k < pitch)[None, :], 0.0)
        h = dot((opened * _inputs(x, real, k, pitch)).to(w.dtype), tl.trans(w), h)
    z, old = _opening(x, y, real, weights, width + kept, pitch, TILE), _inputs(x, real, n, pitch)
    new = old + z * (_activate(h, "tanh") - old)
    _store(out, r, n, n_rows, pitch, tl.where((n < width)[None, :], new, 0.0))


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
    TILE: tl.constexpr,
):
    """Looks each token up in its cluster's table, and projects it if the cluster has a projection."""
    r, n = _tile(TILE)
    ids, y = tl.load(tokens + r, r < n_rows, -1), tl.zeros([TILE.rows, TILE.columns], tl.float32)
    for index in range(n_parts):
        table, scales, projection, first, count, depth, _ = part(parts, index)
        row, mine = ids - first, (ids >= first) & (ids < first + count)
        if tl.max(mine.to(tl.int32), 0) > 0:
            wanted = mine, projection, n, pitch, depth
            if QUANTIZED and scales != 0:
                scale = tl.load(pointer(scales, tl.float32) + row, mine, 0.0)[:, None]
                y += scale * _embedded(pointer(table, tl.int8) + row * depth, wanted, FLOAT, TILE)
            else:
                y += _embedded(pointer(table, FLOAT) + row * depth, wanted, FLOAT, TILE)
    _store(out, r, n, n_rows, pitch, y * SCALE)


@triton.jit
def part(parts, index):
    """Returns the fields of a row of `weights.Parts`: three addresses, and four numbers."""
    at = parts + index * PART_FIELDS
    first, count = tl.load(at + 3).to(tl.int32), tl.load(at + 4).to(tl.int32)
    depth, offset = tl.load(at + 5).to(tl.int32) * 16, tl.load(at + 6).to(tl.int32) * 16
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), first, count, depth, offset


@triton.jit
def pointer(address, TYPE: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), 16)


@triton.jit
def rows_of(x, r, real, pitch):
    """Returns where rows r start. An x of whole numbers lists the addresses of rows of float32."""
    IS_LIST: tl.constexpr = x.dtype.element_ty == tl.int64
    return pointer(tl.load(x + r, real, 0), tl.float32) if IS_LIST else x + r * pitch


@triton.jit
def statistics(x, real, norm, width, pitch):
    """Returns each row's mean, and the reciprocal of its standard deviation, if there is a norm."""
    mean, spread = tl.zeros(real.shape, tl.float32), tl.zeros(real.shape, tl.float32)
    if norm is not None:
        # One pass, measured from the row's first value so that a large mean cancels no digits.
        BLOCK: tl.constexpr = 4096 // real.shape[0]
        origin = tl.load(x, real, 0.0).to(tl.float32)
        for first in range(0, width, BLOCK):
            k = first + tl.arange(0, BLOCK)
            values = _inputs(x, real, k, pitch).to(tl.float32)
            values = tl.where((k < width)[None, :], values - origin[:, None], 0.0)
            mean += tl.sum(values, 1)
            spread += tl.sum(values * values, 1)
        mean /= width
        spread = tl.rsqrt(tl.maximum(spread / width - mean * mean, 0.0) + tl.load(norm + 2 * pitch))
        mean += origin
    return mean[:, None], spread[:, None]


@triton.jit
def product(x, real, pitch, norm, standard, matrix, scales, n, depth, BLOCK_K: tl.constexpr):
    """Returns the rows at x, through the norm if there is one, times rows n of the matrix."""
    INT4: tl.constexpr = matrix.dtype.element_ty == tl.uint8
    tl.static_assert(BLOCK_K == INT4_BLOCK or not INT4)
    sums, c = tl.zeros([real.shape[0], n.shape[0]], tl.float32), tl.arange(0, BLOCK_K)
    n = n.to(tl.int64)
    for first in range(0, depth, BLOCK_K):
        a = _inputs(x, real, first + c, pitch, norm, standard)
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
def _tile(TILE: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    return rows, tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)


@triton.jit
def _inputs(x, real, k, pitch, norm=None, standard=None):
    """Returns columns k of the rows. A norm is `pitch` scales, as many shifts, and its epsilon."""
    values = tl.load(x[:, None] + k[None, :], real[:, None] & (k < pitch)[None, :], 0)
    if norm is not None:
        scale, shift = tl.load(norm + k, k < pitch, 0.0), tl.load(norm + pitch + k, k < pitch, 0.0)
        values = (values.to(tl.float32) - standard[0]) * standard[1] * scale + shift
    return values


@triton.jit
def _store(out, r, n, n_rows, pitch, values):
    inside = (r < n_rows)[:, None] & (n < pitch)[None, :]
    tl.store(out + (r * pitch)[:, None] + n[None, :], values.to(out.dtype.element_ty), inside)


@triton.jit
def _times(x, real, matrix, n, depth, TILE: tl.constexpr):
    return product(x, real, depth, None, None, matrix, None, n, depth, TILE.depth)


@triton.jit
def _opening(x, y, real, weights, n, pitch, TILE: tl.constexpr):
    """Returns columns n of a gate's r and z."""
    branch, bias, stream = weights
    sums = _times(y, real, branch, n, pitch, TILE) + _times(x, real, stream, n, pitch, TILE)
    return tl.sigmoid(sums + tl.load(bias + n))


@triton.jit
def _embedded(rows, wanted, FLOAT: tl.constexpr, TILE: tl.constexpr):
    """Returns columns n of these embeddings. A projection has `pitch` outputs, padding included."""
    mine, projection, n, pitch, depth = wanted
    if projection == 0:
        found = _inputs(rows, mine, n, depth).to(tl.float32)
    else:
        matrix = pointer(projection, FLOAT)
        found = _times(rows, mine, matrix, tl.minimum(n, pitch - 1), depth, TILE)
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
