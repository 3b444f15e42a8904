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
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import table_rows
from txl_export.bundle.tensorfile import TensorEntry
from txl_export.bundle.weights import INT4_BLOCK, Weight

_WIDE = 64  # the rows and columns of a product's wide tile


def padded(width: int) -> int:
    """Returns a row's pitch, at which kernels can load it in whole vectors."""
    return -(-width // 16) * 16


def is_quantized(contract: Contract) -> bool:
    return contract.precision in ("int8", "int4")


def compute_dtype(contract: Contract) -> str:
    """Returns the type in which a GPU multiplies, and keeps its memories."""
    return ring_contract(contract).memory_dtype


def ring_contract(contract: Contract) -> Contract:
    """Returns the contract for our own rings, which nobody else sees."""
    return replace(
        contract.with_lengths, precision="fp16" if is_quantized(contract) else contract.precision
    )


def read(entry: TensorEntry, dtype: str | None = None) -> NDArray[Any]:
    """Returns a tensor, converted to `dtype`. bf16 is held as bits, which needs no ml_dtypes."""
    stored = "uint16" if entry.dtype == "bfloat16" else entry.dtype
    values = np.fromfile(entry.path, stored, math.prod(entry.shape), offset=entry.offset)
    if entry.dtype == "bfloat16" and dtype == "float32":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(entry.shape).astype(
        stored if dtype in (None, "bfloat16") else dtype, copy=False
    )


def pad(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the array with zeros after each row, up to its pitch."""
    missing = padded(array.shape[-1]) - array.shape[-1]
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def position_tables(contract: Contract, table: Weight, dtype: str) -> list[NDArray[Any]]:
    """Returns the attention operator's `positions` and `position_bias`."""
    rows = read(table.data, dtype)[:, :, table_rows(contract)].transpose(0, 2, 1)
    return [rows[..., : contract.config.d_head], rows[..., contract.config.d_head]]


@dataclass(frozen=True)
class Matrix:
    """A row of `depth` inputs for each output. int4 is uint8, as `kernels.linear` describes it."""

    dtype: str
    n_outputs: int
    depth: int
    values: Buffer
    scales: Buffer | None = None
    bias: Buffer | None = None

    @classmethod
    def of(cls, device: Device, weights: Sequence[Weight], bias: Weight | None = None) -> Matrix:
        """Returns matrices that are stored as [inputs, outputs], with their outputs side by side."""
        values = np.concatenate([_by_output(weight) for weight in weights])
        scales = [read(weight.scales).T for weight in weights if weight.scales]
        # Zeros where there is no bias, so that products with and without one share a kernel.
        biases = read(bias.data, "float32") if bias else np.zeros(0, np.float32)
        return cls(
            weights[0].data.dtype,
            len(values),
            values.shape[1] * (2 if weights[0].is_int4 else 1),
            device.store(values),
            device.store(np.concatenate(scales)) if scales else None,
            device.store(np.pad(biases, (0, len(values) - len(biases)))),
        )

    @classmethod
    def of_rows(cls, device: Device, dtype: str, rows: NDArray[Any]) -> Matrix:
        return cls(dtype, len(rows), padded(rows.shape[1]), device.store(pad(rows)))


def _by_output(weight: Weight) -> NDArray[Any]:
    stored = read(weight.data)
    if not weight.is_int4:
        return pad(stored.T)
    nibbles = np.stack([stored & 0xF, stored >> 4], axis=-1)
    halves = nibbles.reshape(len(stored), 2, INT4_BLOCK // 2, -1).transpose(1, 3, 0, 2)
    return (halves[0] | halves[1] << 4).reshape(weight.shape[1], -1)


class Tables:
    """The vocabulary's tables. One that the embedding and the head share is uploaded once."""

    def __init__(self, device: Device, contract: Contract) -> None:
        self._device, self._dtype = device, compute_dtype(contract)
        self._uploaded: dict[Weight, Matrix] = {}

    def __getitem__(self, table: Weight) -> Matrix:
        if table not in self._uploaded:
            dtype = "int8" if table.scales else self._dtype
            values = self._device.store(pad(read(table.data, dtype)))
            scales = self._device.store(read(table.scales)) if table.scales else None
            count, width = table.shape
            self._uploaded[table] = Matrix(dtype, count, padded(width), values, scales)
        return self._uploaded[table]


@dataclass(frozen=True)
class Part:
    """A run of ids, and their table."""

    table: Matrix
    first_id: int
    extra: Buffer | None  # the head's bias, or the embedding's projection
    offset: int = 0  # of the head's input within a row


def parts_table(device: Device, parts: Sequence[Part]) -> Buffer:
    """Describes the parts to a kernel, which then serves any vocabulary. Keep them alive."""
    rows = []
    for part in parts:
        table = part.table
        addresses = [
            each.address if each else 0 for each in (table.values, table.scales, part.extra)
        ]
        sizes = part.first_id, table.n_outputs, table.depth // 16, part.offset // 16, 0
        rows.append([*addresses, *sizes])
    return device.store(np.array(rows, np.int64))


@dataclass(frozen=True)
class Norm:
    """A layer norm's scales and then its shifts, each padded to a row's pitch."""

    values: Buffer
    eps: float

    @classmethod
    def of(cls, device: Device, contract: Contract, w: Mapping[str, Weight], name: str) -> Norm:
        scale, shift = read(w[f"{name}_norm_scale"].data), w.get(f"{name}_norm_shift")
        values = pad(np.stack([scale, read(shift.data) if shift else 0 * scale]))
        return cls(device.store(values), float(contract.config.norm_eps))

    def __index__(self) -> int:
        return self.values.address


@dataclass(frozen=True)
class Rows:
    """Activations on the GPU. Without a buffer, they are fp32 rows at addresses given apart."""

    buffer: Buffer | None
    dtype: str
    count: int
    width: int
    pitch: int


def multiply(
    device: Device,
    x: Rows,
    matrix: Matrix | None,
    out: Rows | None,
    activation: str = "none",
    norm: Norm | None = None,
    group: int = 1,
    **buffers: Buffer | None,
) -> None:
    """Queues `kernels.linear.linear`, whose other pointers are `buffers`."""
    columns = max(out.pitch if out else 0, x.pitch if buffers.get("normed") else 0)
    is_wide = -(-x.count // _WIDE) * -(-columns // _WIDE) >= device.gpu.multiprocessors
    buffers["norm"] = norm and norm.values
    if matrix:
        buffers |= {"matrix": matrix.values, "scales": matrix.scales, "bias": matrix.bias}
    spec = linear_spec(
        is_wide and x.count > 16,
        x.dtype if x.buffer else None,
        matrix and matrix.dtype,
        out and out.dtype,
        frozenset(name for name, buffer in buffers.items() if buffer),
        activation,
        norm and norm.eps,
        x.pitch % 16 == 0,
    )
    kernel = device.kernel(spec)
    sizes = {"n_rows": x.count, "group": group, "width": x.width, "pitch": x.pitch}
    sizes |= {
        "depth": matrix.depth if matrix else 0,
        "n_outputs": matrix.n_outputs if matrix else 0,
    }
    grid = -(-x.count // kernel.rows), -(-columns // kernel.columns)
    operands = {"x": x.buffer, "out": out and out.buffer, "out_pitch": out.pitch if out else 0}
    device.launch(kernel, grid, **operands, **sizes, **buffers)


@functools.cache
def linear_spec(
    is_wide: bool,
    x: str | None,
    matrix: str | None,
    out: str | None,
    pointers: frozenset[str],
    activation: str = "none",
    eps: float | None = None,
    is_aligned: bool = True,
) -> KernelSpec:
    types = {name: "int64" if name == "rows" else "float32" for name in pointers}
    types |= {"x": x, "matrix": matrix, "out": out}
    tiles = product_tiles(matrix, _WIDE if is_wide else 16, _WIDE if is_wide else 16)
    unaligned = () if is_aligned else ("pitch",)
    return KernelSpec.of("linear.linear", tiles, unaligned, EPS=eps, ACTIVATION=activation, **types)


def product_tiles(dtype: str | None, rows: int, columns: int) -> list[Tile]:
    """Returns tiles to try. A small one is deep, so that one row keeps many loads in flight."""
    if dtype == "uint8":
        return [Tile(rows, columns, INT4_BLOCK, stages=3), Tile(16, 16, INT4_BLOCK, warps=8)]
    depth = (128 if rows == 16 else 64) * 2 // max(2, DTYPES[dtype or "float32"].itemsize)
    depth = depth // 2 if columns > rows else depth
    return [Tile(rows, columns, depth, stages=3), Tile(16, columns, 16, warps=8)]
