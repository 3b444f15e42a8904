"""Documents as checked ids in a temporary file, so that their size costs no memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.limits import MAX_BATCH, check_range

_STORED = np.dtype(np.int32)


@dataclass(frozen=True)
class Document:
    name: str
    start: int
    length: int
    characters: float | None = None
    unknown: int = 0

    def split(self, count: int) -> list[Document]:
        """Equal runs, less the remainder, as the authors' evaluation cuts a corpus."""
        length = self.length // check_range("the number of streams", count, 1, MAX_BATCH)
        if length < 2:
            raise InputError(
                f"{self.name} has {self.length} tokens, and scoring needs 2 in each of {count} "
                f"stream{'s' * (count > 1)}; give more text{', or fewer --streams' * (count > 1)}"
            )
        characters = self.characters and self.characters * length / self.length
        return [
            replace(
                self,
                start=self.start + i * length,
                length=length,
                characters=characters,
                unknown=0 if i else self.unknown,
            )
            for i in range(count)
        ]


class Corpus:
    def __init__(self, bundle: Bundle, file: IO[bytes]) -> None:
        self._bundle, self._file, self._length = bundle, file, 0

    def add_ids(self, name: str, blocks: Iterable[ArrayLike]) -> Document:
        start = self._length
        self._file.seek(start * _STORED.itemsize)
        try:
            for block in blocks:
                ids = check_ids(block, self._bundle.contract.config.vocab_size)
                if ids.ndim != 1:
                    raise InputError(f"the ids have shape {ids.shape}; give a flat list")
                self._file.write(ids.astype(_STORED).tobytes())
                self._length += len(ids)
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


@contextmanager
def open_corpus(bundle: Bundle) -> Iterator[Corpus]:
    with tempfile.TemporaryFile() as file:
        yield Corpus(bundle, file)
