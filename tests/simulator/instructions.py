"""What each instruction does. A pattern must match the whole opcode, so no modifier is overlooked.

A handler gets the pattern's groups, then the threads, then the instruction's operands.
"""

import functools
import operator
import re

import numpy as np
from ml_dtypes import bfloat16

from tests.simulator.memory import Fault

TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(bfloat16),
    "f32": np.dtype(np.float32),
    "pred": np.dtype(bool),
}
INTEGER, ANY = r"([bus]\d+)", r"([busf]\d+|pred)"
_HANDLERS = []


def instruction(pattern, together=None):
    def register(handler):
        _HANDLERS.append((re.compile(pattern), handler, together))
        return handler

    return register


@functools.cache
def handler_of(opcode):
    for pattern, handler, together in _HANDLERS:
        if match := pattern.fullmatch(opcode):
            return functools.partial(handler, *match.groups()), together
    raise Fault(f"unknown opcode {opcode}")


# Arithmetic


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b  # rounded towards zero


_ON_INTEGERS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_ON_FLOATS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma.rn": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "div.full": operator.truediv,
    "div.approx": operator.truediv,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "max.NaN": np.maximum,
    "ex2.approx": np.exp2,
    "rcp.approx": np.reciprocal,
    "rsqrt.approx": lambda a: 1 / np.sqrt(a),
    "copysign": lambda sign, a: np.copysign(a, sign),
}


@instruction(rf"({'|'.join(_ON_INTEGERS)})\.([bus]\d+|pred)")
def _integer(name, kind, threads, result, *operands):
    threads.write(result, _ON_INTEGERS[name](*[threads.read(x, kind) for x in operands]))


@instruction(rf"({'|'.join(_ON_FLOATS)})(\.ftz)?\.f32")
def _float(name, flushes, threads, result, *operands):
    values = _ON_FLOATS[name](*[threads.read(x, "f32") for x in operands])
    threads.write(result, values * (np.abs(values) >= 2.0**-126) if flushes else values)


@instruction(r"(?:mul|mad)\.wide\.([su])(16|32)")
def _wide_product(sign, bits, threads, result, a, b, addend="0"):
    narrow, wide = sign + bits, f"{sign}{2 * int(bits)}"
    product = threads.read(a, narrow).astype(TYPES[wide]) * threads.read(b, narrow)
    threads.write(result, product + threads.read(addend, wide))


@instruction(rf"mul\.hi\.{INTEGER}")
def _high_product(kind, threads, result, a, b):
    product = threads.read(a, kind).astype(object) * threads.read(b, kind).astype(object)
    threads.write(result, (product >> int(kind[1:])).astype(TYPES[kind]))


@instruction(rf"sh([lr])\.{INTEGER}")
def _shift(direction, kind, threads, result, a, amount):
    by = np.minimum(threads.read(amount, "u32"), 64).astype(TYPES[kind])
    threads.write(
        result, threads.read(a, kind) << by if direction == "l" else threads.read(a, kind) >> by
    )


@instruction(r"bfe\.([su](?:32|64))")
def _bit_field(kind, threads, result, a, start, length):
    spare = int(kind[1:]) - int(length)
    threads.write(result, threads.read(a, kind) << spare - int(start) >> spare)


