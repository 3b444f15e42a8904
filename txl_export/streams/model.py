"""A bundle, loaded and ready to run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from txl_export.backends import Backend, open_backend
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.corpus import Corpus, Document, open_corpus
from txl_export.streams.sampling import Sampler
from txl_export.streams.scoring import Score, score_corpus
from txl_export.streams.snapshot import Snapshot
from txl_export.streams.stepping import Want
from txl_export.streams.stream import Piece, Runner, Stream, step_streams

DOCUMENTS_AT_ONCE = 8


class Model:
    """It holds no stream's state, so threads may share it. Long pieces are cut at `segment_len`."""

    def __init__(self, bundle: Bundle, backend: Backend, segment_len: int | None = None) -> None:
        self.bundle, self.backend = bundle, backend
        self.segment_len = bundle.contract.check_segment_len(segment_len)
        self._runner = Runner(bundle, backend, self.segment_len)

    def stream(self, *, raw: bool | None = None) -> Stream:
        """A fresh stream. `raw` says whether its text still needs splitting into words."""
        return Stream(self._runner, raw)

    def restore(self, path: str | os.PathLike[str]) -> Stream:
        snapshot = Snapshot.load(Path(path), self.backend.contract, self._runner.model_id)
        return Stream(self._runner, snapshot.raw, snapshot)

    def step(
        self,
        streams: Sequence[Stream],
        pieces: Sequence[Piece],
        want: Want = "nothing",
        *,
        flush: bool | Sequence[bool] = False,
    ) -> list[Floats]:
        """Give each stream its piece, as one batch; get each piece's losses or hidden states.

        The streams may be of any ages, and may differ from call to call.
        """
        return step_streams(streams, pieces, want, flush)

    def generate(
        self,
        prompt: Piece,
        max_tokens: int,
        sampler: Sampler | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        stream = self.stream()
        stream.feed(prompt)
        return stream.generate(max_tokens, sampler, stop)

    def score(self, document: Piece, *, streams: int = 1, raw: bool | None = None) -> Score:
        """A whole text or its ids. With `streams`, it is cut into that many equal runs."""
        with open_corpus(self.bundle) as corpus:
            runs = _add(corpus, "the document", document, raw).split(streams)
            scores = self._score(corpus, runs, streams)
        losses = np.stack([score.per_token for score in scores if score.per_token is not None])
        return replace(Score.total(scores), per_token=losses if streams > 1 else losses[0])

    def score_documents(
        self, documents: Iterable[Piece], *, batch: int = DOCUMENTS_AT_ONCE, raw: bool | None = None
    ) -> list[Score]:
        if isinstance(documents, str | bytes):
            raise InputError("this is one text; put it in a list, or use score")
        with open_corpus(self.bundle) as corpus:
            added = [
                _add(corpus, f"document {i}", document, raw) for i, document in enumerate(documents)
            ]
            return self._score(corpus, added, batch)

    def _score(self, corpus: Corpus, documents: list[Document], batch: int) -> list[Score]:
        losses = np.empty(sum(document.length for document in documents), np.float32)

        def keep(offset: int, values: Floats) -> None:
            losses[offset : offset + len(values)] = values

        scores = score_corpus(
            self.backend, corpus, documents, batch=batch, segment_len=self.segment_len, sink=keep
        )
        parts = np.split(losses, np.cumsum([score.tokens for score in scores], dtype=int))
        return [replace(score, per_token=part) for score, part in zip(scores, parts, strict=False)]


def load(
    bundle: Bundle | str | os.PathLike[str],
    backend: str | None = None,
    *,
    threads: int | None = None,
    engine: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    segment_len: int | None = None,
    memory_precision: str | None = None,
) -> Model:
    """Open a bundle on a backend. With no name, `Model.backend.name` says which was chosen."""
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    bundle.contract.check_segment_len(segment_len)
    opened = open_backend(
        bundle,
        backend,
        threads=threads,
        engine=engine,
        checkpoint=checkpoint,
        memory_precision=memory_precision,
    )
    return Model(bundle, opened, segment_len)


def _add(corpus: Corpus, name: str, document: Piece, raw: bool | None) -> Document:
    if isinstance(document, str | bytes):
        return corpus.add_text(name, [document], raw)
    return corpus.add_ids(name, [document])
