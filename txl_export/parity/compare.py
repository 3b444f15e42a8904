"""Runs a backend beside a reference, segment after segment."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend
from txl_export.bundle import Contract, Memory
from txl_export.parity.expected import Errors, Expected, measure_step
from txl_export.parity.report import Divergence, Failure, SegmentResult
from txl_export.parity.scenario import Scenario, Segment
from txl_export.progress import Progress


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
                outputs = functools.partial(_whole_outputs, contract, segment, expected)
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


def _whole_outputs(
    contract: Contract, segment: Segment, expected: Expected
) -> dict[str, NDArray[Any]]:
    """The reference's output for the whole step, meaningless at padding. A recording has too little."""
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
