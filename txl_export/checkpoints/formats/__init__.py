"""File formats, read lazily and without running anything that they name.

Here is what they share: telling a file's format, and a tensor whose values are still on disk.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import webencodings
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from torch import Tensor

from txl_export import limits
from txl_export.errors import InputError
from txl_export.storage.jsonfile import read_json

Message = defaultdict[int, list[Any]]  # a protocol buffer by field number, which needs no schema
Format = Literal["torch-zip", "torch-legacy", "pickle", "safetensors", "json", "other"]

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LFS_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/")
_WEB_PAGE = re.compile(r"<(!doctype html|html[\s>]|head>|body[\s>]|\?xml\s|!--\s)", re.IGNORECASE)
_ARCHIVE = re.compile(
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", re.DOTALL
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# Protocols 0 and 1 have no header and can look like a list of words, so the name has to agree.
_OLD_PICKLE = re.compile(rb"[(}\]c]")
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    place: Hashable  # equal for two names of the same stored values
    read: Callable[[], Tensor]  # in the stored type, in memory of its own


def sniff(path: Path) -> Format:
    """Returns a file's format, and refuses by name the usual accidents of a download."""
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "doesn't exist"
        raise InputError(f"{path} {state}; check the path")
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise InputError(f"{path} is empty; download or copy it again")
    # First, because the length that it starts with can look like any other format's signature.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "torch-zip"
    if _PICKLE.match(head) or (path.suffix in _PICKLE_SUFFIXES and _OLD_PICKLE.match(head)):
        return "torch-legacy" if _TORCH_MAGIC in head[:32] else "pickle"
    if _ARCHIVE.match(head):
        raise InputError(f"{path} is a compressed file or a tar archive; unpack it first")
    text = webencodings.decode(head, "utf-8")[0].lstrip()
    if _LFS_POINTER.match(text):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run: git lfs pull")
    if _WEB_PAGE.match(text):
        raise InputError(
            f"{path} is an HTML or XML page, probably a server's error message; "
            "download the file again from its direct link"
        )
    return "json" if re.match(r'\{\s*["}]', text) else "other"


def read_checked_json(path: Path) -> dict[str, Any]:
    sniff(path)
    return read_json(path)


def json_in(folder: Path, name: str) -> dict[str, Any]:
    """Reads an optional JSON file, which is empty if it is absent."""
    return read_checked_json(folder / name) if (folder / name).exists() else {}


def check_size(path: Path, limit: int, kind: str) -> None:
    if path.stat().st_size > limit:
        raise InputError(
            f"{path} is over the limit of {limit // 2**20} MiB for {kind}; check that it is the right file"
        )


def read_bytes(path: Path, start: int, size: int) -> Tensor:
    """Reads part of a file straight into a tensor of bytes."""
    if start + size > path.stat().st_size:
        raise truncated(path)
    limits.check_fits(f"a tensor in {path}", size, "use a machine with more memory")
    data = torch.empty(size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(data.numpy().data) != size:
            raise truncated(path)
    return data


def truncated(path: Path) -> InputError:
    return InputError(f"{path} is truncated: it ends too soon; download or copy it again")


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}; download or copy it again")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def parse_message(data: bytes) -> Message:
    message: Message = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(data)):
        message[field.field_number].append(field.data)
    return message


def number(message: Message, field: int, default: int = 0) -> int:
    value = (message[field] or [default])[-1]
    if not isinstance(value, int):
        raise TypeError(field)
    return value
