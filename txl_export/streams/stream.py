"""One long sequence, read piece by piece."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from txl_export.backends import Distribution
from txl_export.backends.validation import check_token_types
from txl_export.bundle import Memory
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.streams import scoring, suggestions
from txl_export.streams.cursor import Cursor, read_pieces, read_token
from txl_export.streams.generation import Completion, Generation, Stops, Token, search
from txl_export.streams.inputs import Piece, as_text
from txl_export.streams.sampling import Controls, Sampler
from txl_export.streams.scoring import Ranking
from txl_export.streams.segments import Want, check_finite
from txl_export.streams.snapshot import save_state
from txl_export.streams.suggestions import Suggestion

if TYPE_CHECKING:
    from txl_export.streams.model import Model

Answer = TypeVar("Answer")


class Stream:
    """Reads one long sequence in pieces. `Model.stream` makes one, and any thread may use it.

    A piece is text, a `TextFile`, ids or embeddings. A text's last word counts as complete, unless
    `flush=False` holds it back until more comes. A call that is interrupted, as by Ctrl-C, leaves
    the stream as it was before that piece or token, or after it.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._model, self._lock = cursor, cursor.model, threading.RLock()

    @property
    def tokens_seen(self) -> int:
        """Counts the tokens that the stream has read."""
        return self._use(lambda cursor: cursor.slot.seen)

    @property
    def raw(self) -> bool | None:
        """Says whether its text is ordinary or tokenised. None tells them apart as it reads."""
        return self._cursor.raw

    @property
    def unknown_words(self) -> int:
        """Counts the words that the vocabulary lacks, since it was made, forked, restored or reset."""
        return self._use(lambda cursor: cursor.unknown)

    def feed(
        self, piece: Piece, *, flush: bool = True, token_types: ArrayLike | None = None
    ) -> None:
        """Reads a piece, and computes no probabilities."""
        step_streams(self._model, [self], [piece], "nothing", [flush], [token_types])

    def score(self, piece: Piece, *, flush: bool = True) -> Floats:
        """Reads a piece, and returns each token's loss in nats. A stream's first token has none."""
        return step_streams(self._model, [self], [piece], "nll", [flush], [None])[0]

    def hidden_states(
        self, piece: Piece, *, flush: bool = True, token_types: ArrayLike | None = None
    ) -> Floats:
        """Reads a piece, and returns the model's output for each token, [tokens, width]."""
        return step_streams(self._model, [self], [piece], "hidden", [flush], [token_types])[0]

    def score_candidates(self, pieces: Iterable[Piece]) -> list[Floats]:
        """Returns the losses of each piece as the stream's next, and reads none of them.

        In text, an unknown word costs what one rare word would, and an empty text has one
        infinite loss. So the lowest sum marks the likeliest candidate.
        """
        pieces, _ = scoring.check_ranking(pieces, None)
        found = self._use(scoring.score_candidates, pieces)
        return [
            np.asarray(s.per_token if s.tokens or as_text(p) is None else [np.inf], np.float32)
            for p, s in zip(pieces, found, strict=True)
        ]

    def rescore(
        self,
        candidates: Iterable[Piece],
        scores: Iterable[float] | None = None,
        *,
        context: Piece | None = None,
        lm_weight: float = 1.0,
        length_bonus: float = 0.0,
    ) -> Ranking:
        """Picks the best candidate to follow the stream and `context`. The stream doesn't change.

        Each gets its first-pass score, plus `lm_weight` times its log-probability, plus
        `length_bonus` for each word (or each token, if it is ids). The highest wins.
        """
        return self._use(scoring.rescore, candidates, scores, context, lm_weight, length_bonus)

    def suggest(self, k: int = 5) -> list[Suggestion]:
        """Returns the likeliest next tokens, but for the unknown word. The stream doesn't change."""
        return self._use(suggestions.next_tokens, k)

    def complete_word(self, typed: str = "", k: int = 5) -> list[Suggestion]:
        """Returns the likeliest words for the half-typed one that ends `typed`, and reads nothing.

        It matches the word in any case, except that a first capital is kept.
        """
        return self._use(suggestions.complete_word, typed, k)

    def report_suggestions(self, text: str, k: int = 5, complete: bool = False) -> dict[str, Any]:
        """Returns what `txl-export suggest --json` prints for a text. The stream doesn't change."""
        if complete:
            found, known = self.complete_word(text, k), re.sub(r"(?<!\S)\S+\Z", "", text)
            unknown = self._model.encode(known, self.raw).unknown
        else:
            (stream := self.fork()).feed(text)
            found, unknown = stream.suggest(k), stream.unknown_words
        return {"suggestions": list(map(asdict, found)), "unknown": unknown}

    def next_log_probs(self) -> Floats:
        """Returns the log-probability of every possible next token, [vocab_size]."""
        return check_finite(self.next_token().log_probs())

    def next_token(self) -> Distribution:
        """Returns the next token's distribution, whose parts are computed as they are used."""
        return self._use(lambda cursor: cursor.release().distribution())

    def generate(
        self,
        max_tokens: int,
        sampler: Sampler | None = None,
        stop: Stops = (),
        *,
        controls: Controls | None = None,
    ) -> Iterator[str]:
        """Yields new text as it comes. The stream reads a stop string, which is not yielded."""
        self._model.bundle.require_tokenizer()
        tokens = self.generate_tokens(max_tokens, sampler, stop, controls=controls)
        yield from (token.text for token in tokens if token.text)

    def generate_ids(
        self, max_tokens: int, sampler: Sampler | None = None, *, controls: Controls | None = None
    ) -> Iterator[int]:
        """Yields new ids, each after the stream has read it. They may include the unknown word's."""
        if max_tokens != 0:
            for token in self.generate_tokens(max_tokens, sampler, controls=controls, text=False):
                yield token.id

    def generate_tokens(
        self,
        max_tokens: int,
        sampler: Sampler | None = None,
        stop: Stops = (),
        *,
        controls: Controls | None = None,
        text: bool = True,
    ) -> Iterator[Token]:
        """Yields new tokens, with their ids, text and log-probabilities. It checks settings at once."""
        self._model.check_language_model()
        generation = Generation(self._model.bundle, max_tokens, sampler, stop, controls)
        with self._lock:
            self.next_token()
            if text or generation.stops:
                generation.start(self._cursor.recent, self.raw)
        return self._generate(generation)

    def beam_search(
        self,
        max_tokens: int,
        beams: int = 4,
        stop: Stops = (),
        *,
        controls: Controls | None = None,
        length_penalty: float = 1.0,
    ) -> list[Completion]:
        """Returns a completion for each beam, the best first. The stream doesn't change."""
        self._model.check_language_model()
        return self._use(search, max_tokens, beams, stop, controls, length_penalty)

    def memory(self) -> Memory:
        """Returns a copy of each layer's memory."""
        return self._use(lambda cursor: cursor.slot.pool.memory(cursor.slot))

    def fork(self) -> Stream:
        """Returns an independent stream that has read the same."""
        return Stream(self._use(Cursor.fork))

    def reset(self) -> None:
        """Forgets all that the stream has read."""
        with self._lock:
            self._cursor = self._model.cursor(self.raw)

    def save(self, path: Location) -> None:
        """Writes the stream to a file, atomically, for `Model.restore`."""
        self._use(save_state, Path(path))

    def __deepcopy__(self, memo: Any = None) -> Stream:
        return self.fork()

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise InputError("a stream can't be pickled; use Stream.save and Model.restore")

    def _use(self, work: Callable[..., Answer], *arguments: Any) -> Answer:
        with self._lock:
            return work(self._cursor.settle(), *arguments)

    def _generate(self, generation: Generation) -> Iterator[Token]:
        sample = generation.sampler.sample
        while generation.left:
            with self._lock:
                cursor = self._cursor
                if cursor.reading or cursor.held.text:  # from a call between two tokens
                    cursor.settle().release()
                steered = generation.steered(cursor)
                token = generation.choose(cursor, steered, sample(steered))
                read_token(cursor, token.id)
            yield token


