"""A bundle's weights as the kernels read them, and the products that use them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda.compiler import KernelSpec, Tile
from txl_export.backends.cuda.device import Buffer, Device
from txl_export.bundle import Contract
from txl_export.bundle.operator import table_rows
from txl_export.bundle.tensorfile import TensorEntry
from txl_export.bundle.weights import Weight
from txl_export.model.config import INT4_BLOCK

NARROW, WIDE = 16, 64  # the rows and columns of a product's two tiles
_OPTIONAL = ("slots", "norm", "normed", "scales", "addend", "residual")


def padded(width: int) -> int:
    """Returns a row's pitch, at which kernels can load it in whole vectors."""
    return -(-width // 16) * 16


def pad(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the rows with zeros after each, up to its pitch."""
    missing = padded(array.shape[1]) - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing)]) if missing else array


def is_quantized(contract: Contract) -> bool:
    return contract.precision in ("int8", "int4")


def ring_contract(contract: Contract) -> Contract:
    """Returns the contract for our own rings. Its `memory_dtype` is the one that products take."""
    precision = "fp16" if is_quantized(contract) else contract.precision
    return replace(contract.with_lengths, precision=precision)


def read(entry: TensorEntry, dtype: str | None = None) -> NDArray[Any]:
    """Returns a tensor, converted to `dtype`. bf16 is held as bits, which needs no ml_dtypes."""
    stored = "uint16" if entry.dtype == "bfloat16" else entry.dtype
    values = np.fromfile(entry.path, stored, math.prod(entry.shape), offset=entry.offset)
    if entry.dtype == "bfloat16" and dtype == "float32":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return (values if dtype in (None, entry.dtype) else values.astype(dtype)).reshape(entry.shape)


def position_tables(contract: Contract, table: Weight, dtype: str) -> dict[str, NDArray[Any]]:
    """Returns the attention operator's two constant inputs."""
    rows, d_head = read(table.data, dtype)[:, :, table_rows(contract)], contract.config.d_head
    return {"positions": rows[:, :d_head].transpose(0, 2, 1), "position_bias": rows[:, d_head]}


def upload_norm(device: Device, contract: Contract, w: Mapping[str, Weight], name: str) -> Buffer:
    scale, shift = read(w[f"{name}_norm_scale"].data), w.get(f"{name}_norm_shift")
    epsilon = np.full_like(scale, contract.config.norm_eps)
    return device.store(pad(np.stack([scale, read(shift.data) if shift else 0 * scale, epsilon])))


class Matrix:
    """A padded row of inputs for each output. int4 is uint8, as `kernels.linear` describes it."""

    def __init__(
        self,
        device: Device,
        dtype: str,
        rows: NDArray[Any],
        scales: NDArray[Any] | None = None,
        bias: Weight | None = None,
    ) -> None:
        self.dtype, self.n_outputs, self.values = dtype, len(rows), device.store(pad(rows))
        self.depth = padded(rows.shape[1]) * (2 if dtype == "uint8" else 1)
        self.scales = None if scales is None else device.store(scales)
        # Zeros where there is no bias, so that products with and without one share a kernel.
        biases = read(bias.data, "float32") if bias else np.zeros(0, np.float32)
        self.bias = device.store(np.pad(biases, (0, len(rows) - len(biases))))

    @classmethod
    def of(cls, device: Device, w: Mapping[str, Weight], *names: str) -> Matrix:
        """Returns those of these matrices that a layer has, with their outputs side by side."""
        weights = [w[name] for name in names if name in w]
        rows = np.concatenate([_by_output(weight) for weight in weights])
        scales = [read(weight.scales).T for weight in weights if weight.scales]
        dtype, bias = weights[0].data.dtype, w.get(f"{names[0]}_bias")
        return cls(device, dtype, rows, np.concatenate(scales) if scales else None, bias)


def _by_output(weight: Weight) -> NDArray[Any]:
    stored = read(weight.data)
    if not weight.is_int4:
        return stored.T
    nibbles = np.stack([stored & 0xF, stored >> 4], axis=-1)
    halves = nibbles.reshape(len(stored), 2, INT4_BLOCK // 2, -1).transpose(1, 3, 0, 2)
    return (halves[0] | halves[1] << 4).reshape(weight.shape[1], -1)


def upload_tables(device: Device, contract: Contract, w: Mapping[str, Weight]) -> dict[str, Matrix]:
    """Returns the vocabulary's tables. One that the embedding and the head share is uploaded once."""

    @functools.cache
    def uploaded(table: Weight) -> Matrix:
        dtype = "int8" if table.scales else ring_contract(contract).memory_dtype
        scales = read(table.scales) if table.scales else None
        return Matrix(device, dtype, read(table.data, dtype), scales)

    return {name: uploaded(table) for name, table in w.items() if "_table" in name}


class Parts:
    """Describes runs of ids to a kernel, which then serves any vocabulary.

    Each part is its table, the head's bias or the embedding's projection, its first id, and where
    in a row the head's input for it starts.
    """

    def __init__(
        self, device: Device, parts: Sequence[tuple[Matrix, Buffer | None, int, int]]
    ) -> None:
        rows = [
            [t.values, t.scales or 0, extra or 0, first, t.n_outputs, t.depth // 16, offset // 16]
            for t, extra, first, offset in parts
        ]
        self.parts, self.buffer = parts, device.store(np.array(rows, np.int64))


@dataclass(frozen=True)
class Rows:
    """Activations on the GPU. If their type is int64, they are the addresses of rows of float32."""

    buffer: Buffer
    count: int
    width: int
    dtype: str = "float32"
    is_padded: bool = True

    @property
    def pitch(self) -> int:
        return padded(self.width) if self.is_padded else self.width

    def __index__(self) -> int:
        return self.buffer.address


def multiply(
    device: Device, x: Rows, matrix: Matrix | None, out: Rows, activation: str = "none", **more: Any
) -> None:
    """Queues `kernels.linear.linear` with `more` of its arguments. With no matrix, it only norms."""
    if matrix:
        more |= {"matrix": matrix.values, "scales": matrix.scales, "bias": matrix.bias}
    else:
        more["normed"] = out
    columns = max(out.pitch, x.pitch if more.get("normed") else 0)
    fills_chip = -(-x.count // WIDE) * -(-columns // WIDE) >= device.gpu.multiprocessors
    size = WIDE if fills_chip and x.count > NARROW else NARROW
    types = x.dtype, matrix.dtype if matrix else None, out.dtype
    given = tuple(name for name in _OPTIONAL if more.get(name))
    kernel = device.kernel(linear_spec(size, *types, given, activation, x.pitch % 16 == 0))
    sizes = {"n_rows": x.count, "width": x.width, "pitch": x.pitch, "out_pitch": out.pitch}
    sizes |= {"depth": matrix.depth, "n_outputs": matrix.n_outputs} if matrix else {}
    grid = -(-x.count // kernel.rows), -(-columns // kernel.columns)
    device.launch(kernel, grid, x=x, out=out, **sizes, **more)


@functools.cache
def linear_spec(
    size: int,
    x: str,
    matrix: str | None,
    out: str,
    given: tuple[str, ...],
    activation: str = "none",
    is_aligned: bool = True,
) -> KernelSpec:
    absent = {name: None for name in _OPTIONAL if name not in given}
    fixed = {"ACTIVATION": activation, "unaligned": () if is_aligned else ("pitch",), **absent}
    tiles = product_tiles(matrix, size, size)
    return KernelSpec.of("linear.linear", *tiles, x=x, matrix=matrix, out=out, **fixed)


def product_tiles(dtype: str | None, rows: int, columns: int) -> list[Tile]:
    """Returns tiles to try. A small one is deep, so that one row keeps many loads in flight."""
    if dtype == "uint8":
        return [Tile(rows, columns, INT4_BLOCK, stages=3), Tile(16, 16, INT4_BLOCK, warps=8)]
    depth = (128 if columns == NARROW else 64) // (2 if dtype == "float32" else 1)
    whole = [Tile(rows, columns, depth, warps=warps, stages=3) for warps in (4, 8)]
    return [*whole, Tile(16, columns, 16, warps=8)]
