"""Turns what users give into a model's checked inputs, which a temporary file can hold."""

from __future__ import annotations

import os
import pickle
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export import limits
from txl_export.backends.validation import check_ids, check_inputs
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.text import ByteTokenizer, TextFile
from txl_export.text.tokenizer import NOTHING_HELD, HeldText

Piece = str | bytes | TextFile | ArrayLike  # text, ids [n], or embeddings [n, width]
Item = TypeVar("Item")

_BLOCK = 2**14  # characters or ids


class Encoded(NamedTuple):
    inputs: Any  # checked ids or embeddings: an array, or StoredIds
    held: HeldText = NOTHING_HELD  # what the next piece carries on from
    unknown: int = 0
    characters: float | None = None


def encode(
    bundle: Bundle,
    piece: Piece,
    raw: bool | None = None,
    held: HeldText = NOTHING_HELD,
    *,
    flush: bool = True,
    end_line: bool = False,
    most: int | None = None,
    corpus: Corpus | None = None,
) -> Encoded:
    """Returns the inputs for a piece that follows `held`. A text's ids go in `corpus`, if given.

    A caller that refuses more than `most` tokens gets only the start of a longer text, quickly.
    """
    text = as_text(piece)
    if text is None:
        inputs = check_inputs(bundle.contract, piece, ("n",))  # type: ignore[arg-type]
        if not held.text:
            return Encoded(inputs, held)
        before = encode(bundle, "", raw, held)
        return Encoded(np.concatenate([before.inputs, inputs]), before.held, before.unknown)
    if bundle.contract.input != "tokens":
        raise InputError("this model takes embeddings, not text; give a row of floats for each")
    tokenizer = bundle.require_tokenizer()
    parts: Iterable[str | bytes]
    if isinstance(text, TextFile) and text.exact:
        if not isinstance(tokenizer, ByteTokenizer):
            raise InputError("only a byte model can read a file's exact bytes; drop --bytes")
        parts = text.blocks()
    elif isinstance(text, TextFile):
        if raw is None and tokenizer.prepared and re.match(tokenizer.prepared, text.start()):
            raw = False
        parts = text.pieces()
    elif isinstance(text, bytes):
        parts = [text]
    else:
        parts = (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))
    encoder = tokenizer.encoder(raw=raw, held=held)

    def blocks() -> Iterator[Ints]:
        count = 0
        for ids in map(encoder.feed, parts):
            yield ids
            if (count := count + len(ids)) > (most or count):
                return
        yield encoder.finish(end_line=end_line) if flush else np.empty(0, np.int64)

    ids = corpus.add_ids(blocks()) if corpus else np.concatenate(list(blocks()))
    return Encoded(ids, encoder.held, encoder.unknown, encoder.characters)


def as_text(piece: object) -> str | bytes | TextFile | None:
    """Returns None for ids and embeddings."""
    if isinstance(piece, os.PathLike):
        raise InputError(f"{os.fspath(piece)} is a path, not text; give TextFile(path)")
    if isinstance(piece, bytearray) or isinstance(getattr(piece, "obj", 0), bytes | bytearray):
        return bytes(piece)  # type: ignore[call-overload]
    return piece if isinstance(piece, str | bytes | TextFile) else None


def check_many(pieces: object, name: str) -> None:
    """Python would loop over a text's characters, a dict's keys, and a set in any order."""
    if as_text(pieces) is not None:
        raise InputError(f"the {name} are one text; put it in a list")
    if isinstance(pieces, Mapping):
        raise InputError(f"the {name} are a dict; give a list, such as of its values")
    if isinstance(pieces, set | frozenset) or not isinstance(pieces, Iterable):
        raise InputError(f"the {name} are of type {type(pieces).__name__}; give a list")


@dataclass(frozen=True)
class StoredIds:
    """Some of a corpus's ids. They are read only when NumPy turns them into an array."""

    corpus: Corpus
    offsets: range  # of each id, in bytes

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, span: slice) -> StoredIds:
        return StoredIds(self.corpus, self.offsets[span])

    def __array__(self, dtype: object = None, copy: object = None) -> Ints:
        self.corpus.file.seek(self.offsets.start)
        return np.frombuffer(self.corpus.file.read(4 * len(self)), np.int32).astype(np.int64)


class Corpus:
    """A private temporary file, which lets all input be checked first in constant memory."""

    def __init__(self) -> None:
        self.file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)  # without a flush, which fails on a full disk

    def add_ids(self, blocks: Iterable[Ints]) -> StoredIds:
        start = self._size
        for ids in blocks:
            self._append(ids.astype(np.int32).tobytes())
        return StoredIds(self, range(start, self._size, 4))

    def add_id_file(self, path: Path, vocab_size: int) -> tuple[StoredIds, tuple[int, ...]]:
        """Returns all the ids, row after row, and the shape that they had."""
        shape = map_array(path).shape
        if len(shape) not in (1, 2) or not all(shape) or shape[-1] < 2:
            raise InputError(f"{path} has shape {shape}; give [n] or [rows, n], with n at least 2")
        rows, length = shape[0] if len(shape) == 2 else 1, shape[-1]
        limits.check_range(f"the number of rows in {path}", rows, 1, limits.MAX_DOCUMENTS)
        together = max(_BLOCK // length, 1)
        # Mapped afresh for each block, so that pages already read don't stay in memory.
        blocks = (
            np.atleast_2d(map_array(path))[row : row + together, at : at + _BLOCK].ravel()
            for row in range(0, rows, together)
            for at in range(0, length, _BLOCK)
        )
        with naming(str(path)):
            return self.add_ids(check_ids(block, vocab_size) for block in blocks), shape

    def add_items(self, items: Iterable[Item]) -> Iterator[Item]:
        """Stores the items now, and returns an iterator that reads them back."""
        start = self._size
        for item in items:
            self._append(pickle.dumps(item))
        return self._items(start, self._size)

    def _items(self, at: int, stop: int) -> Iterator[Any]:
        while at < stop:
            self.file.seek(at)
            item, at = pickle.load(self.file), self.file.tell()
            yield item

    def _append(self, data: bytes) -> None:
        try:
            self.file.seek(self._size)
            self._size += self.file.write(data)
            self.file.flush()
        except OSError as error:
            problem = f"can't keep the ids in {tempfile.gettempdir()}: {error.strerror}"
            raise InputError(f"{problem}; free some space, or set TMPDIR to another") from error


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Makes sure that a refusal says which of many inputs it is about."""
    try:
        yield
    except InputError as error:
        if re.search(rf"(^|of |read ){re.escape(place)}[ :]", str(error)):
            raise
        raise InputError(f"{place}: {error}") from error


def map_array(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    except Exception as error:  # its header is parsed as Python, which fails in many ways
        raise InputError(f"{path} is not a complete .npy file; write it with numpy.save") from error