def cursor_of(stream: Stream) -> Cursor:
    """Returns a copy of a stream's cursor, which has read any text that was held back."""
    stream._model.check_language_model()
    cursor = stream.fork()._cursor
    return cursor.release() if cursor.held.text else cursor


def step_streams(
    model: Model,
    streams: Sequence[Stream],
    pieces: Sequence[Piece],
    want: Want,
    flushes: Sequence[bool],
    token_types: Sequence[ArrayLike | None],
) -> list[Floats]:
    """Gives each stream its piece, in one batch. If any piece is bad, no stream changes."""
    backend = model.backend
    if not all(isinstance(s, Stream) and s._model is model for s in streams):
        raise InputError("a stream belongs to a different model; step it with the one that made it")
    if want == "nll":
        model.check_language_model()
    if want == "hidden" and not backend.gives_hidden:
        raise InputError(f"{backend.name} gives no hidden states; export with --output-kind hidden")
    with ExitStack() as locks:
        for stream in sorted(streams, key=id):  # one order for all threads, so none can deadlock
            locks.enter_context(stream._lock)
        cursors = [stream._cursor.settle() for stream in streams]
        encoded = list(map(Cursor.encode, cursors, pieces, flushes))
        types = [
            None if own is None else check_token_types(backend.contract, own, (len(piece.inputs),))
            for own, piece in zip(token_types, encoded, strict=True)
        ]
        return read_pieces(cursors, encoded, want, types)
