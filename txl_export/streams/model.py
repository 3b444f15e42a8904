"""A bundle, loaded and ready to run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from txl_export.backends import Backend
from txl_export.bundle import Bundle, Memory
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.controls import Controls
from txl_export.streams.corpus import Corpus, Document, open_corpus
from txl_export.streams.cursor import NO_PROMPT, Cursor
from txl_export.streams.generation import Completion, Generation
from txl_export.streams.job import Job
from txl_export.streams.registry import open_backend
from txl_export.streams.runner import Piece, Runner, as_text, check_many
from txl_export.streams.sampling import Sampler
from txl_export.streams.scheduler import Scheduler
from txl_export.streams.scoring import Score, score_corpus
from txl_export.streams.snapshot import Snapshot
from txl_export.streams.stepping import Want
from txl_export.streams.stream import Stream, step_streams
from txl_export.streams.writer import Stops, stop_strings

DOCUMENTS_AT_ONCE = 8


class Model:
    """It holds no stream's state, so threads may share it. Long pieces are cut at `segment_len`."""

    def __init__(self, bundle: Bundle, backend: Backend, segment_len: int | None = None) -> None:
        self.bundle, self.backend = bundle, backend
        self.segment_len = bundle.contract.check_segment_len(segment_len)
        self.runner = Runner(bundle, backend, self.segment_len)

    def stream(self, *, memory: Memory | None = None, raw: bool | None = None) -> Stream:
        """A fresh stream, or one that starts with a copy of `memory`.

        `raw` says whether its text still needs splitting into words.
        """
        return Stream(Cursor(self.runner, self.backend.pool.take(memory), raw))

    def restore(self, path: str | os.PathLike[str]) -> Stream:
        snapshot = Snapshot.load(Path(path), self.backend.contract, self.runner.model_id)
        return Stream(Cursor.restore(self.runner, snapshot))

    def step(
        self, streams: Sequence[Stream], pieces: Sequence[Piece], want: Want = "nothing",
        *, flush: bool | Sequence[bool] = False, token_types: Sequence[ArrayLike] | None = None,
    ) -> list[Floats]:  # fmt: skip
        """Give each stream its piece, as one batch; get each piece's losses or hidden states.

        The streams may be of any ages, and may differ from call to call. Without `flush`, each
        text's last word is held back.
        """
        check_many(streams, "streams")
        check_many(pieces, "pieces")
        flushes = list(flush) if isinstance(flush, Iterable) else [bool(flush)] * len(streams)
        types = None if token_types is None else list(token_types)
        counts = {
            len(set(streams)),
            len(pieces),
            len(flushes),
            len(pieces if types is None else types),
        }
        if counts != {len(streams)}:
            raise InputError(
                "streams and pieces don't pair up; give each stream once, with one piece and its options"
            )
        return step_streams(self.runner, streams, pieces, want, flushes, types)

    def generate(
        self, prompt: Piece, max_tokens: int, sampler: Sampler | None = None, stop: Stops = (),
        *, controls: Controls | None = None,
    ) -> Iterator[str]:  # fmt: skip
        stream = self.stream()
        stream.feed(prompt)
        return stream.generate(max_tokens, sampler, stop, controls=controls)

    def complete(
        self, prompts: Iterable[Piece], max_tokens: int, sampler: Sampler | None = None,
        stop: Stops = (), *, controls: Controls | None = None, batch: int = DOCUMENTS_AT_ONCE,
        raw: bool | None = None,
    ) -> list[Completion]:  # fmt: skip
        """Continue whole prompts, `batch` at a time. Each starts the sampler's seed afresh."""
        check_many(prompts, "prompts")
        runner, stops = self.runner, stop_strings(stop)
        jobs: list[Job] = []
        runner.check_language_model()
        for prompt in prompts:
            encoded = runner.encode(prompt, raw)
            if not len(encoded.inputs):
                raise InputError(f"prompt {len(jobs)} is empty: {NO_PROMPT}")
            own = sampler and sampler._restarted()
            generation = Generation(
                runner, int(encoded.inputs[-1]), max_tokens, own, stops, controls
            )
            jobs.append(Job(partial(Cursor.fresh, runner, raw), encoded, generation))
        return Scheduler(runner, batch).run(jobs)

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
        check_many(documents, "documents")
        with open_corpus(self.bundle) as corpus:
            added = [
                _add(corpus, f"document {i}", document, raw) for i, document in enumerate(documents)
            ]
            return self._score(corpus, added, batch)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: Any) -> Model:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a loaded model can't be pickled; send the bundle's path, and load it in each process"
        )

    def _score(self, corpus: Corpus, documents: list[Document], batch: int) -> list[Score]:
        losses = np.empty(sum(document.length for document in documents), np.float32)

        def keep(offset: int, values: Floats) -> None:
            losses[offset : offset + len(values)] = values

        results = score_corpus(self.runner, corpus, documents, batch=batch, sink=keep)
        scores = [score for _, score in results]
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
    if (text := as_text(document)) is not None:
        return corpus.add_text(name, [text], raw)
    return corpus.add_ids(name, [document])
