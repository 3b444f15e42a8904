"""A bundle, loaded and ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from txl_export import limits
from txl_export.backends import Backend
from txl_export.bundle import Bundle, Memory
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.streams import scoring
from txl_export.streams.cursor import NO_PROMPT, RECENT, Cursor
from txl_export.streams.generation import Completion, Generation, Stops, stop_strings
from txl_export.streams.inputs import Encoded, Piece, check_many, encode, naming
from txl_export.streams.registry import open_backend
from txl_export.streams.sampling import Controls, Sampler
from txl_export.streams.scheduler import Job, Scheduler
from txl_export.streams.scoring import DOCUMENTS_AT_ONCE, Score
from txl_export.streams.snapshot import load_state
from txl_export.streams.stream import Stream, step_streams
from txl_export.text import Tokenizer


class Model:
    """Runs a bundle on a backend, `segment_len` tokens at a time. Threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend, segment_len: int | None = None) -> None:
        self.bundle, self.backend = bundle, backend
        self.segment_len = bundle.contract.check_segment_len(segment_len)
        _ = bundle.tokenizer  # now, since the bundle's folder may be replaced later

    @property
    def tokenizer(self) -> Tokenizer:
        """Gives the bundle's tokenizer, or raises if it has none."""
        return self.bundle.require_tokenizer()

    @property
    def model_id(self) -> str:
        """Digests all that decides what a memory means. Saved states hold it."""
        return self.backend.contract.state_id(self.bundle.manifest.source.fingerprint)

    def stream(self, *, memory: Memory | None = None, raw: bool | None = None) -> Stream:
        """Returns a fresh stream, or one that starts with a copy of `memory`.

        With `raw=False`, it reads and writes only text that is already split into tokens.
        """
        return Stream(self.cursor(raw, memory))

    def restore(self, path: Location) -> Stream:
        """Returns the stream that `Stream.save` wrote."""
        return Stream(load_state(self, Path(path)))

    def encode(self, piece: Piece, raw: bool | None = None, **options: Any) -> Encoded:
        """Returns a piece's checked `inputs`, and its counts of `unknown` words and `characters`.

        With `end_line=True`, a text is an entire document. With `most=n`, it stops soon after n tokens.
        """
        return encode(self.bundle, piece, raw, **options)

    def step(
        self,
        streams: Sequence[Stream],
        pieces: Sequence[Piece],
        want: Literal["nothing", "nll", "hidden"] = "nothing",
        *,
        flush: bool | Sequence[bool] = True,
        token_types: Sequence[ArrayLike] | None = None,
    ) -> list[Floats]:
        """Gives each stream its piece, as one batch, and returns their losses or hidden states.

        The streams may be of any ages, and may differ from call to call.
        """
        check_many(streams, "streams")
        check_many(pieces, "pieces")
        limits.check_choice("want", want, ("nothing", "nll", "hidden"))
        count = len(streams)
        flushes = list(flush) if isinstance(flush, Iterable) else [flush] * count
        types = [None] * count if token_types is None else list(token_types)
        if set(map(len, (set(streams), pieces, flushes, types))) != {count}:
            raise InputError("streams and pieces must pair up; give each stream once, with a piece")
        self.backend.contract.check_batch(count or 1)
        return step_streams(self, streams, pieces, want, flushes, types) if count else []

    def generate(self, prompt: Piece, max_tokens: int, *rest: Any, **named: Any) -> Iterator[str]:
        """Yields the text that follows a prompt. The other arguments are those of `Stream.generate`."""
        stream = self.stream()
        stream.feed(prompt)
        return stream.generate(max_tokens, *rest, **named)

    def complete(
        self,
        prompts: Iterable[Piece],
        max_tokens: int,
        sampler: Sampler | None = None,
        stop: Stops = (),
        *,
        controls: Controls | None = None,
        batch: int = DOCUMENTS_AT_ONCE,
        raw: bool | None = None,
    ) -> list[Completion]:
        """Continues many prompts, `batch` at a time. Each gets what it would get alone."""
        check_many(prompts, "prompts")
        self.check_language_model()
        stops, start, jobs = stop_strings(stop), partial(self.cursor, raw), []
        for index, piece in enumerate(prompts):
            with naming(f"prompt {index}"):
                prompt = self.or_start(self.encode(piece, raw))
            own = sampler and sampler.restarted()
            generation = Generation(self.bundle, max_tokens, own, stops, controls)
            jobs.append(Job(start, prompt, generation.start(prompt.inputs[-RECENT:], raw)))
        Scheduler(self, batch).run(jobs)
        return [Completion(job.tokens, len(job.inputs), job.prompt.unknown) for job in jobs]

    def score(self, document: Piece, *, streams: int = 1, raw: bool | None = None) -> Score:
        """Scores one text, or its ids. With `streams`, it is cut into that many equal runs."""
        encoded = self.encode(document, raw, end_line=True)
        limits.check_range("the number of streams", streams, 1, limits.MAX_BATCH)
        runs = scoring.equal_runs("the document", encoded, streams)
        scores = list(scoring.score_documents(self.cursor(), runs, streams))
        losses = np.stack([np.asarray(score.per_token) for score in scores])
        return replace(Score.total(scores), per_token=losses if streams > 1 else losses[0])

    def score_documents(
        self, documents: Iterable[Piece], *, batch: int = DOCUMENTS_AT_ONCE, raw: bool | None = None
    ) -> list[Score]:
        """Scores each document from a fresh memory, `batch` at a time."""
        check_many(documents, "documents")
        encoded = []
        for index, document in enumerate(documents):
            with naming(f"document {index}"):
                encoded.append(self.encode(document, raw, end_line=True))
        return list(scoring.score_documents(self.cursor(), encoded, batch))

    def cursor(self, raw: bool | None = None, memory: Memory | None = None) -> Cursor:
        """Returns the inside of a new stream, for the scheduler."""
        return Cursor(self, self.backend.pool.take(memory), raw)

    def or_start(self, prompt: Encoded) -> Encoded:
        """Returns a first prompt or, if it is empty, the token that any text may follow."""
        if len(prompt.inputs):
            return prompt
        self.check_predicts()
        tokenizer = self.bundle.tokenizer
        if not tokenizer or tokenizer.start is None or self.backend.contract.input != "tokens":
            raise InputError(NO_PROMPT)
        return prompt._replace(inputs=np.array([tokenizer.start], np.int64))

    def check_predicts(self) -> None:
        """Raises unless the model gives probabilities for its next token."""
        contract = self.backend.contract
        if contract.output != "log_probs":
            again = ", or export it without --output-kind hidden" * contract.config.predicts_tokens
            problem = "this bundle gives hidden states only"
            if self.bundle.manifest.source.family == "xlnet":
                problem = "XLNet generates with two-stream attention, which is not supported"
            raise InputError(f"{problem}; use txl-export run{again}")

    def check_language_model(self) -> None:
        """Raises unless the model both reads and predicts tokens."""
        self.check_predicts()
        if self.backend.contract.input != "tokens":
            raise InputError("vectors name no token; use next_log_probs, or export for token input")

    def __deepcopy__(self, memo: Any = None) -> Model:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise InputError("a model can't be pickled; send its path, and load it in each process")


def load(
    bundle: Bundle | Location,
    backend: str | None = None,
    *,
    segment_len: int | None = None,
    **options: Any,
) -> Model:
    """Opens a bundle on a backend. With no name, `Model.backend.name` says which was chosen.

    The `options` are `threads`; an `engine` for TensorRT; the `checkpoint`'s place, for eager
    PyTorch; and the fused backend's `memory_precision`.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    bundle.contract.check_segment_len(segment_len)
    return Model(bundle, open_backend(bundle, backend, **options), segment_len)
