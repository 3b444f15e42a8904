"""fused.bin: named tensors, packed as the fused backend's products read them.

    header      "TXLFUSED", u32 version, u32 entries, u64 the directory's offset
    tensors     each at a multiple of 64 bytes
    directory   sorted by name: char name[68], u32 kind, rows, columns, u64 offset, bytes

All is little-endian. An integer's value stands in place of its offset. A matrix's layout is in
`backends/cpu/kernels/kernels.h`, and is the same for every instruction set, so the file is mapped as it lies.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION = 1
STRIP = 64
_HEADER, _ENTRY = struct.Struct("<8sIIQ"), struct.Struct("<68sIIIqQ")


class Kind(IntEnum):
    FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, SCALED_INT8 = range(6)
    FLOATS, INTEGER = 16, 17


class FusedFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest = file, hashlib.sha256()
        self._entries: dict[str, tuple[int, int, int, int, int]] = {}
        file.write(bytes(_HEADER.size))

    def integers(self, scope: str = "", **values: int) -> None:
        for name, value in values.items():
            self._entries[scope + name] = Kind.INTEGER, 0, 0, int(value), 0

    def floats(self, name: str, values: ArrayLike) -> None:
        flat = padded(np.ravel(values).astype("<f4"), 0, STRIP)
        self._entries[name] = Kind.FLOATS, 0, 0, *self._write([flat])

    def matrix(
        self, name: str, kind: Kind, shape: tuple[int, int], strips: Iterable[NDArray[Any]]
    ) -> None:
        self._entries[name] = kind, *shape, *self._write(strips)

    def alias(self, name: str, stored: str) -> None:
        """A tied matrix is stored once."""
        for suffix in ("", "_scales", "_sums"):
            if stored + suffix in self._entries:
                self._entries[name + suffix] = self._entries[stored + suffix]

    def close(self) -> None:
        # The C interface's saved streams carry this, so that another model refuses them.
        self._digest.update(self._directory())
        self.integers(identity=int.from_bytes(self._digest.digest()[:8], "little", signed=True))
        start, _ = self._write([np.frombuffer(self._directory(), np.uint8)])
        self._file.seek(0)
        self._file.write(_HEADER.pack(b"TXLFUSED", VERSION, len(self._entries), start))

    def _directory(self) -> bytes:
        return b"".join(_ENTRY.pack(n.encode(), *self._entries[n]) for n in sorted(self._entries))

    def _write(self, parts: Iterable[NDArray[Any]]) -> tuple[int, int]:
        self._file.write(bytes(-self._file.tell() % 64))
        start = self._file.tell()
        for part in map(np.ascontiguousarray, parts):
            self._digest.update(part.data)
            self._file.write(part.data)
        return start, self._file.tell() - start


def strips_of(matrix: NDArray[Any], kind: Kind) -> NDArray[Any]:
    """[rows, columns] as [strips, lines, 64, depth]."""
    depth = {Kind.BFLOAT16: 2, Kind.INT8: 4, Kind.INT4: 8}.get(kind, 1)
    whole = padded(padded(matrix, 0, depth), 1, STRIP)
    return whole.reshape(-1, depth, whole.shape[1] // STRIP, STRIP).transpose(2, 0, 3, 1)


def int4_strips(integers: NDArray[np.int8], scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    """A column's byte j holds rows j and j + 4 of a line. Each block's scales follow its lines."""
    nibbles = strips_of(integers.view(np.uint8) & 0xF, Kind.INT4)
    lines = (nibbles[..., :4] | nibbles[..., 4:] << 4).reshape(len(nibbles), len(scales), -1)
    by_block = np.ascontiguousarray(strips_of(scales, Kind.FLOAT32)[..., 0]).view(np.uint8)
    return np.concatenate([lines, by_block], axis=-1)


def padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    """With zeros, along one axis."""
    if not (missing := -array.shape[axis] % multiple):
        return array
    return np.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)])
