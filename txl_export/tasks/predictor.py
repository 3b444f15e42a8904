"""Documents in; labels, outputs or embeddings out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.limits import check_choice
from txl_export.streams import Model
from txl_export.tasks.documents import Document, Source, read_document
from txl_export.tasks.labels import interpret
from txl_export.tasks.task import Pooling, Task

DOCUMENTS_AT_ONCE = 8

# How far to read ahead for documents of like lengths, which waste little on padding.
_BATCHES_AHEAD, _POSITIONS_AHEAD = 16, 2**15


@dataclass(frozen=True)
class Result:
    name: str
    outputs: Floats  # [width]; without pooling, [length, width], with zeros for padding
    labels: dict[str, Any]  # what the outputs say, if the model has labels and its own pooling


class Predictor:
    """Reads each document from fresh memory, one segment after another. Threads may share it."""

    def __init__(self, model: Model) -> None:
        self.model, self.task = model, Task.of(model)

    def __call__(self, document: Source, pooling: Pooling | None = None) -> Result:
        return next(self.run([document], pooling))

    def run(
        self,
        documents: Iterable[Source | Document],
        pooling: Pooling | None = None,
        batch: int = DOCUMENTS_AT_ONCE,
    ) -> Iterator[Result]:
        """A result for each document, in order. It holds only a few batches at a time.

        A document is a text, a pair of texts, ids, vectors, or a mapping such as a tokenizer gives.
        """
        if isinstance(documents, str | bytes | Mapping):
            raise InputError("this is one document; put it in a list, or call the predictor on it")
        pooling = pooling or self.task.pooling
        check_choice("pooling", pooling, get_args(Pooling))
        return self._results(documents, pooling, self.model.bundle.contract.check_batch(batch))

    def _results(
        self, sources: Iterable[Source | Document], pooling: Pooling, batch: int
    ) -> Iterator[Result]:
        documents = (self._read(source, i, pooling) for i, source in enumerate(sources))
        for group in _groups(documents, batch * _BATCHES_AHEAD if batch > 1 else 1):
            order = sorted(range(len(group)), key=lambda i: -len(group[i].inputs))
            outputs: dict[int, Floats] = {}
            for at in range(0, len(order), batch):
                rows = order[at : at + batch]
                outputs.update(zip(rows, self._run([group[i] for i in rows], pooling), strict=True))
            for i, document in enumerate(group):
                yield self._result(document, outputs.pop(i), pooling)

    def _read(self, source: Source | Document, index: int, pooling: Pooling) -> Document:
        bundle, segment_len = self.model.bundle, self.model.segment_len
        document = (
            source if isinstance(source, Document) else read_document(bundle, source, str(index))
        )
        length = len(document.inputs)
        if pooling == "last" and length > segment_len and not bundle.contract.config.mem_len:
            raise InputError(
                f"{document.name} has {length:,} tokens, and without memory its last would see at "
                f"most {segment_len:,}; export with --mem-len, or a longer --segment-len"
            )
        if self.task.scaling is not None:
            document = replace(document, inputs=document.inputs.copy())
            self.task.scale(document.inputs)
        return document

    def _run(self, documents: Sequence[Document], pooling: Pooling) -> list[Floats]:
        """They come longest first, so those that are still being read are always the first rows."""
        pool, step = self.model.backend.pool, self.model.segment_len
        typed = any(document.token_types is not None for document in documents)
        slots = [pool.take() for _ in documents]
        pooled = [_Pooled(pooling) for _ in documents]
        for start in range(0, 1 if pooling == "first" else len(documents[0].inputs), step):
            reading = [document for document in documents if len(document.inputs) > start]
            del slots[len(reading) :]
            part = slice(start, start + step)
            pieces = [document.inputs[part] for document in reading]
            segment, types = _padded(pieces), None
            if typed:
                types = np.zeros(segment.shape[:2], np.int64)
                for row, document in enumerate(reading):
                    if document.token_types is not None:
                        types[row, : len(pieces[row])] = document.token_types[part]
            lengths = np.array([len(piece) for piece in pieces], np.int64)
            values = pool.step(slots, segment, lengths, None, types).hidden()
            for row, piece in enumerate(pieces):
                pooled[row].add(values[row, : len(piece)])
        return [each.value() for each in pooled]

    def _result(self, document: Document, outputs: Floats, pooling: Pooling) -> Result:
        if not np.isfinite(outputs).all():
            raise InputError(f"{document.name} makes the model overflow; check its values' scale")
        labels = {}
        if pooling == self.task.pooling:
            labels = interpret(self.task, self.model.bundle.tokenizer, document, outputs)
        if pooling == "none" and document.mask is not None:
            unpadded, outputs = (
                outputs,
                np.zeros((len(document.mask), outputs.shape[1]), np.float32),
            )
            outputs[document.mask] = unpadded
        return Result(document.name, outputs, labels)


class _Pooled:
    """One document's outputs, reduced as its segments come."""

    def __init__(self, pooling: Pooling) -> None:
        self._pooling, self._count = pooling, 0
        self._kept: list[NDArray[Any]] = []

    def add(self, values: Floats) -> None:
        self._count += len(values)
        match self._pooling:
            case "none":
                self._kept.append(values.copy())
            case "first" | "last":
                self._kept = [values[0 if self._pooling == "first" else -1].copy()]
            case "max":
                self._kept = [np.max([*self._kept, values.max(axis=0)], axis=0)]
            case "mean":
                self._kept = [sum(self._kept, values.sum(axis=0, dtype=np.float64))]

    def value(self) -> Floats:
        if self._pooling == "mean":
            return (self._kept[0] / self._count).astype(np.float32)
        return np.concatenate(self._kept)


def _groups(documents: Iterable[Document], most: int) -> Iterator[list[Document]]:
    group: list[Document] = []
    positions = 0
    for document in documents:
        group.append(document)
        positions += len(document.inputs)
        if len(group) == most or positions >= _POSITIONS_AHEAD:
            yield group
            group, positions = [], 0
    yield group


def _padded(pieces: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The first is the longest."""
    rows = np.zeros((len(pieces), *pieces[0].shape), pieces[0].dtype)
    for row, piece in zip(rows, pieces, strict=True):
        row[: len(piece)] = piece
    return rows
