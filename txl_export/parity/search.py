"""Looks for the settings, which no weight shows, that give what the user's own code gave."""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from txl_export.bundle import Contract
from txl_export.checkpoints import Checkpoint
from txl_export.errors import InputError
from txl_export.model import Activation, ModelConfig, weight_table
from txl_export.model.reference import TransformerXL
from txl_export.parity.against import OwnOutputs
from txl_export.parity.live import as_backend

Changes = dict[str, Any]

_SWITCHES = (
    "pre_norm", "final_norm", "scale_embeddings", "attention_relu", "feed_forward_relu",
    "zero_start", "same_length", "inclusive_window", "reversed_clusters",
)  # fmt: skip
_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3, 1e-4)
_PUBLISHED_CLAMPS = (400, 820, 1000)
# Single changes are all tried. These bound the search among combinations.
_MOST_TRIALS, _MOST_SECONDS = 400, 60
_MOST_ANSWERS = 3


@dataclass(frozen=True, order=True)
class _Trial:
    """Nearer sorts first: a later first miss, and then a smaller error in that segment."""

    segments_left: int
    log_error: float
    first_miss: int = field(compare=False)
    config: ModelConfig = field(compare=False)


def search_settings(
    checkpoint: Checkpoint, contract: Contract, own: OwnOutputs, tolerance: float, row: int
) -> list[Changes]:  # fmt: skip
    """Sets of changes that each match, smallest first. `row` is one that misses as things stand.

    It goes on from the nearest trial so far, one change at a time. A trial stops at its first miss,
    so most cost a single segment.
    """
    trials = _Trials(checkpoint, contract, own, tolerance, row)
    start, deadline = checkpoint.config, time.monotonic() + _MOST_SECONDS
    nearest, tried = [trial] if (trial := trials.run(start)) else [], {start}
    while nearest and len(tried) < _MOST_TRIALS and time.monotonic() < deadline:
        matches = []
        for config in _neighbours(heapq.heappop(nearest), own):
            if config not in tried and (trial := trials.run(config)):
                tried.add(config)
                if trial.segments_left:
                    heapq.heappush(nearest, trial)
                else:
                    matches.append(trial)
        if matches:
            answers = [trials.fewest_changes(t.config) for t in sorted(matches)[:_MOST_ANSWERS]]
            fewest = min(map(len, answers))
            return [a for i, a in enumerate(answers) if len(a) == fewest and a not in answers[:i]]
    return []


class _Trials:
    def __init__(
        self, checkpoint: Checkpoint, contract: Contract, own: OwnOutputs, tolerance: float,
        row: int,
    ) -> None:  # fmt: skip
        self._checkpoint, self._contract, self._own = checkpoint, contract, own
        self._tolerance = tolerance
        self._rows = [row, *(other for other in range(len(own.values)) if other != row)]

    def run(self, config: ModelConfig) -> _Trial | None:
        """None if these settings need weights that the checkpoint lacks."""
        own, names, weights = self._own, weight_table(config).keys(), self._checkpoint.weights
        if not names <= weights.keys():
            return None
        model = TransformerXL.from_weights(config, {name: weights[name] for name in names})
        backend = as_backend(model, replace(self._contract, config=config))
        per_row, logs = -(-own.length // own.segment_len), []
        for row in self._rows:
            for span, got in own.segments(backend, row):
                errors = own.errors(got, (row, span)).max(axis=-1)
                logs.append(float(np.log(errors + self._tolerance / 100).mean()))
                if (misses := errors > self._tolerance).any():
                    left = per_row * len(self._rows) - len(logs) + 1
                    return _Trial(left, logs[-1], span.start + int(misses.argmax()), config)
        return _Trial(0, float(np.mean(logs)), own.length, config)

    def fewest_changes(self, config: ModelConfig) -> Changes:
        """Without those that the search made on its way, and that the match doesn't need."""
        start = self._checkpoint.config
        for name in _changes(start, config):
            without = _changed(config, name, getattr(start, name))
            if without and (trial := self.run(without)) and not trial.segments_left:
                config = without
        return _changes(start, config)


def _neighbours(trial: _Trial, own: OwnOutputs) -> Iterator[ModelConfig]:
    config, lengths = trial.config, _lengths_near(trial.first_miss, own.segment_len)
    if config.zero_start:  # a wrong length shows at once, so the first miss says nothing of it
        lengths |= _lengths_near(config.mem_len, own.segment_len)
    choices: dict[str, Any] = {name: [not getattr(config, name)] for name in _SWITCHES}
    choices["activation"], choices["norm_eps"] = get_args(Activation), _EPSILONS
    farthest = own.length + config.mem_len * config.zero_start
    choices["clamp_len"] = [
        -1,
        *(n for n in sorted({*lengths, *_PUBLISHED_CLAMPS}) if n < farthest),
    ]
    choices["mem_len"] = sorted({0, *lengths, 2 * config.mem_len, own.length})
    if own.targets is None:
        choices["bidirectional"] = [not config.bidirectional] * (not config.has_softmax)
    for name, values in choices.items():
        yield from filter(None, (_changed(config, name, value) for value in values))


def _lengths_near(position: int, segment_len: int) -> set[int]:
    """A length that is too long in our settings first shows just past the user's own."""
    close = range(position - min(segment_len, 8), position + 3)
    rounded = (position - position % unit for unit in (segment_len, 10, 16, 100, 128))
    return {n for n in itertools.chain(close, rounded, [position // 2]) if n > 0}


def _changed(config: ModelConfig, name: str, value: Any) -> ModelConfig | None:
    try:
        return replace(config, **{name: value})
    except InputError:  # such as same_length with no memory
        return None


def _changes(start: ModelConfig, config: ModelConfig) -> Changes:
    return {name: value for name, value in vars(config).items() if value != getattr(start, name)}
