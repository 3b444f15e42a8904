"""Safetensors files, the one container for tensors on disk.

The safetensors library reads what this writes. We don't call it, because it holds all tensors in
memory while it writes, and doesn't tell their offsets, which ONNX graphs and GPU uploads need.
"""

from __future__ import annotations

import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.bundle.dtypes import DTYPES
from txl_export.errors import InputError

_METADATA, _PADDING = "__metadata__", "padding_"
_ALIGNMENT = 64  # a cache line, so that mapped tensors suit vector loads
_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor lies."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int  # from the start of the file

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read(self, rows: range | None = None) -> NDArray[Any]:
        """Returns a copy of it, or of a run of its rows. A mapping would keep the file in memory."""
        dtype, rest = DTYPES[self.dtype].numpy, self.shape[1:]
        rows = range(self.shape[0]) if rows is None else rows
        start = self.offset + rows.start * math.prod(rest) * dtype.itemsize
        values = np.fromfile(self.path, dtype, len(rows) * math.prod(rest), offset=start)
        return values.reshape(len(rows), *rest)


def write_tensors(
    path: Path, tensors: Iterable[tuple[str, NDArray[Any]]], metadata: Mapping[str, object]
) -> None:
    """Writes each tensor as it comes. One that repeats the last name adds rows to that tensor.

    The metadata is read last, so the tensors' generator may add to it.
    """
    header: dict[str, Any] = {}

    def append(name: str, array: NDArray[Any]) -> None:
        entry = header.setdefault(
            name,
            {
                "dtype": DTYPES[array.dtype.name].safetensors,
                "shape": [0, *array.shape[1:]],
                "data_offsets": [data.tell(), 0],
            },
        )
        data.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        entry["shape"][0] += len(array)
        entry["data_offsets"][1] = data.tell()

    with tempfile.TemporaryFile(dir=path.parent) as data, path.open("wb") as file:
        for name, array in tensors:
            if name not in header and (gap := -data.tell() % _ALIGNMENT):
                append(f"{_PADDING}{len(header)}", np.zeros(gap, np.uint8))  # holes aren't allowed
            append(name, array)
        described = {_METADATA: {key: str(value) for key, value in metadata.items()}, **header}
        text = json.dumps(described, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        file.write(len(text).to_bytes(8, "little") + text)
        data.seek(0)
        shutil.copyfileobj(data, file, 2**24)


def read_entries(path: Path, remedy: str) -> tuple[dict[str, TensorEntry], dict[str, str]]:
    """Returns a file's tensors, each known to lie within it, and its metadata."""
    try:
        with path.open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            header = json.loads(file.read(min(length, size, limits.MAX_JSON_BYTES)))
        metadata, entries = dict(header.pop(_METADATA, {})), {}
        for name, described in header.items():
            (start, stop), shape = described["data_offsets"], tuple(described["shape"])
            entry = TensorEntry(name, _NAMES[described["dtype"]], shape, path, 8 + length + start)
            counts = all(type(n) is int and n >= 0 for n in (start, *shape))
            if not (counts and shape and stop - start == entry.n_bytes <= size - entry.offset):
                raise ValueError(f"{name} doesn't fit")
            if not name.startswith(_PADDING):
                entries[name] = entry
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated or altered, or of another kind; {remedy}") from error
    return entries, metadata
