"""The segments that a parity run feeds: one long stream, and a ragged one beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Backend, Prediction
from txl_export.backends.pool import Slot
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.streams.inputs import Corpus, Encoded, Piece, as_text, encode

TURNOVERS, MAX_TOKENS = 3, 2**26
_FEWEST_SEGMENTS = 5
_POSITIONS_AT_ONCE = 32  # a segment's outputs for a large vocabulary would take gigabytes
_EMBEDDINGS, _TOKEN_TYPES = 256, 3


@dataclass(frozen=True, repr=False)
class Segment:
    inputs: NDArray[Any]
    lengths: Ints
    targets: Ints | None = None
    token_types: Ints | None = None

    def feed(self, slots: Sequence[Slot]) -> Prediction:
        return slots[0].pool.step(slots, self.inputs, self.lengths, self.targets, self.token_types)

    def pieces(self) -> Iterator[tuple[int, slice]]:
        """Yields a row and a few of its positions, until it has covered all but the padding."""
        for row, length in enumerate(self.lengths.tolist()):
            for start in range(0, length, _POSITIONS_AT_ONCE):
                yield row, slice(start, min(start + _POSITIONS_AT_ONCE, length))


@dataclass(frozen=True)
class Scenario:
    ids: Ints  # [segments, rows, length + 1]: inputs, and one more for the last target
    lengths: Ints  # [segments, rows]
    covered: int | None = field(default=None, kw_only=True)  # a given text's predicted tokens

    @staticmethod
    def make(
        contract: Contract,
        ids: Ints | None = None,
        *,
        segment_len: int | None = None,
        turnovers: int = TURNOVERS,
        seed: int = 0,
        ragged_segments: int | None = None,
    ) -> Scenario:
        """Takes enough of `ids`, repeated if need be, to refill the memory `turnovers` times.

        The default segment is the longest, which leaves the ring no slack.
        """
        length = contract.max_segment_len if segment_len is None else segment_len
        contract.check_segment_len(length)
        needed = limits.check_range("turnovers", turnovers, 1, MAX_TOKENS) * contract.config.mem_len
        limits.check_range("turnovers times mem_len", needed, 0, MAX_TOKENS)
        count = max(-(-max(needed, contract.capacity) // length) + 1, _FEWEST_SEGMENTS)
        random = np.random.default_rng(limits.check_range("the seed", seed, 0, 2**63))
        lengths = np.stack([np.full(count, length), random.integers(0, length + 1, count)], axis=1)
        lengths[:4, 1] = (length + 1) // 2, 0, length, 1
        lengths[ragged_segments or count :, 1] = 0
        lengths[-1] = np.minimum(lengths[-1], max(1, length // 3))
        starts = np.cumsum(lengths, axis=0) - lengths + [0, count * length]
        places = starts[..., None] + np.arange(length + 1)
        source = random_ids(contract, random, 2 * count * length) if ids is None else ids
        predicted = places[..., 1:][np.arange(length) < lengths[..., None]] % len(source)
        covered = None if ids is None else int(np.count_nonzero(np.unique(predicted)))
        return Scenario(source[places % len(source)], lengths, covered=covered)

    def turnovers(self, contract: Contract) -> float | None:
        mem_len = contract.config.mem_len
        return int(self.lengths[:, 0].sum()) / mem_len if mem_len else None

    def segments(self, contract: Contract) -> Iterator[Segment]:
        for ids, lengths in zip(self.ids, self.lengths, strict=True):
            tokens, targets = (np.ascontiguousarray(ids[:, i : lengths.max() + i]) for i in (0, 1))
            yield Segment(
                tokens if contract.input == "tokens" else _vectors(contract)[tokens % _EMBEDDINGS],
                lengths,
                targets if contract.output == "log_probs" else None,
                tokens % _TOKEN_TYPES if contract.takes_token_types else None,
            )

    def steps(self, backend: Backend) -> Iterator[tuple[int, Segment, list[Slot]]]:
        """Yields each segment after its number, with the streams that the caller feeds it to."""
        slots = [backend.pool.take() for _ in self.lengths[0]]
        return ((i, segment, slots) for i, segment in enumerate(self.segments(backend.contract)))


def read_text(bundle: Bundle, text: Piece | Path, raw: bool | None) -> tuple[Ints, int, list[str]]:
    """Returns the ids of a text or a .npy file, the count of unknown words, and notes on them."""
    vocab_size = bundle.contract.config.vocab_size
    if isinstance(text, os.PathLike):
        found = Encoded(Corpus().add_id_file(Path(text), vocab_size)[0])
    elif as_text(text) is None:
        found = Encoded(check_ids(text, vocab_size).ravel())  # type: ignore[arg-type]
    else:
        found = encode(bundle, text, raw, end_line=True, corpus=Corpus())
    if len(found.inputs) < 2:
        raise InputError("the text has fewer than 2 tokens; give a longer one")
    cut = f"Only the first {MAX_TOKENS:,} tokens are read; score takes any length."
    ids = np.asarray(found.inputs[:MAX_TOKENS])
    return ids, found.unknown, [cut] * (len(found.inputs) > MAX_TOKENS)


def random_ids(contract: Contract, random: np.random.Generator, count: int) -> Ints:
    """Spreads ids evenly over the softmax's clusters. Without a vocabulary, they stand for vectors."""
    clusters = contract.config.clusters or [range(_EMBEDDINGS)]
    chosen = random.integers(len(clusters), size=count)
    edges = np.array([(cluster.start, cluster.stop) for cluster in clusters])[chosen]
    return random.integers(edges[:, 0], edges[:, 1])


def _vectors(contract: Contract) -> Floats:
    # RandomState's numbers are frozen across NumPy versions, as a recording needs.
    table = np.random.RandomState(0).standard_normal((_EMBEDDINGS, contract.input_width))
    return table.astype(np.float32)
