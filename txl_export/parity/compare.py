"""Runs a backend beside a reference, segment after segment."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend, Prediction
from txl_export.backends.pool import Slot
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.parity.report import Divergence, Errors, Failure, SegmentResult
from txl_export.parity.scenario import Scenario, Segment
from txl_export.progress import Progress

_POSITIONS_AT_ONCE = 32  # a whole segment of a large vocabulary would take gigabytes


class Expected(ABC):
    """One segment of a reference, which may know only a sample of the values."""

    nll: Floats | None
    before: list[Memory] | None = None  # the reference's memory going in, if it is known

    @abstractmethod
    def outputs(self, row: int, positions: slice) -> tuple[Floats, Ints, Ints | None]:
        """Outputs [positions, columns], where each position's is largest, and the columns."""

    @abstractmethod
    def memory(self, row: int) -> list[Floats]:
        """Each layer's new memory, [states, features]."""

    @abstractmethod
    def view(self, memory: Memory) -> list[Floats]:
        """The same part of a backend's memory."""


def by_layer(contract: Contract, memory: Memory) -> list[Floats]:
    """Each layer's memory as [states, features], with keys and values side by side."""
    if contract.memory == "hidden":
        return memory.tensors
    pairs = (np.concatenate(memory.tensors[i : i + 2]) for i in range(0, len(memory.tensors), 2))
    return [pair.swapaxes(0, 1).reshape(-1, 2 * contract.config.d_attention) for pair in pairs]


def outputs_of(contract: Contract, prediction: Prediction, row: int, positions: slice) -> Floats:
    if contract.output == "hidden":
        return prediction.hidden()[row, positions]
    return prediction.log_probs(row, positions)


def pieces(segment: Segment) -> Iterator[tuple[int, slice]]:
    for row, length in enumerate(segment.lengths.tolist()):
        for start in range(0, length, _POSITIONS_AT_ONCE):
            yield row, slice(start, min(start + _POSITIONS_AT_ONCE, length))


@np.errstate(all="ignore")
def measure_step(
    slots: Sequence[Slot], segment: Segment, expected: Expected
) -> tuple[Errors, float]:
    """Advance the slots by the segment. Gives its errors, and the sum of its losses if it has any."""
    prediction, contract = segment.feed(slots), slots[0].pool.contract
    largest, output, top1, loss = _output_errors(contract, prediction, segment, expected)
    del prediction  # a large vocabulary's is as big as the copy of the memory that comes next
    layers = [_memory_errors(slot, row, expected) for row, slot in enumerate(slots)]
    return Errors(largest, output, np.max(layers, axis=0).tolist(), top1), loss


def _output_errors(
    contract: Contract, prediction: Prediction, segment: Segment, expected: Expected
) -> tuple[float, float, float, float]:
    """The largest error, the relative error, top-1 agreement, and the sum of the losses."""
    largest, squares, spreads, agreed = [], [], [], []
    for row, positions in pieces(segment):
        wanted, top_ids, columns = expected.outputs(row, positions)
        got = outputs_of(contract, prediction, row, positions)
        agreed.append(got.argmax(-1) == top_ids)
        # NaN outside the sampled columns is a miss too.
        difference = (
            (got if columns is None else got[:, columns]) - wanted + 0 * got.sum(-1, keepdims=True)
        )
        largest.append(np.abs(difference).max())
        squares.append(np.square(difference).mean(-1))
        spreads.append(wanted.var(-1))
    # An untrained model's outputs hardly differ from each other, but round like any others.
    spread = max(float(np.concatenate(spreads).mean()), 1.0)
    output = np.sqrt(np.concatenate(squares).mean() / spread)
    loss = 0.0
    if expected.nll is not None:
        # Losses take their own path through the adaptive softmax.
        losses = prediction.nll()
        loss, missed = float(losses.sum(dtype=np.float64)), np.abs(losses - expected.nll)
        largest.append(missed.max())
        output = np.maximum(
            output, np.sqrt(np.square(missed).sum() / segment.lengths.sum() / spread)
        )
    return float(np.max(largest)), float(output), float(np.concatenate(agreed).mean()), loss


