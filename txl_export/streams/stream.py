"""One long sequence, read piece by piece."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export import limits
from txl_export.backends import Backend, Distribution
from txl_export.backends.validation import check_inputs
from txl_export.bundle import Bundle, Memory
from txl_export.bundle.integrity import digest_of
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams.generation import Writer
from txl_export.streams.sampling import Sampler
from txl_export.streams.snapshot import Snapshot
from txl_export.streams.stepping import Cursor, Want, advance
from txl_export.text import ByteTokenizer
from txl_export.text.tokenizer import HeldText

Piece = str | bytes | ArrayLike  # text, ids [n], or embeddings [n, d_model]

MAX_GENERATED = 2**62


@dataclass(frozen=True)
class Runner:
    """What all streams of one loaded model share."""

    bundle: Bundle
    backend: Backend
    segment_len: int

    @property
    def model_id(self) -> str:
        """All that decides what a memory means. Saved states hold it, so its recipe is fixed."""
        contract = self.backend.contract
        config = contract.config
        window = [
            config.mem_len,
            config.clamp_len,
            config.same_length,
            config.inclusive_window,
            config.zero_start,
        ]
        # These change the function without changing a weight.
        layout = [config.pre_norm, config.norm_eps, config.cutoffs, config.reversed_clusters]
        form = [contract.memory, contract.precision, contract.output]
        return digest_of([self.bundle.manifest.source.fingerprint, window, layout, form])


class Stream:
    """Made by `Model.stream`. Any thread may use it; calls on one stream take turns.

    The end of a text may be half a word, so it is held back until more comes. Passing `flush`,
    feeding ids, or asking what comes next releases it.
    """

    def __init__(
        self, runner: Runner, raw: bool | None = None, snapshot: Snapshot | None = None
    ) -> None:
        self._runner, self._raw, self._lock = runner, raw, threading.RLock()
        self._start_from(snapshot)

    @property
    def tokens_seen(self) -> int:
        return self._cursor.seen

    @property
    def raw(self) -> bool | None:
        """Whether its text still needs splitting into words; None leaves that to the tokenizer."""
        return self._raw

    @property
    def unknown_words(self) -> int:
        """Words that the vocabulary lacks, since this stream was made, forked, restored or reset."""
        return self._unknown

    def feed(self, piece: Piece, *, flush: bool = False) -> None:
        """Read a piece of any size, computing no distribution."""
        step_streams([self], [piece], "nothing", flush)

    def score(self, piece: Piece, *, flush: bool = False) -> Floats:
        """Read a piece, and give each token's loss in nats. A stream's very first token has none."""
        return step_streams([self], [piece], "nll", flush)[0]

    def hidden_states(self, piece: Piece, *, flush: bool = False) -> Floats:
        """Read a piece, and give the last layer's output, [tokens, d_model]."""
        return step_streams([self], [piece], "hidden", flush)[0]

    def next_log_probs(self) -> Floats:
        """The whole distribution of the next token, [vocab_size]."""
        return self.next_token().log_probs()

    def next_token(self) -> Distribution:
        """The next token's distribution, whose clusters are computed as they are used."""
        with self._lock:
            self._cursor.check_whole()
            if self._held.text:
                self.feed("", flush=True)
            self._check_predicts()
            if self._cursor.upcoming is None:
                raise InputError("a stream predicts nothing before its first token; give a prompt")
            return self._cursor.upcoming()

    def generate_ids(self, max_tokens: int, sampler: Sampler | None = None) -> Iterator[int]:
        """Sample tokens one at a time. The stream has read each one by the time that it is yielded."""
        sampler = sampler or Sampler()
        for _ in range(limits.check_range("max_tokens", max_tokens, 0, MAX_GENERATED)):
            with self._lock:
                token = sampler.sample(self.next_token())
                self.feed([token])
            yield token

    def generate(
        self, max_tokens: int, sampler: Sampler | None = None, stop: str | Sequence[str] = ()
    ) -> Iterator[str]:
        """Sample text as it comes. A stop string is read by the stream, but not yielded."""
        writer = self.writer(stop)
        for token in self.generate_ids(max_tokens, sampler):
            if text := writer.write(token):
                yield text
            if writer.stopped:
                return
        if text := writer.finish():
            yield text

    def writer(self, stop: str | Sequence[str] = ()) -> Writer:
        """Turns the tokens that follow what the stream has read into text."""
        tokenizer = self._runner.bundle.require_tokenizer()
        self.next_token()
        return Writer(tokenizer, self._last_token, stop)

    def memory(self) -> Memory:
        with self._lock:
            return self._cursor.memory()

    def fork(self) -> Stream:
        """An independent stream that has read the same."""
        with self._lock:
            twin = Stream(self._runner, self._raw)
            twin._cursor = self._cursor.fork()
            twin._held, twin._last_token = self._held, self._last_token
            return twin

    def reset(self) -> None:
        with self._lock:
            self._start_from(None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state, atomically, for `Model.restore`."""
        with self._lock:
            upcoming = self._cursor.upcoming() if self._cursor.upcoming else None
            snapshot = Snapshot(
                self._cursor.memory(), upcoming, self._last_token, self._held, self._raw
            )
        snapshot.save(Path(path), self._runner.backend.contract, self._runner.model_id)

    def prepare(self, piece: Piece, flush: bool = False) -> tuple[NDArray[Any], HeldText, int]:
        """Checked inputs, the text to hold back, and the count of unknown words. It changes nothing."""
        contract, bundle = self._runner.backend.contract, self._runner.bundle
        if not isinstance(piece, str | bytes):
            inputs = check_inputs(contract, piece, ("n",))
            if not self._held.text:
                return inputs, self._held, 0
            released, held, unknown = self.prepare("", flush=True)
            return np.concatenate([released, inputs]), held, unknown
        if contract.input != "tokens":
            raise InputError(
                "this model takes embeddings, not text; give floats of shape [n, d_model]"
            )
        tokenizer = bundle.require_tokenizer()
        if isinstance(piece, bytes) and not isinstance(tokenizer, ByteTokenizer):
            raise InputError(
                "only a byte model's stream takes bytes; decode them to a string first"
            )
        encoder = tokenizer.encoder(raw=self._raw)
        encoder.resume(self._held)
        parts = [encoder.feed(piece), *([encoder.finish(end_line=False)] if flush else [])]
        return np.concatenate(parts), encoder.held(), encoder.unknown

    def _start_from(self, snapshot: Snapshot | None) -> None:
        fresh = Snapshot(
            Memory.fresh(self._runner.backend.contract), None, None, HeldText(), self._raw
        )
        start = snapshot or fresh
        upcoming = start.upcoming
        slot = self._runner.backend.pool.take(start.memory)
        self._cursor = Cursor(slot, None if upcoming is None else lambda: upcoming)
        self._held, self._last_token, self._unknown = start.held, start.last_token, 0

    def _check_predicts(self) -> None:
        if self._runner.backend.contract.output != "log_probs":
            raise InputError(
                "this bundle gives hidden states only; export it without --output-kind hidden"
            )


def step_streams(
    streams: Sequence[Stream],
    pieces: Sequence[Piece],
    want: Want,
    flush: bool | Sequence[bool] = False,
) -> list[Floats]:
    """Give each stream its piece, in one batch. If any piece is bad, no stream changes."""
    if len(streams) != len(pieces) or len(set(streams)) != len(streams):
        raise InputError("streams and pieces don't pair up; give each stream once, with one piece")
    if want not in ("nothing", "nll", "hidden"):
        raise InputError(f"want is {want!r}; give 'nothing', 'nll' or 'hidden'")
    if not streams:
        return []
    runner = streams[0]._runner
    if any(stream._runner is not runner for stream in streams):
        raise InputError(
            "these streams belong to different models; step each model's streams apart"
        )
    runner.backend.contract.check_batch(len(streams))
    takes_ids = runner.backend.contract.input == "tokens"
    if want == "nll":
        streams[0]._check_predicts()
        if not takes_ids:
            raise InputError("embeddings name no token to score; use next_log_probs instead")
    if want == "hidden" and not runner.backend.gives_hidden:
        raise InputError(
            f"{runner.backend.name} gives no hidden states here; export with --output-kind hidden"
        )
    flushes = [flush] * len(streams) if isinstance(flush, bool) else flush
    with ExitStack() as locks:
        for stream in sorted(streams, key=id):  # one order for all threads, so none can deadlock
            locks.enter_context(stream._lock)
            stream._cursor.check_whole()
        prepared = [
            s.prepare(piece, f) for s, piece, f in zip(streams, pieces, flushes, strict=True)
        ]
        cursors = [stream._cursor for stream in streams]
        results = advance(
            runner.backend, cursors, [inputs for inputs, *_ in prepared], want, runner.segment_len
        )
        for stream, (inputs, held, unknown) in zip(streams, prepared, strict=True):
            stream._held = held
            stream._unknown += unknown
            if takes_ids and len(inputs):
                stream._last_token = int(inputs[-1])
            stream._cursor.mid_piece = False
    return results
