"""JSON as people and editors save it, within the size and nesting limits."""

import json
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file in UTF-8, with or without a BOM, or in UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > limits.MAX_JSON_BYTES:
                raise InputError(
                    f"{path} is over the limit of {limits.MAX_JSON_BYTES // 2**20} MiB for JSON; "
                    "check that it is the right file"
                )
            return parse_json(file.read(), str(path))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error


def parse_json(data: bytes | str, name: str) -> dict[str, Any]:
    too_deep = (
        f"{name} nests deeper than {limits.MAX_JSON_DEPTH} levels; check that it is the right file"
    )
    try:
        value = json.loads(data)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}); mend or restore it") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} is not a JSON object; check that it is the right file")
    level: list[Any] = [value]
    for _ in range(limits.MAX_JSON_DEPTH):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InputError(too_deep)
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
