"""Documents as checked ids in a temporary file, so that their size costs no memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from txl_export import limits
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.limits import check_range

_STORED = np.dtype(np.int32)


@dataclass(frozen=True)
class Document:
    name: str
    start: int
    length: int
    characters: float | None = None
    unknown: int = 0

    def rows(self, count: int) -> list[Document]:
        """Equal runs, less the remainder. The first one carries the count of unknown words."""
        length = self.length // count
        characters = self.characters and self.characters * length / self.length
        return [
            Document(
                self.name, self.start + i * length, length, characters, 0 if i else self.unknown
            )
            for i in range(count)
        ]

    def split(self, count: int) -> list[Document]:
        """Runs to score side by side, as the authors' evaluation cuts a corpus."""
        length = self.length // check_range("the number of streams", count, 1, limits.MAX_BATCH)
        if length < 2:
            need = (
                f"2 in each of {count} streams; give fewer --streams"
                if count > 1
                else "2; give more"
            )
            raise InputError(
                f"{self.name} has {self.length} token{'s' * (self.length != 1)}, and scoring needs {need}"
            )
        return self.rows(count)


class Corpus:
    def __init__(self, bundle: Bundle, file: IO[bytes]) -> None:
        self._bundle, self._file = bundle, file
        self._length = self._documents = 0

    def add_ids(self, name: str, blocks: Iterable[ArrayLike]) -> Document:
        start = self._length
        self._documents += 1
        try:
            check_range("the number of documents", self._documents, 1, limits.MAX_DOCUMENTS)
            for block in blocks:
                ids = check_ids(block, self._bundle.contract.config.vocab_size)
                if ids.ndim != 1:
                    raise InputError(f"the ids have shape {ids.shape}; give a flat list")
                self._append(ids)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        return Document(name, start, self._length - start)

    def add_text(
        self, name: str, pieces: Iterable[str | bytes], raw: bool | None = None
    ) -> Document:
        encoder = self._bundle.require_tokenizer().encoder(raw=raw)

        def blocks() -> Iterator[Ints]:
            yield from map(encoder.feed, pieces)
            yield encoder.finish()

        document = self.add_ids(name, blocks())
        return replace(document, characters=encoder.characters, unknown=encoder.unknown)

    def read(self, document: Document, start: int, stop: int) -> Ints:
        self._file.seek((document.start + start) * _STORED.itemsize)
        count = min(stop, document.length) - start
        return np.frombuffer(self._file.read(count * _STORED.itemsize), _STORED).astype(np.int64)

    def _append(self, ids: Ints) -> None:
        try:
            self._file.seek(self._length * _STORED.itemsize)
            self._file.write(ids.astype(_STORED).tobytes())
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"can't keep its ids in {tempfile.gettempdir()}: {error.strerror}; "
                "free some space, or set TMPDIR to another folder"
            ) from error
        self._length += len(ids)


@contextmanager
def open_corpus(bundle: Bundle) -> Iterator[Corpus]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield Corpus(bundle, file)
    finally:
        with suppress(OSError):  # on a full disk, closing fails too and would hide the cause
            file.close()
