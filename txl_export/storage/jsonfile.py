"""JSON as people and editors save it, within the limit on its size."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from txl_export import limits
from txl_export.errors import InputError

Record = TypeVar("Record")

_signature = functools.lru_cache(inspect.signature)
_IN_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "list": "a list",
    "dict": "an object",
}


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a file in UTF-8, with or without a BOM, or in UTF-16 or UTF-32."""
    data, most = bytearray(), limits.MAX_JSON_BYTES
    try:
        with path.open("rb") as file:
            # A pipe or a device has no size until it is read.
            while max(path.stat().st_size, len(data)) <= most:
                if not (block := file.read(2**20)):
                    return parse_json(data, str(path))
                data += block
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    raise InputError(f"{path} is over the limit of {most >> 20} MiB for JSON; check the path")


def parse_json(data: Any, name: str, remedy: str = "mend or restore it") -> dict[str, Any]:
    try:
        value = json.loads(data)
    except RecursionError:
        raise InputError(f"{name} nests too deeply; check that it is the right file") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} is not a JSON object; {remedy}")
    return value


def from_json(function: Callable[..., Record], values: Mapping[str, Any], *first: Any) -> Record:
    """Calls a function or a dataclass with `first` and a JSON object, in which null is the default.

    It refuses unknown and missing keys, and checks each value's outermost type against annotations
    that are kept as strings. The Triton server's Python has no library for this.
    """
    parameters = dict([*_signature(function).parameters.items()][len(first) :])
    given = {key: value for key, value in values.items() if value is not None}
    if unknown := [key for key in values if key not in parameters]:
        raise InputError(f"there is no key {unknown[0]!r:.40}; use {', '.join(parameters)}")
    for key, parameter in parameters.items():
        if key not in given and parameter.default is parameter.empty:
            raise InputError(f"the key {key!r} is missing; give it")
    for key, value in given.items():
        types = re.sub(r"\[.*\]", "", str(parameters[key].annotation)).split(" | ")
        is_number = type(value) is int and "float" in types and abs(value) < 1e300
        wanted = " or ".join(_IN_WORDS[name] for name in types if name in _IN_WORDS)
        if wanted and type(value).__name__ not in types and not is_number:
            raise InputError(f"{key} is {value!r:.40}; give {wanted}")
    return function(*first, **given)


def check_format(document: Mapping[str, Any], format_name: str, newest: int, name: str) -> None:
    version = document.get("version")
    if document.get("format") != format_name:
        raise InputError(f"{name} does not belong to a {format_name}; check the path")
    if type(version) is not int or version < 1:
        raise InputError(f"{name} has {version!r:.20} for its version; restore the whole number")
    if version > newest:
        problem = f"{name} has format version {version}, and this release reads up to {newest}"
        raise InputError(f"{problem}; upgrade txl-export")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8", newline="\n")
