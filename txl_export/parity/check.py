"""Chooses a reference and tolerances for a backend, and runs every check that applies."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from txl_export.backends import Backend
from txl_export.backends.source import at_lengths_of, load_source
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError, TxlError
from txl_export.parity.against import OwnOutputs
from txl_export.parity.against_file import read_against
from txl_export.parity.agreement import Agreement, assumptions, judge_backend, judge_reference
from txl_export.parity.compare import compare_segments, diverged
from txl_export.parity.coverage import files_run_by, other_backends_note
from txl_export.parity.expected import Expected
from txl_export.parity.likely import COARSE_FORMATS, LikelyText
from txl_export.parity.recording import Recording
from txl_export.parity.report import DIVERGENCE_LIMIT, MEMORY_TOLERANCES, TOLERANCES, ParityReport
from txl_export.parity.scenario import Scenario
from txl_export.progress import Progress, no_progress
from txl_export.streams.registry import open_backend

if TYPE_CHECKING:
    from txl_export.checkpoints import Checkpoint

Reference = Literal["auto", "eager", "recorded"]
Location = str | os.PathLike[str]


def check_parity(
    bundle: Bundle | Location,
    backend: Backend | None = None,
    checkpoint: Checkpoint | Location | None = None,
    *,
    reference: Reference = "auto",
    ids: Ints | None = None,
    segment_len: int | None = None,
    turnovers: int | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    against: Location | None = None,
    progress: Progress = no_progress,
) -> ParityReport:
    """Compare with the eager reference or, where that can't be had, with the bundle's recording.

    A recording has one fixed input, so choosing anything about the input needs the eager reference.
    `against` is an .npz file of what the user's own code gave. The default backend is ONNX Runtime
    on the CPU, or the fused one on an install that lacks it.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    backend = backend or open_backend(bundle)
    contract, by_format = bundle.contract, _tolerance_of_formats(bundle, backend)
    chosen = tolerance or bundle.manifest.tolerance
    if tolerance is None:
        tolerance = _default_tolerance(bundle, backend)
    check_tolerance(tolerance)
    own = None if against is None else read_own(against, contract, chosen)
    given: dict[str, Any] = {"segment_len": segment_len, "turnovers": turnovers, "seed": seed}
    given = {name: value for name, value in given.items() if value is not None}
    if ids is not None:
        given["ids"] = check_ids(ids, contract.config.vocab_size).ravel()
    needs_eager = bool(given or checkpoint or backend.contract.memory != contract.memory)
    if reference not in ("auto", "eager", "recorded") or (reference == "recorded" and needs_eager):
        raise InputError(
            "a recording has its own input and serves exported graphs only; use --reference eager"
        )
    scenario = Scenario.make(contract, **given)
    loaded, detail = _find_reference(bundle, checkpoint, reference, needs_eager)
    agreements = [] if own is None else _judge(own, bundle, backend, loaded, tolerance)

    coarse = {backend.contract.precision, backend.memory_precision} & set(COARSE_FORMATS)
    expected: Iterable[Expected]
    likely: LikelyText | None
    if loaded is None:
        recording = Recording.of(bundle)
        scenario, expected = recording.scenario, recording.replay(backend.contract)
        likely = recording.likely
    else:
        from txl_export.parity.live import run_reference
        from txl_export.parity.rounded import record_likely_text

        expected = run_reference(loaded.model(), backend.contract, scenario)
        likely = record_likely_text(loaded.model(), backend.contract) if coarse else None
    segments, failure, losses = compare_segments(backend, scenario, expected, tolerance, progress)

    divergence, notes = None, [other_backends_note(bundle, backend)]
    if coarse and likely:
        # A divergence grows as the square of an error.
        divergence = likely.measure(backend, DIVERGENCE_LIMIT * max(1, tolerance / by_format) ** 2)
        if failure is None and not divergence.passed:
            failure = diverged(backend, likely.scenario, divergence)
    elif coarse:
        notes.append(
            "This bundle's recording has no likely text, so at this precision only gross faults "
            "show. For the full check, run it with torch and --checkpoint."
        )
    return ParityReport(
        backend.name, backend.device, backend.contract.precision, "eager" if loaded else "recorded", detail,
        tolerance, scenario.turnovers(contract), bundle.manifest.source.random_weights,
        segments, failure, *losses,
        memory_precision=backend.memory_precision, files=files_run_by(bundle, backend),
        tokens=int(scenario.lengths.sum()), text_tokens=None if ids is None else len(given["ids"]) - 1,
        text_covered=scenario.covered, divergence=divergence, against=agreements,
        assumed=None if own else assumptions(contract.config), notes=list(filter(None, notes)),
    )  # fmt: skip


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}; give a positive number")


def read_own(path: Location, contract: Contract, tolerance: float | None) -> OwnOutputs:
    """A tolerance given for an fp32 bundle serves the file too. A coarser one is for rounding."""
    own = read_against(path, contract)
    if own.tolerance is None and contract.precision == "fp32":
        return dataclasses.replace(own, tolerance=tolerance)
    return own


def _tolerance_of_formats(bundle: Bundle, backend: Backend) -> float:
    memory = MEMORY_TOLERANCES[backend.memory_precision or "fp32"]
    return max(TOLERANCES[bundle.contract.precision], memory)


def _default_tolerance(bundle: Bundle, backend: Backend) -> float:
    """The one that export was given, unless the memory is kept in a coarser format than it knew."""
    stored, by_format = bundle.manifest.tolerance, _tolerance_of_formats(bundle, backend)
    if stored and by_format > TOLERANCES[bundle.contract.precision]:
        return max(stored, by_format)
    return stored or by_format


def _find_reference(
    bundle: Bundle, checkpoint: Checkpoint | Location | None, reference: Reference, needed: bool
) -> tuple[Checkpoint | None, str]:
    """The checkpoint at the bundle's lengths, or None for the recording; and which, in words."""
    recorded = "outputs recorded at export"
    if not isinstance(checkpoint, str | os.PathLike | None):
        return at_lengths_of(bundle, checkpoint), f"PyTorch on {checkpoint.source}"
    if reference == "recorded":
        return None, recorded
    try:
        loaded = load_source(bundle, checkpoint)
    except TxlError as error:
        if needed or reference == "eager":
            raise
        return None, f"{recorded}, because {error}"
    return loaded, f"PyTorch on {loaded.source}"


def _judge(
    own: OwnOutputs, bundle: Bundle, backend: Backend, loaded: Checkpoint | None, tolerance: float
) -> list[Agreement]:
    """The reference first, since only it can find a wrong setting."""
    if loaded is None:
        return [judge_backend(backend, own, tolerance, alone=True)]
    first = judge_reference(loaded, bundle.contract, own)
    return [first, judge_backend(backend, own, tolerance, alone=False)] if first.passed else [first]
