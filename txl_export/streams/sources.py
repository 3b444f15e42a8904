"""Reads users' files into a corpus: text, ids in .npy, and documents in JSON Lines."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.errors import InputError
from txl_export.jsonfile import parse_json
from txl_export.streams.corpus import Corpus, Document
from txl_export.text import ByteTokenizer, Tokenizer
from txl_export.text.unicode import TextReader

STANDARD_INPUT = "-"
_BLOCK = 2**16


def read_blocks(path: str) -> Iterator[bytes]:
    with _open(path) as file:
        while block := file.read(_BLOCK):
            yield block


def read_text(path: str, tokenizer: Tokenizer) -> Iterator[str | bytes]:
    """A file in pieces that a stream takes: bytes for a byte model, and decoded text otherwise."""
    if isinstance(tokenizer, ByteTokenizer):
        yield from read_blocks(path)
        return
    reader = TextReader(_name(path))
    yield from map(reader.feed, read_blocks(path))
    yield reader.feed(b"", final=True)


def add_text_file(corpus: Corpus, path: str, raw: bool | None) -> Document:
    return corpus.add_text(_name(path), read_blocks(path), raw)


def add_id_file(corpus: Corpus, path: Path) -> tuple[list[Document], bool]:
    """A document for each row, and whether the file had rows."""
    shape = _map_ids(path).shape
    if len(shape) not in (1, 2) or not all(shape):
        raise InputError(f"{path} has shape {shape}; give ids as [n] or [rows, n]")

    def blocks(row: int) -> Iterator[NDArray[Any]]:
        # Mapped afresh for each block, so that pages already read don't stay in memory.
        return (
            np.atleast_2d(_map_ids(path))[row, at : at + _BLOCK]
            for at in range(0, shape[-1], _BLOCK)
        )

    rows = range(shape[0] if len(shape) == 2 else 1)
    return [corpus.add_ids(str(path), blocks(row)) for row in rows], len(shape) == 2


def add_json_lines(corpus: Corpus, path: str, field: str, raw: bool | None) -> Iterator[Document]:
    """Each line is an object with text under `field`, or with "ids". Its "id" names it."""
    for place, record in _records(path):
        name = str(record.get("id", place))
        if isinstance(record.get(field), str):
            yield corpus.add_text(name, [record[field]], raw)
        elif isinstance(record.get("ids"), list):
            yield corpus.add_ids(name, [record["ids"]])
        else:
            raise InputError(
                f"{place} has no text under {field!r} and no list under 'ids'; name the key with --field"
            )


def _records(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with _open(path) as file:
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        lines = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]))
        try:
            for number, line in enumerate(
                iter(lambda: lines.readline(limits.MAX_JSON_BYTES + 1), ""), start=1
            ):
                place = f"{_name(path)}:{number}"
                if len(line) > limits.MAX_JSON_BYTES:
                    raise InputError(
                        f"{place} is over the limit for one JSON value; score it as a text file"
                    )
                if line.strip():
                    yield place, parse_json(line.removeprefix("\ufeff"), place)
        except UnicodeError as error:
            raise InputError(f"{_name(path)} is not Unicode text; save it as UTF-8") from error


def _name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _open(path: str) -> AbstractContextManager[IO[bytes]]:
    if path == STANDARD_INPUT:
        return nullcontext(sys.stdin.buffer)
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error


def _map_ids(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    except Exception as error:  # its header is parsed as Python, which fails in many ways
        raise InputError(
            f"{path} is not a whole .npy file of integers; write it with numpy.save"
        ) from error
