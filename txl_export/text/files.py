"""The one way to read a user's text file, or standard input."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from txl_export import limits, optional
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.storage.jsonfile import parse_json

STANDARD_INPUT = "-"
BLOCK_BYTES = 2**16

_REMEDY = "save it as UTF-8 text"
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
_ARRAYS = (".npy", ".npz", ".pt", ".pth", ".pkl", ".safetensors", ".onnx", ".parquet", ".arrow")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tgz")


class TextFile:
    """A text file in UTF-8, or in UTF-16 with a byte-order mark. The path "-" is standard input.

    It reads the same whatever its line ends are. With `exact`, a byte model gets the file's bytes
    as they are. A `prompt` loses the one line break that an editor puts at the end of a file.
    """

    def __init__(self, path: Location, *, exact: bool = False, prompt: bool = False) -> None:
        self.path, self.exact, self.prompt = os.fspath(path), exact, prompt
        self.name = "standard input" if self.path == STANDARD_INPUT else self.path
        self.suffix = Path(self.path).suffix.lower()
        self._unread: Iterator[str] | None = None  # after `start`, since a pipe can't go back

    def start(self) -> str:
        """Returns the first block of the text, which the next read gives again."""
        pieces = self._unread or decode(self.blocks(), self.name)
        first = next(pieces, "")
        self._unread = chain([first], pieces)
        return first

    def is_json(self) -> bool:
        """Says whether the file is named as JSON, or starts with a JSON object or a list of them."""
        named = self.suffix in (".json", ".jsonl", ".ndjson")
        return named or bool(_JSON_OBJECT.match(self.start()))

    def blocks(self) -> Iterator[bytes]:
        """Yields the file's bytes."""
        if self.suffix in _ARRAYS and not self.exact:
            raise InputError(f"{self.path} is named as arrays, not as text; give ids with --ids")
        if self.suffix in _ARCHIVES and not self.exact:
            raise InputError(f"{self.path} is named as a compressed file; unpack it")
        if self.path == STANDARD_INPUT and sys.stdin is None:
            raise InputError("standard input is closed; name a file, or pipe text in")
        try:
            piped = self.path == STANDARD_INPUT
            with nullcontext(sys.stdin.buffer) if piped else Path(self.path).open("rb") as file:
                yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        except OSError as error:
            raise InputError(f"can't read {self.name}: {error.strerror}; check the path") from error

    def pieces(self) -> Iterator[str]:
        """Yields the text a block at a time, with a plain newline at the end of each line."""
        pieces, self._unread, last = self._unread or decode(self.blocks(), self.name), None, ""
        for piece in filter(None, pieces):
            yield last
            last = piece
        yield last.removesuffix("\n") if self.prompt else last

    def read(self, limit: int = limits.MAX_JSON_BYTES) -> str:
        """Returns the whole text, or refuses one of more than `limit` characters."""
        text = io.StringIO(newline="")
        for piece in self.pieces():
            if text.tell() + text.write(piece) > limit:
                raise InputError(f"{self.name} is over the limit of {limit:,} characters; split it")
        return text.getvalue()

    def lines(self, limit: int = limits.MAX_JSON_BYTES) -> Iterator[str]:
        """Yields each line with its newline, or refuses one of more than `limit` characters."""
        line = io.StringIO(newline="")
        for part in chain.from_iterable(io.StringIO(p, newline="\n") for p in self.pieces()):
            if line.tell() + line.write(part) > limit:
                problem = f"{self.name} has a line over the limit of {limit:,} characters"
                raise InputError(f"{problem}; split it")
            if part.endswith("\n"):
                yield line.getvalue().removeprefix("\ufeff")  # joined files each had a mark
                line = io.StringIO(newline="")
        if line.tell():
            yield line.getvalue().removeprefix("\ufeff")

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each object of JSON Lines after its place, such as "file.jsonl:3"."""
        for number, line in enumerate(self.lines(limits.MAX_JSON_BYTES), start=1):
            if line.strip():
                place = f"{self.name}:{number}"
                yield place, parse_json(line, place, "give one JSON object on each line")


def decode(blocks: Iterable[bytes], name: str = "the text") -> Iterator[str]:
    """Yields the text of a file's bytes, with a plain newline at the end of each line."""
    webencodings = optional.require("webencodings", "reading a text file")
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for piece in webencodings.iter_decode(blocks, "utf-8", errors="strict")[0]:
            text = newlines.decode(piece)
            if "\0" in text:
                line += text.partition("\0")[0].count("\n")
                cause = "so it is binary, UTF-32, or UTF-16 without a byte-order mark"
                raise InputError(f"line {line:,} of {name} has a NUL character, {cause}; {_REMEDY}")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        wanted = f"{error.encoding.upper()} (byte 0x{error.object[error.start]:02x})"
        raise InputError(f"line {line:,} of {name} is not {wanted}; {_REMEDY}") from error
    yield newlines.decode("", final=True)