@instruction(r"prmt\.b32")
def _permute_bytes(threads, result, a, b, selector):
    pool = np.stack([threads.read(a, "b32"), threads.read(b, "b32")], axis=1).view(np.int8)
    choices = threads.read(selector, "b32")[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(pool, choices & 7, axis=1)
    threads.write(result, np.where(choices & 8, chosen >> 7, chosen).view(np.uint32)[:, 0])


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.{ANY}")
def _compare(name, or_unordered, kind, threads, result, a, b):
    a, b = threads.read(a, kind), threads.read(b, kind)
    if kind[0] != "f":
        return threads.write(result, getattr(operator, name)(a, b))
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("num", "nan"):
        return threads.write(result, unordered ^ (name == "num"))
    holds = getattr(operator, name)(a, b)
    return threads.write(result, holds | unordered if or_unordered else holds & ~unordered)


@instruction(rf"selp\.{ANY}")
def _select(kind, threads, result, a, b, condition):
    chosen = threads.read(condition, "pred")
    threads.write(result, np.where(chosen, threads.read(a, kind), threads.read(b, kind)))


@instruction(rf"mov\.{ANY}")
def _move(kind, threads, result, source):
    if isinstance(source, list):  # packs
        parts = [threads.read(part, f"b{int(kind[1:]) // len(source)}") for part in source]
        threads.write(result, np.stack(parts, axis=1).view(TYPES[kind])[:, 0])
    elif isinstance(result, list):  # unpacks
        parts = threads.read(source, kind)[:, None].view(f"u{int(kind[1:]) // 8 // len(result)}")
        _write_columns(threads, result, parts)
    else:
        threads.write(result, threads.read(source, kind))


def _write_columns(threads, registers, columns):
    for register, column in zip(registers, columns.T, strict=True):
        if register != "_":
            threads.write(register, np.ascontiguousarray(column))


# Conversions


@instruction(r"cvt\.([su]\d+)\.([su]\d+)")
@instruction(r"cvt\.(f32)\.(b?f16)")
@instruction(r"cvt\.rn\.(b?f16|f32)\.(f32|[su]\d+)")
def _convert(to, kind, threads, result, a):
    threads.write(result, threads.read(a, kind).astype(TYPES[to]))


@instruction(r"cvt\.rn\.(b?f16)x2\.f32")
def _convert_pair(to, threads, result, high, low):
    pair = np.stack([threads.read(low, "f32"), threads.read(high, "f32")], axis=1)
    threads.write(result, pair.astype(TYPES[to]).view(np.uint32)[:, 0])


@instruction(r"cvt\.rna\.tf32\.f32")
def _round_to_tf32(threads, result, a):
    bits, is_finite = threads.read(a, "b32"), np.isfinite(threads.read(a, "f32"))
    threads.write(result, np.where(is_finite, bits + 0x1000 & 0xFFFFE000, bits))


@instruction(r"cvt\.rpi(?:\.ftz)?\.f32\.f32")
def _ceiling(threads, result, a):
    threads.write(result, np.ceil(threads.read(a, "f32")))


# Memory


def _addresses(threads, space, address, lanes):
    base, offset = address
    if space == "global":
        return threads.read(base, "s64")[lanes] + offset
    return threads.read(base, "u32")[lanes].astype(np.int64) + offset & 0xFFFFFFFF


def _memory(threads, space):
    return threads.traffic if space == "global" else threads.shared


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


@instruction(rf"ld\.param\.{INTEGER}")
def _load_parameter(kind, threads, result, address):
    threads.write(result, threads.read(address[0], kind))


@instruction(rf"ld\.(global|shared)(?:\.cg)?(?:\.v[24])?\.{INTEGER}")
def _load(space, kind, threads, result, address):
    registers, lanes = _as_list(result), threads.lanes
    values = np.zeros((threads.count, len(registers)), TYPES[kind])
    addresses = _addresses(threads, space, address, lanes)
    found = _memory(threads, space).read(threads, lanes, addresses, values[0].nbytes)
    values[lanes] = found.view(TYPES[kind])
    _write_columns(threads, registers, values)


@instruction(rf"st\.(global|shared)(?:\.v[24])?\.{INTEGER}")
def _store(space, kind, threads, address, source):
    lanes = threads.lanes
    values = np.stack([threads.read(x, kind)[lanes] for x in _as_list(source)], axis=1)
    addresses = _addresses(threads, space, address, lanes)
    _memory(threads, space).write(threads, lanes, addresses, values.view(np.uint8))


@instruction(r"atom\.global\.(?:gpu\.acq_rel|acq_rel\.gpu)\.add\.u32")
def _atomic_add(threads, result, address, amount):
    lanes, old = threads.lanes, np.zeros(threads.count, np.uint32)
    addresses, amounts = _addresses(threads, "global", address, lanes), threads.read(amount, "u32")
    old[lanes] = threads.traffic.add(threads, lanes, addresses, amounts[lanes])
    threads.write(result, old)


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def _start_copy(threads, target, source, size, source_size=None):
    lanes, n_bytes = threads.lanes, int(size, 0)
    wanted = threads.read(source_size or size, "u32")[lanes]
    if ((wanted != 0) & (wanted != n_bytes)).any():
        raise Fault("a partial copy, which isn't simulated")
    rows, reading = np.zeros((len(lanes), n_bytes), np.uint8), lanes[wanted > 0]
    sources = _addresses(threads, "global", source, reading)
    rows[wanted > 0] = threads.traffic.read(threads, reading, sources, n_bytes)
    targets = _addresses(threads, "shared", target, lanes)
    threads.shared.write(threads, lanes, targets, rows, threads.shared.IN_FLIGHT)
    threads.copies.append((lanes, targets, threads.commits[lanes], n_bytes))


@instruction(r"cp\.async\.commit_group")
def _commit_copies(threads):
    threads.commits[threads.lanes] += 1


@instruction(r"cp\.async\.wait_group")
def _wait_for_copies(threads, allowed):
    pending, threads.copies = threads.copies, []
    for lanes, targets, groups, n_bytes in pending:
        done = groups < threads.commits[lanes] - int(allowed)
        done &= True if threads.active is None else threads.active[lanes]
        threads.shared.land(threads, lanes[done], targets[done], n_bytes)
        if not done.all():
            threads.copies.append((lanes[~done], targets[~done], groups[~done], n_bytes))


# Blocks and warps


@instruction(r"bar\.sync", together="block")
def _barrier(threads, name):
    blocks = np.bincount(threads.block[threads.lanes], minlength=len(threads.barriers)) > 0
    threads.barriers += blocks
    threads.shared.synchronize(blocks)


@instruction(r"bar\.warp\.sync", together="warp")
def _warp_barrier(threads, members):
    """A warp's threads move in step here, so there is nothing to wait for."""


@instruction(r"shfl\.sync\.(bfly|idx|up)\.b32", together="warp")
def _shuffle(mode, threads, result, a, which, segment, members):
    if segment != ("0" if mode == "up" else "31"):
        raise Fault("a shuffle within part of a warp, which isn't simulated")
    lane, which = threads.all_lanes & 31, threads.read(which, "s32") & 31
    sources = {"bfly": lane ^ which, "idx": which, "up": lane - which * (lane >= which)}[mode]
    threads.write(result, threads.read(a, "b32")[threads.all_lanes - lane + sources])


@instruction(r"redux\.sync\.(add|min|max)\.([su]32)", together="warp")
def _reduce(name, kind, threads, result, a, members):
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[name]
    reduced = function.reduce(threads.read(a, kind).reshape(-1, 32), axis=1, dtype=TYPES[kind])
    threads.write(result, np.repeat(reduced, 32))


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", together="warp")
def _load_matrices(count, transposed, threads, registers, address):
    """Eight lanes name each matrix's rows. Lane l then holds columns 2 (l % 4) on of row l // 4."""
    warps, count = threads.lanes.reshape(-1, 32), int(count)
    naming = warps[:, : 8 * count].ravel()
    rows = threads.shared.read(threads, naming, _addresses(threads, "shared", address, naming), 16)
    matrices = rows.view(np.uint16).reshape(len(warps), count, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices)
    values = np.zeros((threads.count, count), np.uint32)
    values[warps] = matrices.view(np.uint32).reshape(len(warps), count, 32).swapaxes(1, 2)
    _write_columns(threads, registers, values)


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", together="warp")
@instruction(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.(tf32)\.tf32\.f32", together="warp")
def _multiply_matrices(kind, threads, results, a, b, c):
    """Each register of a warp is a tile of 8 rows, with four lanes to a row."""

    def tile(register):
        bits = threads.read(register, "b32")
        values = (bits & 0xFFFFE000).view(np.float32) if kind == "tf32" else bits.view(TYPES[kind])
        return values.astype(np.float32).reshape(threads.count // 32, 8, -1)

    right = np.concatenate([tile(b[0]), tile(b[1])], axis=2).swapaxes(1, 2)
    sums = [threads.read(register, "f32") for register in c]
    for half in (0, 1):  # rows 0 to 7, and 8 to 15
        product = np.concatenate([tile(a[half]), tile(a[half + 2])], axis=2) @ right
        for column, values in enumerate(product.reshape(-1, 2).T):
            sums[2 * half + column] = sums[2 * half + column] + values
    for register, values in zip(results, sums, strict=True):
        threads.write(register, values)
