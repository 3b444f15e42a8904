"""Documents in; labels, outputs or embeddings out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.model.config import pools_exactly
from txl_export.streams import Model
from txl_export.streams.segments import Row, read_rows
from txl_export.tasks.documents import DocumentEncoder, DocumentSource, PreparedDocument
from txl_export.tasks.labels import interpret
from txl_export.tasks.task import Pooling, Task, poolings

DOCUMENTS_AT_ONCE = 8

# How far to read ahead for documents of like lengths, which waste little on padding.
_BATCHES_AHEAD, _POSITIONS_AHEAD = 16, 2**15


@dataclass(frozen=True)
class Result:
    """What a model made of one document.

    `outputs` are logits or an embedding, [width]; without pooling they are [length, width], with
    zeros for padding. `labels` is what they say, such as "label", "score" and every class's
    "probabilities". `truncated` tells whether the text was cut, and `unknown` counts the words that
    the vocabulary lacks. A result with an `error` has no outputs.
    """

    name: str
    outputs: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    labels: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
    unknown: int = 0
    error: str | None = None


class Predictor:
    """Gives each document's labels, outputs or embedding. Threads may share it.

    A document is cut to `max_length` tokens; the default is the length that the model was trained
    with. No result depends on the model's `segment_len`, or on the other documents of a batch.
    """

    def __init__(self, model: Model, max_length: int | None = None) -> None:
        self.model, self.task = model, Task.of(model)
        config, longest = model.bundle.contract.config, model.bundle.contract.max_segment_len
        if max_length is not None:
            limits.check_range("max_length", max_length, 1, limits.MAX_DOCUMENT_CHARACTERS)
        self.max_length = max_length or self.task.max_length
        # Only with same_length does it make no difference where the segments are cut.
        self._segment_len = model.segment_len if config.same_length else config.segment_len
        is_one_segment = config.bidirectional or self.task.max_length or not config.mem_len
        if is_one_segment and not config.same_length:
            if max_length and max_length > longest:
                raise InputError(
                    f"this bundle reads at most {longest:,} tokens at once; "
                    f"export it again with --max-length {max_length}"
                )
            self._segment_len = self.max_length = min(self.max_length or longest, longest)
        self.encoder = DocumentEncoder(model, self.task, self.max_length)

    def __call__(self, document: DocumentSource, pooling: Pooling | None = None) -> Result:
        """Returns one document's result."""
        return next(self.run([document], pooling))

    def run(
        self,
        documents: Iterable[DocumentSource],
        pooling: Pooling | None = None,
        batch: int = DOCUMENTS_AT_ONCE,
    ) -> Iterator[Result]:
        """Yields a result for each document, in order, and raises InputError for a bad one.

        A document is a text, a pair of texts, ids, vectors, or a mapping such as a tokenizer gives.
        A `pooling` other than the model's own gives pooled outputs with no labels.
        """
        if isinstance(documents, str | bytes | Mapping):
            raise InputError("this is one document; put it in a list, or call the predictor on it")
        prepared = (self.prepare(document, str(i)) for i, document in enumerate(documents))
        return map(_without_error, self.run_prepared(prepared, pooling, batch))

    def prepare(self, document: DocumentSource, name: str = "the document") -> PreparedDocument:
        """Checks, tokenizes and cuts one document, without running the model."""
        try:
            return self.encoder.encode(document, name)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def run_prepared(
        self,
        documents: Iterable[PreparedDocument],
        pooling: Pooling | None = None,
        batch: int = DOCUMENTS_AT_ONCE,
    ) -> Iterator[Result]:
        """Yields a result for each prepared document, in order. One that fails has an `error`.

        It reads a few batches ahead, and batches documents of like lengths together.
        """
        modes, config = poolings(pooling or self.task.pooling), self.model.bundle.contract.config
        is_own_head = self.task.kind == "other" and config.bidirectional
        if is_own_head and not pools_exactly(modes[0], config.output_activations):
            raise InputError(
                f"this head has to run after {modes[0]} pooling; export it again with "
                f'"pooling": "{modes[0]}" in its --map'
            )
        groups = _groups(documents, self.model.bundle.contract.check_batch(batch))
        return (result for group in groups for result in self._run(group, modes, batch))

    def _run(self, group: list[PreparedDocument], modes: list[str], batch: int) -> Iterator[Result]:
        new_row = partial(_PooledRow, modes=modes, skipped=self.encoder.unpooled)
        rows = [[new_row(e.inputs, token_types=e.token_types) for e in d.excerpts] for d in group]
        by_length = sorted((row for each in rows for row in each), key=lambda row: -row.left)
        list(read_rows(self.model.backend.pool, by_length, self._segment_len, "hidden", batch))
        for document, each in zip(group, rows, strict=True):
            yield self._result(document, [row.value() for row in each], modes)

    def _result(self, document: PreparedDocument, parts: list[Floats], modes: list[str]) -> Result:
        if document.error or not all(np.isfinite(part).all() for part in parts):
            overflow = f"{document.name} makes the model overflow; check its values' scale"
            return Result(document.name, error=document.error or overflow)
        if modes == poolings(self.task.pooling):
            outputs, labels = interpret(self.task, self.encoder, document, parts)
        else:
            outputs, labels = np.concatenate(parts), {}
        if outputs.ndim == 2 and document.padded_length:
            before = document.excerpts[0].offset
            after = document.padded_length - before - len(outputs)
            outputs = np.pad(outputs, [(before, after), (0, 0)])
        return Result(document.name, outputs, labels, document.truncated, document.unknown)


@dataclass(eq=False)
class _PooledRow(Row):
    """Pools its outputs as the segments come, so a long text needs no more memory than a short one."""

    modes: Sequence[str] = ()
    skipped: int = 0  # positions at the start that count for nothing
    pooled: dict[str, NDArray[Any]] = field(default_factory=dict)

    def add(self, values: Floats) -> None:
        if "none" in self.modes:
            return super().add(values)
        counted = range(min(self.skipped, len(self.inputs) - 1) + 1, len(self.inputs) + 1)
        places = np.arange(max(self.read + 1, counted.start), self.read + len(values) + 1)
        values, count = values[len(values) - len(places) :], len(counted)
        weights = {
            "mean": np.full(len(places), 1 / count),
            "mean_sqrt": np.full(len(places), count**-0.5),
            "weighted_mean": places / (count * (counted[0] + counted[-1]) / 2),
        }
        for mode in set(self.modes) if len(places) else ():
            if mode in weights:
                # A matrix product would wake BLAS's threads, to spin beside the backend's.
                total = np.einsum("n,nd->d", weights[mode], values)
                self.pooled[mode] = self.pooled.get(mode, 0) + total
            elif mode == "max":
                self.pooled[mode] = np.maximum(self.pooled.get(mode, -np.inf), values.max(axis=0))
            elif mode == "last" or mode not in self.pooled:
                self.pooled[mode] = values[-1 if mode == "last" else 0].copy()
        return None

    def value(self) -> Floats:
        parts = self.parts or [self.pooled[mode] for mode in self.modes]
        return np.concatenate(parts, dtype=np.float32)


def _groups(documents: Iterable[PreparedDocument], batch: int) -> Iterator[list[PreparedDocument]]:
    group, positions = list[PreparedDocument](), 0
    for document in documents:
        group.append(document)
        positions += document.tokens
        if batch == 1 or len(group) == batch * _BATCHES_AHEAD or positions >= _POSITIONS_AHEAD:
            yield group
            group, positions = [], 0
    yield group


def _without_error(result: Result) -> Result:
    if result.error:
        raise InputError(result.error)
    return result
