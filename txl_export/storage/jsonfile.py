"""JSON as people and editors save it, within the size and nesting limits."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file in UTF-8, with or without a BOM, or in UTF-16 or UTF-32."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            # A pipe or a device has no size until it is read.
            while size <= limits.MAX_JSON_BYTES and (block := file.read(2**20)):
                data += block
                size = max(size, len(data))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    if size > limits.MAX_JSON_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.MAX_JSON_BYTES // 2**20} MiB for JSON; "
            "check that it is the right file"
        )
    return parse_json(data, str(path))


def parse_json(
    data: bytes | bytearray | str, name: str, remedy: str = "mend or restore it"
) -> dict[str, Any]:
    too_deep = (
        f"{name} nests deeper than {limits.MAX_JSON_DEPTH} levels; check that it is the right file"
    )
    try:
        value = json.loads(data)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} is not a JSON object; {remedy}")
    level: list[Any] = [value]
    for _ in range(limits.MAX_JSON_DEPTH):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise InputError(too_deep)


def check_format(document: Mapping[str, Any], format_name: str, newest: int, name: str) -> None:
    version = document.get("version")
    if document.get("format") != format_name:
        raise InputError(f"{name} does not belong to a {format_name}; check the path")
    if type(version) is not int or version < 1:
        raise InputError(f"{name} has {version!r:.20} for its version; restore the whole number")
    if version > newest:
        raise InputError(
            f"{name} has format version {version}, and this release reads up to {newest}; upgrade txl-export"
        )


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8", newline="\n")
