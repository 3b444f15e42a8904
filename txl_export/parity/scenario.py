"""The segments that a parity run feeds: one long stream, and a ragged one beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Prediction
from txl_export.backends.pool import Slot
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError

TURNOVERS = 3
_FEWEST_SEGMENTS = 5
MAX_TOKENS = 2**26
_EMBEDDINGS, _TOKEN_TYPES = 256, 3


@dataclass(frozen=True)
class Segment:
    inputs: NDArray[Any]
    lengths: Ints
    targets: Ints | None
    token_types: Ints | None = None

    def feed(self, slots: Sequence[Slot]) -> Prediction:
        return slots[0].pool.step(slots, self.inputs, self.lengths, self.targets, self.token_types)


@dataclass(frozen=True)
class Scenario:
    ids: Ints  # [segments, rows, length + 1]: inputs, and one more for the last target
    lengths: Ints  # [segments, rows]
    covered: int | None = None  # how many of a given text's tokens are predicted

    @classmethod
    def make(
        cls,
        contract: Contract,
        ids: Ints | None = None,
        *,
        segment_len: int | None = None,
        turnovers: int = TURNOVERS,
        seed: int = 0,
        ragged_segments: int | None = None,
    ) -> "Scenario":
        """Enough of `ids`, repeated if need be, to refill the memory `turnovers` times and wrap the ring.

        The default segment is the longest, which leaves the ring no slack.
        """
        length = contract.check_segment_len(
            contract.max_segment_len if segment_len is None else segment_len
        )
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
        if ids is None:
            return cls(
                random_ids(contract, random, 2 * count * length).take(places, mode="wrap"), lengths
            )
        if len(ids) < 2:
            raise InputError("the text has fewer than 2 tokens; give a longer one")
        predicted = places[..., 1:][np.arange(length) < lengths[..., None]] % len(ids)
        return cls(ids[places % len(ids)], lengths, int(np.count_nonzero(np.unique(predicted))))

    def __len__(self) -> int:
        return len(self.lengths)

    def turnovers(self, contract: Contract) -> float | None:
        mem_len = contract.config.mem_len
        return int(self.lengths[:, 0].sum()) / mem_len if mem_len else None

    def segments(self, contract: Contract) -> Iterator[Segment]:
        for ids, lengths in zip(self.ids, self.lengths, strict=True):
            width = lengths.max()
            tokens, targets = (np.ascontiguousarray(ids[:, i : width + i]) for i in (0, 1))
            yield Segment(
                tokens if contract.input == "tokens" else _vectors(contract)[tokens % _EMBEDDINGS],
                lengths,
                targets if contract.output == "log_probs" else None,
                tokens % _TOKEN_TYPES if contract.takes_token_types else None,
            )


def random_ids(contract: Contract, random: np.random.Generator, count: int) -> Ints:
    """Spread evenly over the softmax's clusters. Without a vocabulary, they stand for vectors."""
    clusters = contract.config.clusters or [range(_EMBEDDINGS)]
    chosen = random.integers(len(clusters), size=count)
    edges = np.array([(cluster.start, cluster.stop) for cluster in clusters])[chosen]
    return random.integers(edges[:, 0], edges[:, 1])


def _vectors(contract: Contract) -> Floats:
    # RandomState's numbers are frozen across NumPy versions, as a recording needs.
    table = np.random.RandomState(0).standard_normal((_EMBEDDINGS, contract.input_width))
    return table.astype(np.float32)
