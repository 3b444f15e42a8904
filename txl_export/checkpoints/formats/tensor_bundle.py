"""TensorFlow's checkpoint format, read without TensorFlow.

PREFIX.index is a LevelDB table from each variable's name to a protocol buffer, which says where
in PREFIX.data-* the values lie.
"""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from txl_export import limits, optional
from txl_export.checkpoints import formats
from txl_export.checkpoints.formats import Message, StoredTensor, damaged, number, parse_message
from txl_export.errors import InputError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MAX_NAME_BYTES = 1_024
_CHECKSUM_CHUNK = 2**20
_DTYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}

# Field numbers of BundleHeaderProto, BundleEntryProto and TensorShapeProto.
_N_SHARDS, _BIG_ENDIAN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_DIMENSION, _DIMENSION_SIZE = 2, 1


def read_tensor_bundle(index: Path) -> dict[str, StoredTensor]:
    formats.check_size(index, limits.MAX_TENSORFLOW_INDEX_BYTES, "a TensorFlow index")
    table = index.read_bytes()
    if len(table) < _FOOTER_BYTES or not table.endswith(_MAGIC):
        raise formats.truncated(index)
    try:
        entries = {key.decode(): parse_message(value) for key, value in _table_entries(table)}
        header = entries.pop("")
        if number(header, _BIG_ENDIAN):
            raise InputError(f"{index} is big-endian; save it on a little-endian machine")
        n_shards = number(header, _N_SHARDS)
        return {name: _stored(index, n_shards, name, entry) for name, entry in entries.items()}
    except InputError:
        raise
    except (DecodeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise damaged(index, "its table of variables is malformed") from error


def _stored(index: Path, n_shards: int, name: str, entry: Message) -> StoredTensor:
    if entry[_SLICES]:
        raise InputError(f"{index} stores {name!r} in partitions; save it without a partitioner")
    dimensions = [d for shape in entry[_SHAPE] for d in parse_message(shape)[_DIMENSION]]
    shape = tuple(number(parse_message(dimension), _DIMENSION_SIZE) for dimension in dimensions)
    path = index.with_suffix(f".data-{number(entry, _SHARD):05d}-of-{n_shards:05d}")
    code, offset, size, crc = (number(entry, field) for field in (_DTYPE, _OFFSET, _SIZE, _CRC))
    if not path.is_file():
        raise InputError(f"{path} is missing; put it beside {index.name}")
    if offset + size > path.stat().st_size:
        formats.sniff(path)
        raise formats.truncated(path)

    def read() -> Tensor:
        if (dtype := _DTYPES.get(code)) is None:
            raise InputError(
                f"{path}: tensor {name!r} doesn't hold floats; give unquantised weights"
            )
        if size != math.prod(shape) * dtype.itemsize:
            raise damaged(path, f"{name!r} doesn't hold floats of its stated shape")
        data = formats.read_bytes(path, offset, size)
        if _checksum(data.numpy().data) != crc:
            raise damaged(path, f"the checksum of {name!r} doesn't match")
        return data.view(dtype).view(shape)

    return StoredTensor(shape, (path, name), read)


def _checksum(data: bytes | memoryview) -> int:
    """CRC-32C, rotated and offset as LevelDB stores it."""
    crc32c = optional.require("google_crc32c", "a TensorFlow checkpoint", "google-crc32c")
    crc = 0
    for start in range(0, len(data), _CHECKSUM_CHUNK):
        crc = crc32c.extend(crc, bytes(data[start : start + _CHECKSUM_CHUNK]))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _table_entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _metadata, directory = _extent(footer), _extent(footer)
    end = 0
    for _, handle in _block_entries(table, directory):
        extent = _extent(io.BytesIO(handle))
        if extent.start < end:
            raise ValueError("blocks overlap")
        end = extent.stop
        yield from _block_entries(table, extent)


def _block_entries(table: bytes, extent: slice) -> Iterator[tuple[bytes, bytes]]:
    """A block is its entries, then a list of restart points; a type and a checksum follow it."""
    block, trailer = table[extent], table[extent.stop : extent.stop + 5]
    compressed, crc = trailer[0], int.from_bytes(trailer[1:], "little")
    if compressed or _checksum(block + trailer[:1]) != crc:
        raise ValueError("bad block")
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, fresh, value_size = _varint(stream), _varint(stream), _varint(stream)
        if shared + fresh > _MAX_NAME_BYTES:
            raise ValueError("name too long")
        key = key[:shared] + stream.read(fresh)
        yield key, stream.read(value_size)


def _extent(stream: io.BytesIO) -> slice:
    start = _varint(stream)
    return slice(start, start + _varint(stream))


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("varint too long")