def _memory_errors(slot: Slot, row: int, expected: Expected) -> list[float]:
    memory = slot.pool.memory(slot)
    if memory.seen != slot.seen:
        return [np.inf] * slot.pool.contract.config.n_layers
    return [
        _worst_state(*pair)
        for pair in zip(expected.view(memory), expected.memory(row), strict=True)
    ]


def _worst_state(got: Floats, wanted: Floats) -> float:
    if got.shape != wanted.shape:
        return np.inf
    if not wanted.size:
        return 0.0
    sizes = np.square(wanted).mean(-1)
    scale = sizes[sizes > 0].mean() if sizes.any() else 1.0  # a fresh memory's zeros set no scale
    return float(np.sqrt(np.square(got - wanted).mean(-1).max() / scale))


def compare_segments(
    backend: Backend,
    scenario: Scenario,
    references: Iterable[Expected],
    tolerance: float,
    progress: Progress,
) -> tuple[list[SegmentResult], Failure | None, tuple[float | None, float | None]]:
    contract, rows = backend.contract, range(scenario.lengths.shape[1])
    slots, results, failure, losses = [backend.pool.take() for _ in rows], [], None, np.zeros(2)
    for index, (segment, expected) in enumerate(
        zip(scenario.segments(contract), references, strict=True)
    ):
        drift, loss = measure_step(slots, segment, expected)
        if expected.nll is not None:
            losses += expected.nll.sum(dtype=np.float64), loss
        trials: list[tuple[str, Errors, Callable[[], list[Memory]]]] = [
            ("drift", drift, functools.partial(_memories_before, backend, scenario, index))
        ]
        one_step = None
        if expected.before is not None:
            one_step, _ = measure_step(
                list(map(backend.pool.take, expected.before)), segment, expected
            )
            trials.insert(0, ("one-step", one_step, expected.before.copy))
        for kind, errors, memories in trials:
            if failure is None and (miss := _first_miss(errors, tolerance)):
                outputs = functools.partial(_all_outputs, contract, segment, expected)
                failure = Failure(
                    index,
                    kind,
                    *miss,
                    tolerance,
                    memories,
                    segment.inputs,
                    segment.lengths,
                    outputs,
                    segment.token_types,
                )
        results.append(SegmentResult(index, segment.lengths.tolist(), drift, one_step))
        progress(index + 1, len(scenario))
    means = (losses / scenario.lengths.sum()).tolist()
    return (
        results,
        failure,
        (means[0], means[1]) if contract.output == "log_probs" else (None, None),
    )


def _memories_before(backend: Backend, scenario: Scenario, index: int) -> list[Memory]:
    """By running again, since a copy before every step would double the memory that parity needs."""
    slots = [backend.pool.take() for _ in range(scenario.lengths.shape[1])]
    for segment in itertools.islice(scenario.segments(backend.contract), index):
        segment.feed(slots)
    return list(map(backend.pool.memory, slots))


def _first_miss(errors: Errors, tolerance: float) -> tuple[int | None, float] | None:
    for layer, error in [*enumerate(errors.memory), (None, errors.output)]:
        if not error <= tolerance:  # so NaN misses
            return layer, error
    return None


def _all_outputs(
    contract: Contract, segment: Segment, expected: Expected
) -> dict[str, NDArray[Any]]:
    """The reference's output for all of the step, meaningless at padding. A recording has too little."""
    rows = [expected.outputs(row, slice(None)) for row in range(len(segment.lengths))]
    return (
        {contract.output: np.stack([values for values, *_ in rows])} if rows[0][2] is None else {}
    )


def diverged(backend: Backend, scenario: Scenario, divergence: Divergence) -> Failure:
    """At the segment that diverged most."""
    index = divergence.worst_segment
    segment = next(itertools.islice(scenario.segments(backend.contract), index, None))
    return Failure(
        index, "divergence", None, divergence.nats, divergence.limit,
        functools.partial(_memories_before, backend, scenario, index),
        segment.inputs, segment.lengths, dict, segment.token_types,
    )  # fmt: skip
