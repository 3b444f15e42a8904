"""Notices files that were cut short or altered, and references that lead out of a folder."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from txl_export.errors import InputError

_LENGTH_DELIMITED = 2
_MAX_NESTING = 100  # protobuf's own limit


def describe_file(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()  # hashlib.file_digest needs Python 3.11, and JetPack 6 has 3.10
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}


def digest_of(value: object) -> str:
    """The same for equal JSON, however it is spaced or ordered."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_file(folder: Path, name: str, expected: Mapping[str, Any], remedy: str) -> Path:
    """The path of a listed file, once it is known to lie in the folder and to be whole."""
    path = folder / name
    try:
        if Path(name).name != name or path.resolve().parent != folder.resolve():
            raise InputError(
                f"{name!r} leads out of {folder}; copy the folder with links resolved, or {remedy}"
            )
        if not path.is_file():
            raise InputError(f"{path} is missing; copy the whole folder, or {remedy}")
        if (size := path.stat().st_size) != expected["bytes"]:
            raise InputError(
                f"{path} is truncated or altered: it has {size:,} bytes, not {expected['bytes']}; "
                f"copy it again, or {remedy}"
            )
        if describe_file(path)["sha256"] != expected["sha256"]:
            raise InputError(
                f"{path} was altered: its checksum differs; copy it again, or {remedy}"
            )
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:  # a loop of links, or a NUL in the name
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"can't read {path}: {reason}; copy it again, or {remedy}") from error
    return path


def external_files(message: bytes, depth: int = 0) -> set[bytes]:
    """The files that an ONNX graph takes tensors from, at any depth, read without the onnx package.

    Each is named in a key-value message whose key is "location".
    """
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    if b"location" not in message or depth > _MAX_NESTING:
        return set()
    try:
        parsed = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:  # a string or a tensor's bytes
        return set()
    fields = [(f.field_number, f.data) for f in parsed if f.wire_type == _LENGTH_DELIMITED]
    found = (
        {data for number, data in fields if number == 2} if (1, b"location") in fields else set()
    )
    return found.union(*(external_files(data, depth + 1) for _, data in fields))
