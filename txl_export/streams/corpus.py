"""Documents as checked ids in a temporary file, so that their size costs no memory."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from txl_export import limits
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.limits import check_range
from txl_export.streams.runner import Encoded
from txl_export.text.tokenizer import HeldText

_STORED = np.dtype(np.int32)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Document:
    name: str
    start: int
    length: int
    characters: float | None = None
    unknown: int = 0

    def rows(self, count: int) -> Iterator[Document]:
        """Equal runs, less the remainder. The first one carries the count of unknown words."""
        length = self.length // count
        characters = self.characters and self.characters * length / self.length
        for i in range(count):
            unknown = 0 if i else self.unknown
            yield Document(self.name, self.start + i * length, length, characters, unknown)

    def split(self, count: int, fewest: int = 2) -> list[Document]:
        """Runs to score side by side, as the authors' evaluation cuts a corpus."""
        length = self.length // check_range("the number of streams", count, 1, limits.MAX_BATCH)
        if length < fewest:
            need = (
                f"{fewest} in each of {count} streams; give fewer --streams"
                if count > 1
                else f"{fewest}; give more"
            )
            raise InputError(
                f"{self.name} has {self.length} token{'s' * (self.length != 1)}, and scoring needs {need}"
            )
        return list(self.rows(count))


@dataclass(frozen=True)
class Choice:
    """Candidates for what follows one context."""

    name: str
    context: Document
    candidates: list[Document]


class Spool(Generic[Item]):
    """A list in a private temporary file, to fill and then to read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def __len__(self) -> int:
        return self._count

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            _write(self._file, pickle.dumps(item))
            self._count += 1

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


class Corpus:
    """With `continues`, each text carries on a line that some context began."""

    def __init__(self, bundle: Bundle, file: IO[bytes], continues: bool = False) -> None:
        self._bundle, self._file, self._continues = bundle, file, continues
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
        encoder.resume(HeldText("", self._continues))

        def blocks() -> Iterator[Ints]:
            yield from map(encoder.feed, pieces)
            yield encoder.finish()

        document = self.add_ids(name, blocks())
        return replace(document, characters=encoder.characters, unknown=encoder.unknown)

    def add_encoded(self, name: str, piece: Encoded) -> Document:
        document = self.add_ids(name, [piece.inputs])
        return replace(document, characters=piece.characters, unknown=piece.unknown)

    def read(self, document: Document, start: int, stop: int) -> Ints:
        self._file.seek((document.start + start) * _STORED.itemsize)
        count = min(stop, document.length) - start
        return np.frombuffer(self._file.read(count * _STORED.itemsize), _STORED).astype(np.int64)

    def _append(self, ids: Ints) -> None:
        self._file.seek(self._length * _STORED.itemsize)
        _write(self._file, ids.astype(_STORED).tobytes())
        self._length += len(ids)


def _write(file: IO[bytes], data: bytes) -> None:
    try:
        file.write(data)
        file.flush()
    except OSError as error:
        raise InputError(
            f"can't keep its ids in {tempfile.gettempdir()}: {error.strerror}; "
            "free some space, or set TMPDIR to another folder"
        ) from error


@contextmanager
def open_corpus(bundle: Bundle, continues: bool = False) -> Iterator[Corpus]:
    with scratch_file() as file:
        yield Corpus(bundle, file, continues)


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, closing fails too and would hide the cause
            file.close()
