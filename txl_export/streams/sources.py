"""Reads users' files into a corpus: text, ids in .npy, and the records of JSON Lines."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.errors import InputError
from txl_export.storage.jsonfile import parse_json
from txl_export.text import ByteTokenizer, Tokenizer
from txl_export.text.unicode import TextReader

STANDARD_INPUT = "-"
_BLOCK = 2**16
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_NOT_TEXT = {
    ".npy": "an array, not as text; score and parity take it with --ids",
    **dict.fromkeys(
        (".npz", ".pt", ".pth", ".pkl", ".safetensors", ".onnx", ".parquet", ".arrow"),
        "a file of arrays, not as text; write its ids with numpy.save, and give them with --ids",
    ),
    **dict.fromkeys(
        (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tgz"),
        "a compressed file; unpack it, or pipe its text to standard input",
    ),
}


def read_text(path: str, tokenizer: Tokenizer) -> Iterator[str | bytes]:
    """A file in pieces that a stream takes: bytes for a byte model, and decoded text otherwise."""
    with _open_text(path) as file:
        if isinstance(tokenizer, ByteTokenizer):
            yield from _blocks(file)
            return
        reader = TextReader(name_of(path))
        yield from map(reader.feed, _blocks(file))
        yield reader.feed(b"", final=True)


def records(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, line in numbered_lines(path):
        if line := line.strip():
            yield place, parse_json(line, place, "give one JSON object on each line")


def numbered_lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line after its place, as "file:3". A final newline is followed by an empty line."""
    with _open_text(path) as file:
        for number, line in enumerate(_lines(file, name_of(path)), start=1):
            # Joining files leaves a BOM at the start of each.
            yield f"{name_of(path)}:{number}", line.removeprefix("\ufeff")


def _lines(file: IO[bytes], name: str) -> Iterator[str]:
    reader, length = TextReader(name), 0
    unfinished: list[str] = []
    for block in chain(_blocks(file), [b""]):
        *ends, rest = reader.feed(block, final=not block).split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished, length = [], 0
        unfinished.append(rest)
        length += len(rest)
        if length > limits.MAX_JSON_BYTES:
            raise InputError(
                f"{name} has a line over the limit of {limits.MAX_JSON_BYTES // 2**20} MiB for "
                "JSON; score that document as a text file"
            )
    yield "".join(unfinished)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK), b"")


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _open_text(path: str) -> AbstractContextManager[IO[bytes]]:
    if path == STANDARD_INPUT:
        if sys.stdin is None:
            raise InputError("standard input is closed; name a file, or pipe text in")
        return nullcontext(sys.stdin.buffer)
    # A byte model would score these without complaint, and nobody means that.
    if remedy := _NOT_TEXT.get(Path(path).suffix.lower()):
        raise InputError(f"{path} is named as {remedy}")
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error


def map_array(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    except Exception as error:  # its header is parsed as Python, which fails in many ways
        raise InputError(
            f"{path} is not a whole .npy file of numbers; write it with numpy.save"
        ) from error
