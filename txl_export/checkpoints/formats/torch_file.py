"""What `torch.save` writes: a zip archive since torch 1.6, and a row of pickles before that."""

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from txl_export import limits
from txl_export.checkpoints.formats import (
    StoredTensor,
    damaged,
    is_count,
    pickles,
    read_bytes,
    sniff,
    truncated,
)
from txl_export.checkpoints.formats.pickles import Record, fields_of, read_pickle
from txl_export.errors import InputError

# By the name of torch's storage class, which is usually the type's own.
_NAMESAKES = ("BFloat16", "Half", "Float", "Double", "Bool", "Short", "Int", "Long")
_DTYPES = {name: getattr(torch, name.lower()) for name in _NAMESAKES}
_DTYPES |= {"Byte": torch.uint8, "Untyped": torch.uint8, "Char": torch.int8}
_DTYPES |= {"ComplexFloat": torch.cfloat, "ComplexDouble": torch.cdouble}
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch.nn.parameter.Parameter")
_ZIP_ENTRY = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding
_MAX_DIMENSIONS = 16


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: torch.dtype
    length: int


@dataclass(frozen=True)
class _Extent:
    start: int
    size: int
    crc: int = 0  # 0 where none was recorded


class TorchFile:
    """`root` is the saved object as inert data. No tensor is read until it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._storages: dict[str, _Storage] = {}
        self._members: dict[str, _Extent] | None = None
        kind = sniff(path)
        if kind == "torch-zip":
            self._members = _zip_members(path)
            pickled = io.BytesIO(self._read(self._members["data.pkl"]).numpy().tobytes())
            self.root = read_pickle(pickled, path, self._resolve)
            return
        with path.open("rb") as file:
            if kind == "torch-legacy":
                _magic, _version, system = (read_pickle(file, path) for _ in range(3))
                if fields_of(system).get("little_endian") is False:
                    raise _big_endian(path)
            self.root = read_pickle(file, path, self._resolve)
            self._end_of_root = file.tell()

    def flatten(self) -> tuple[dict[str, StoredTensor], dict[str, Record]]:
        """Returns tensors by their dotted paths, and modules by prefix: "", "layers.0." and so on."""
        objects = [(path, v) for path, v in pickles.walk(self.root) if isinstance(v, Record)]
        modules = [(path, v) for path, v in objects if pickles.is_module(v)]
        values: dict[str, Any] = {path.removesuffix("."): value for path, value in objects}
        for prefix, module in modules:
            if len(modules) > limits.MAX_PICKLED_MODULES or len(prefix) > pickles.MAX_NAME_LENGTH:
                raise InputError(
                    f"{self.path} has modules that contain each other; save a state dict"
                )
            children = _members(module, "_modules").items()
            modules += [(f"{prefix}{name}.", c) for name, c in children if isinstance(c, Record)]
            values |= {prefix + name: value for name, value in _state_of(module).items()}
        return {k: tensor for k, v in values.items() if (tensor := self._tensor(v))}, dict(modules)

    def _tensor(self, value: object) -> StoredTensor | None:
        """The tensor that a value within `root` stands for, if it is one."""
        if array := pickles.pickled_array(value):
            return StoredTensor(array.shape, value, partial(self._read_array, array))
        if isinstance(value, Record) and value.name.startswith(_PARAMETERS) and value.args:
            value = value.args[0]
        match value:
            case Record(name, (Record(rebuild), _, tuple(args), *_)) if name in _SUBCLASSES:
                value = Record(rebuild, args)
        if not isinstance(value, Record) or value.name not in _TENSORS:
            return None
        match value.args:
            case (_Storage() as storage, int(first), tuple(shape), tuple(strides), *_):
                fits = len(shape) == len(strides) <= _MAX_DIMENSIONS
            case (Record(), *_):  # quantised, or in some other storage that no weights have
                return None
            case _:
                fits = False
        if not fits or not all(map(is_count, (first, *shape, *strides))):
            raise damaged(self.path, "a tensor's description is malformed")
        last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        span = 0 if 0 in shape else last + 1
        stored = self._extents.get(storage.key)
        start, size = first * storage.dtype.itemsize, span * storage.dtype.itemsize
        if stored is None or start + size > stored.size:
            raise damaged(self.path, "a tensor lies outside the stored data")
        extent = stored if size == stored.size else _Extent(stored.start + start, size)

        def read() -> Tensor:
            return self._read(extent).view(storage.dtype).as_strided(shape, strides)

        return StoredTensor(shape, (self.path, extent, shape, strides), read)

    def _read_array(self, array: pickles.PickledArray) -> Tensor:
        data = array.data
        if isinstance(data, pickles.LongString):
            start = data.start + (self._members["data.pkl"].start if self._members else 0)
            data = read_bytes(self.path, start, data.size).numpy().tobytes()
        values = array.values(data)
        if values is None:
            raise damaged(self.path, "an array doesn't hold values of its stated shape")
        return torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))

    def _read(self, extent: _Extent) -> Tensor:
        data = read_bytes(self.path, extent.start, extent.size)
        if extent.crc and zlib.crc32(data.numpy().data) != extent.crc:
            raise damaged(self.path, "a checksum doesn't match")
        return data

    def _resolve(self, persistent_id: Any) -> object:
        match persistent_id:
            case ("module", Record() as module_class, *_source):
                return module_class
            # The device, CUDA or not, makes no difference to the bytes.
            case ("storage", Record(name=name), str(key), _device, int(length), *view):
                if not is_count(length) or any(view):
                    raise ValueError("malformed storage")
                dtype = _DTYPES.get(name.rpartition(".")[2].removesuffix("Storage"))
                if dtype is None and self._members is not None:
                    return Record(name)
                if dtype is None:  # its size is unknown, and so is the place of all after it
                    raise InputError(
                        f"{self.path} holds {name[:60]!r} tensors; save it with plain float weights"
                    )
                return self._storages.setdefault(key, _Storage(key, dtype, length))
        raise ValueError("unknown persistent id")

    @cached_property
    def _extents(self) -> dict[str, _Extent]:
        if self._members is not None:
            return {name.removeprefix("data/"): extent for name, extent in self._members.items()}
        with self.path.open("rb") as file:
            file.seek(self._end_of_root)
            keys = read_pickle(file, self.path)
            position = file.tell()
        if not isinstance(keys, list) or not all(
            isinstance(key, str) and key in self._storages for key in keys
        ):
            raise damaged(self.path, "its list of tensors is malformed")
        extents = {}
        for storage in map(self._storages.__getitem__, keys):
            position += 8  # each starts with its length
            extents[storage.key] = _Extent(position, storage.length * storage.dtype.itemsize)
            position += extents[storage.key].size
        if position > self.path.stat().st_size:
            raise truncated(self.path)
        return extents


def _zip_members(path: Path) -> dict[str, _Extent]:
    """Where each member's bytes lie, by its name within the archive's one folder."""
    members = {}
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = {e.filename.partition("/")[2]: e for e in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise truncated(path) from error  # the directory is the last thing written
        if "constants.pkl" in entries:
            raise InputError(f"{path} is a TorchScript program; give the checkpoint it came from")
        if "data.pkl" not in entries or any(entry.compress_type for entry in entries.values()):
            raise InputError(
                f"{path} is a zip archive that torch.save didn't write; unpack it first"
            )
        for name, entry in entries.items():
            if not 0 <= entry.header_offset <= path.stat().st_size - _ZIP_ENTRY.size:
                raise damaged(path, "its directory points outside it")
            file.seek(entry.header_offset)
            start = sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)), file.tell())
            members[name] = _Extent(start, entry.file_size, entry.CRC)
            if name == "byteorder" and file.seek(start) and file.read(3) == b"big":
                raise _big_endian(path)
    return members


def _big_endian(path: Path) -> InputError:
    return InputError(f"{path} is big-endian; load and save it on a little-endian machine")


def _state_of(module: Record) -> dict[str, Any]:
    """What a state dict would hold, and the frequencies even where it wouldn't."""
    transient = fields_of(module).get("_non_persistent_buffers_set")
    if isinstance(transient, Record) and transient.args:
        transient = transient.args[0]
    skipped = transient if isinstance(transient, list) else []
    buffers = _members(module, "_buffers")
    kept = {k: v for k, v in buffers.items() if k == "inv_freq" or k not in skipped}
    return _members(module, "_parameters") | kept


def _members(module: Record, group: str) -> dict[str, Any]:
    members = fields_of(fields_of(module).get(group))
    return {name: value for name, value in members.items() if isinstance(name, str)}
