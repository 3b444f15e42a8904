"""What a file is, from its first bytes; and a name for the usual accidents."""

import json
import re
from pathlib import Path
from typing import Literal

from txl_export.errors import InputError

Format = Literal["torch-zip", "torch-legacy", "pickle", "safetensors", "json", "other"]

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HEAD_BYTES = 512

_LFS_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/")
_WEB_PAGE = re.compile(r"<(!doctype html|html[\s>]|head>|body[\s>]|\?xml\s|!--\s)", re.IGNORECASE)
_ARCHIVE = re.compile(
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", re.DOTALL
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# Protocols 0 and 1 have no header and can look like a list of words, so the name has to agree.
_OLD_PICKLE = re.compile(rb"[(}\]c]")
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")


def sniff(path: Path) -> Format:
    """The format of a file that holds what it claims to; anything else is refused by name."""
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "doesn't exist"
        raise InputError(f"{path} {state}; check the path")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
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
    text = head.decode(json.detect_encoding(head), "ignore").lstrip()
    if _LFS_POINTER.match(text):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run: git lfs pull")
    if _WEB_PAGE.match(text):
        raise InputError(
            f"{path} is an HTML or XML page, probably a server's error message; "
            "download the file again from its direct link"
        )
    return "json" if re.match(r'\{\s*["}]', text) else "other"
