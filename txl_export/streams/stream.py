"""One long sequence, read piece by piece."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import ArrayLike

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.backends.validation import check_token_types
from txl_export.bundle import Memory
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams import beams as beam_search
from txl_export.streams import rescoring, suggestions
from txl_export.streams.controls import Controls
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import MAX_GENERATED, Completion, Generation, Token
from txl_export.streams.runner import Piece, Runner, check_many
from txl_export.streams.sampling import Sampler
from txl_export.streams.stepping import Want, check_finite, read_pieces, released
from txl_export.streams.suggestions import Suggestion
from txl_export.streams.writer import Stops


class Stream:
    """Made by `Model.stream`. Any thread may use it; calls on one stream take turns.

    The end of a text may be half a word, so `feed`, `score` and `hidden_states` hold it back until
    more comes. Passing `flush=True`, feeding ids, or asking what comes next releases it.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._runner, self._lock = cursor, cursor.runner, threading.RLock()

    @property
    def tokens_seen(self) -> int:
        return self._cursor.slot.seen

    @property
    def raw(self) -> bool | None:
        """Whether its text still needs splitting into words; None leaves that to the tokenizer."""
        return self._cursor.raw

    @property
    def unknown_words(self) -> int:
        """Words that the vocabulary lacks, since this stream was made, forked, restored or reset."""
        return self._cursor.unknown

    def feed(
        self, piece: Piece, *, flush: bool = False, token_types: ArrayLike | None = None
    ) -> None:
        """Read a piece, computing no distribution. Without `flush`, a last word is held back."""
        self._read(piece, "nothing", flush, token_types)

    def score(self, piece: Piece, *, flush: bool = False) -> Floats:
        """Read a piece, and give each token's loss in nats. A stream's very first token has none.

        Without `flush`, a last word is held back, and its loss comes with the next piece.
        """
        return self._read(piece, "nll", flush)

    def hidden_states(
        self, piece: Piece, *, flush: bool = False, token_types: ArrayLike | None = None
    ) -> Floats:
        """Read a piece, and give the model's output for each token, [tokens, width].

        Without `flush`, a last word is held back, so one word alone gives no rows.
        """
        return self._read(piece, "hidden", flush, token_types)

    def score_candidates(self, pieces: Iterable[Piece]) -> list[Floats]:
        """Each piece's losses, as `fork().score(piece, flush=True)` gives them, without the copies.

        The stream doesn't change. Give its own text with `flush`, or its last word joins each piece.
        """
        check_many(pieces, "candidates")
        self._runner.check_language_model()
        with self._lock:
            candidates = [self._cursor.encode(piece).inputs for piece in pieces]
            return rescoring.score_candidates(self._cursor, candidates)

    def suggest(self, k: int = 5) -> list[Suggestion]:
        """The likeliest next tokens, but for the unknown word. The stream doesn't change."""
        with self._lock:
            return suggestions.next_tokens(self._cursor, k)

    def complete_word(self, typed: str = "", k: int = 5) -> list[Suggestion]:
        """The likeliest whole words for the half-typed one that ends the stream's text and `typed`.

        The stream doesn't change.
        """
        with self._lock:
            return suggestions.complete_word(self._cursor, typed, k)

    def next_log_probs(self) -> Floats:
        """The whole distribution of the next token, [vocab_size]."""
        return check_finite(self.next_token().log_probs())

    def next_token(self) -> Distribution:
        """The next token's distribution, whose clusters are computed as they are used."""
        with self._lock:
            return self._release().distribution()

    def generate(
        self, max_tokens: int, sampler: Sampler | None = None, stop: Stops = (),
        *, controls: Controls | None = None,
    ) -> Iterator[str]:  # fmt: skip
        """Sample text as it comes. A stop string is read by the stream, but not yielded."""
        self._runner.bundle.require_tokenizer()
        for token in self.generate_tokens(max_tokens, sampler, stop, controls=controls):
            if token.text:
                yield token.text

    def generate_ids(
        self, max_tokens: int, sampler: Sampler | None = None, *, controls: Controls | None = None
    ) -> Iterator[int]:
        """Sample tokens one at a time. The stream has read each one by the time that it is yielded."""
        if limits.check_range("max_tokens", max_tokens, 0, MAX_GENERATED):
            for token in self.generate_tokens(max_tokens, sampler, controls=controls, text=False):
                yield token.id

    def generate_tokens(
        self, max_tokens: int, sampler: Sampler | None = None, stop: Stops = (),
        *, controls: Controls | None = None, text: bool = True,
    ) -> Iterator[Token]:  # fmt: skip
        """As `generate`, with each token's id and log-probability, and the reason for the end.

        Bad settings are refused at once. Without `text`, no tokenizer's library is needed.
        """
        with self._lock:
            cursor = self._release()
            cursor.distribution()
            previous = cursor.recent[-1] if cursor.recent else None
        return self._generate(
            Generation(self._runner, previous, max_tokens, sampler, stop, controls, with_text=text)
        )

    def beam_search(
        self, max_tokens: int, beams: int = 4, stop: Stops = (),
        *, controls: Controls | None = None, length_penalty: float = 1.0,
    ) -> list[Completion]:  # fmt: skip
        """The best completions first, one for each beam. The stream doesn't change."""
        with self._lock:
            start = released(self._cursor)
            return beam_search.search(start, max_tokens, beams, stop, controls, length_penalty)

    def memory(self) -> Memory:
        with self._lock:
            return self._cursor.memory()

    def fork(self) -> Stream:
        """An independent stream that has read the same."""
        with self._lock:
            return Stream(self._cursor.fork())

    def reset(self) -> None:
        with self._lock:
            self._cursor = Cursor.fresh(self._runner, self.raw)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state, atomically, for `Model.restore`."""
        with self._lock:
            snapshot = self._cursor.snapshot()
        snapshot.save(Path(path), self._runner.backend.contract, self._runner.model_id)

    def __copy__(self) -> Stream:
        return self.fork()

    def __deepcopy__(self, memo: Any) -> Stream:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InputError("a stream can't be pickled; use Stream.save and Model.restore")

    def _read(
        self, piece: Piece, want: Want, flush: bool, types: ArrayLike | None = None
    ) -> Floats:
        each = None if types is None else [types]
        return step_streams(self._runner, [self], [piece], want, [flush], each)[0]

    def _release(self) -> Cursor:
        if self._cursor.held.text:
            self.feed("", flush=True)
        return self._cursor

    def _generate(self, generation: Generation) -> Iterator[Token]:
        while generation.left:
            with self._lock:
                cursor = self._release()
                token = generation.choose(cursor)
                cursor.read_token(token.id)
            yield token


def step_streams(
    runner: Runner, streams: Sequence[Stream], pieces: Sequence[Piece], want: Want,
    flushes: Sequence[bool], token_types: list[ArrayLike] | None,
) -> list[Floats]:  # fmt: skip
    """Give each stream its piece, in one batch. If any piece is bad, no stream changes."""
    backend = runner.backend
    if want not in ("nothing", "nll", "hidden"):
        raise InputError(f"want is {want!r}; give 'nothing', 'nll' or 'hidden'")
    if not streams:
        return []
    if not all(isinstance(s, Stream) and s._runner is runner for s in streams):
        raise InputError(
            "a stream belongs to a different model; step it with the model that made it"
        )
    backend.contract.check_batch(len(streams))
    if want == "nll":
        runner.check_language_model()
    if want == "hidden" and not backend.gives_hidden:
        raise InputError(
            f"{backend.name} gives no hidden states here; export with --output-kind hidden"
        )
    with ExitStack() as locks:
        for stream in sorted(streams, key=id):  # one order for all threads, so none can deadlock
            locks.enter_context(stream._lock)
        cursors = [stream._cursor for stream in streams]
        encoded = list(map(Cursor.encode, cursors, pieces, flushes))
        types = [
            check_token_types(backend.contract, values, (len(piece.inputs),))
            for values, piece in zip(token_types or (), encoded, strict=False)
        ]
        return read_pieces(cursors, encoded, want, types)


def released_cursor(stream: Stream) -> Cursor:
    """For callers that have the stream to themselves. It has read any text that it held back."""
    return stream._release()
