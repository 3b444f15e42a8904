"""Runs a backend beside a reference, segment after segment."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend, open_backend
from txl_export.backends.source import load_source
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError, TxlError
from txl_export.parity.expected import Errors, Expected, measure_step
from txl_export.parity.recording import Recording
from txl_export.parity.report import (
    MEMORY_TOLERANCES,
    TOLERANCES,
    Failure,
    ParityReport,
    SegmentResult,
)
from txl_export.parity.scenario import Scenario, Segment
from txl_export.progress import Progress, no_progress

if TYPE_CHECKING:
    from txl_export.checkpoints import Checkpoint

Reference = Literal["auto", "eager", "recorded"]


def check_parity(
    bundle: Bundle | str | os.PathLike[str],
    backend: Backend | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
    *,
    reference: Reference = "auto",
    ids: Ints | None = None,
    segment_len: int | None = None,
    turnovers: int | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    progress: Progress = no_progress,
) -> ParityReport:
    """Compare with the eager reference or, where that can't be had, with the bundle's recording.

    A recording has one fixed input, so choosing anything about the input needs the eager reference.
    The default backend is ONNX Runtime on the CPU.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    backend = backend or open_backend(bundle)
    if tolerance is None:
        tolerance = _default_tolerance(bundle, backend)
    check_tolerance(tolerance)
    given: dict[str, Any] = {"segment_len": segment_len, "turnovers": turnovers, "seed": seed}
    given = {name: value for name, value in given.items() if value is not None}
    if ids is not None:
        given["ids"] = check_ids(ids, bundle.contract.config.vocab_size).ravel()
    needs_eager = bool(given or checkpoint or backend.contract.memory != bundle.contract.memory)
    if reference not in ("auto", "eager", "recorded") or (reference == "recorded" and needs_eager):
        raise InputError(
            "a recording has its own input and serves exported graphs only; use --reference eager"
        )

    loaded, detail = None, "outputs recorded at export"
    scenario = Scenario.make(bundle.contract, **given)
    if not isinstance(checkpoint, str | os.PathLike | None):
        loaded = checkpoint
    elif reference != "recorded":
        try:
            loaded = load_source(bundle, checkpoint)
        except TxlError as error:
            if needs_eager or reference == "eager":
                raise
            detail += f", because {error}"

    expected: Iterable[Expected]
    if loaded is None:
        recording = Recording.load(bundle.path(files.RECORDING))
        scenario, expected = recording.scenario, recording.replay(backend.contract)
    else:
        from txl_export.parity.live import run_reference

        expected, detail = (
            run_reference(loaded.model(), backend.contract, scenario),
            f"PyTorch on {loaded.source}",
        )
    segments, failure, losses = _compare(backend, scenario, expected, tolerance, progress)
    return ParityReport(
        backend.name, backend.device, backend.contract.precision, "eager" if loaded else "recorded", detail,
        tolerance, scenario.turnovers(bundle.contract), bundle.manifest.source.random_weights,
        segments, failure, *losses,
    )  # fmt: skip


def _default_tolerance(bundle: Bundle, backend: Backend) -> float:
    weights = TOLERANCES[bundle.contract.precision]
    memory = MEMORY_TOLERANCES[backend.memory_precision or "fp32"]
    return max(bundle.manifest.tolerance or weights, memory if memory > weights else 0)


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}; give a positive number")


def _compare(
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
