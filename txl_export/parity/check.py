"""Chooses a reference and tolerances for each backend, and runs every check that applies."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import txl_export as txl
from txl_export.backends import Backend
from txl_export.backends.cpu.backend import why_unavailable
from txl_export.backends.source import at_lengths_of, load_source
from txl_export.bundle import Bundle, Contract, files
from txl_export.errors import InputError, TxlError
from txl_export.optional import installed
from txl_export.parity.against import OwnOutputs, read_against
from txl_export.parity.agreement import assumptions, judge_backend, judge_reference
from txl_export.parity.compare import (
    COARSE_FORMATS,
    Expected,
    Failure,
    LikelyText,
    Recording,
    compare_segments,
)
from txl_export.parity.report import DIVERGENCE_LIMIT, MEMORY_TOLERANCES, TOLERANCES, ParityReport
from txl_export.parity.scenario import Scenario, read_text
from txl_export.progress import Progress, no_progress
from txl_export.storage import Location
from txl_export.streams import Model, load
from txl_export.streams.inputs import Piece
from txl_export.streams.registry import open_backend
from txl_export.tasks import TableComparison, compare_on_table


@dataclass(frozen=True)
class Table:
    """A file of documents, for a model that gives labels. The columns default as in `run`."""

    path: Location
    column: str | None = None
    label: str | None = None  # the column of true labels

    def compare(self, model: Model, checkpoint: Location | None, **more: Any) -> TableComparison:
        """Returns how the model's results differ from those of the fp32 reference."""
        exact = load(model.bundle, "eager", checkpoint=checkpoint)
        more |= {"field": self.column, "label": self.label}
        return compare_on_table(model, exact, self.path, **more)


def check_parity(
    bundle: Bundle | Location,
    backend: Backend | str | None = None,
    checkpoint: txl.Checkpoint | Location | None = None,
    *,
    reference: Literal["auto", "eager", "recorded"] = "auto",
    ids: Piece | Path | None = None,
    raw: bool | None = None,
    tolerance: float | None = None,
    against: Location | None = None,
    table: Table | Location | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> ParityReport:
    """Compares a bundle with the PyTorch reference or, where that can't be had, with its recording.

    With no backend, it checks every form of the bundle that this machine's CPU can run. It then
    returns the first report that failed, or else the default backend's, with the rest in `others`.

    The input is random unless `ids` gives some, a text, or the `Path` of a .npy file. `against` is an
    .npz file of what the user's own code gave. A `table` adds how often the first backend's labels
    agree with fp32's, and are right. The `options` are `segment_len`, `turnovers` and `seed`, which
    shape the input, and those of `load`. A recording has one input, so any other needs PyTorch.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    if not isinstance(backend, Backend):
        bundle.verify()  # a pass speaks for the bundle, not only for the files that it ran
    if tolerance is not None:
        check_tolerance(tolerance)
    chosen = tolerance or bundle.manifest.tolerance
    own = None if against is None else read_own(against, bundle.contract, chosen)
    options = {name: value for name, value in options.items() if value is not None}
    shape: Any = {k: options.pop(k) for k in ("segment_len", "turnovers", "seed") if k in options}
    text: dict[str, Any] = {}
    if ids is not None:
        shape["ids"], text["unknown"], text["notes"] = read_text(bundle, ids, raw)
        text["text_tokens"] = len(shape["ids"]) - 1
    needs_eager = bool(shape or checkpoint or "eager" in str(getattr(backend, "name", backend)))
    if reference not in ("auto", "eager", "recorded") or (reference == "recorded" and needs_eager):
        raise InputError("a recording has its own input and serves no eager; use --reference eager")
    scenario = Scenario.make(bundle.contract, **shape)
    found = _find_reference(bundle, checkpoint, "eager" if needs_eager else reference)
    checker, reports = _Checker(bundle, *found, scenario, own, tolerance, progress), []
    place = checkpoint if isinstance(checkpoint, str | os.PathLike) else None
    is_chosen = backend or options.keys() - {"threads"}
    names: list[Any] = [] if is_chosen else cpu_backends(bundle)
    for each in names or [backend]:  # where none can run, opening the default says why
        if not isinstance(each, Backend):
            each = open_backend(bundle, each, checkpoint=place, **options)
        reports.append(checker.run(each))
        if table and len(reports) == 1:
            table = table if isinstance(table, Table) else Table(table)
            text["table"] = table.compare(Model(bundle, each), place, progress=progress)
    first, *others = sorted(reports, key=lambda report: report.passed)
    notes, ran = text.pop("notes", []) + first.notes, {f for each in reports for f in each.files}
    if not is_chosen and (idle := {files.MODEL, files.FUSED} & bundle.manifest.files.keys() - ran):
        notes.append(f"This machine's CPU can't run {' or '.join(sorted(idle))}.")
    return replace(first, others=others, notes=notes, **text)


def cpu_backends(bundle: Bundle) -> list[str]:
    """Returns those that can run here, starting with the default one."""
    graphs = files.BODY in bundle.manifest.files and installed("onnxruntime")
    usable = {"fused": why_unavailable(bundle) is None, "onnxruntime": graphs}
    usable["onnxruntime-whole"] = graphs and bundle.contract.precision != "bf16"
    return list(filter(usable.get, usable))


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}; give a positive number")


def read_own(path: Location, contract: Contract, tolerance: float | None) -> OwnOutputs:
    """A tolerance given for an fp32 bundle serves the file too. A coarser one is for rounding."""
    own = read_against(path, contract)
    is_served = own.tolerance is None and contract.precision == "fp32"
    return replace(own, tolerance=tolerance) if is_served else own


@dataclass(eq=False)
class _Checker:
    """Holds what the checks of all a bundle's backends share."""

    bundle: Bundle
    loaded: txl.Checkpoint | None  # None stands for the recording
    detail: str
    scenario: Scenario
    own: OwnOutputs | None
    tolerance: float | None
    progress: Progress

    def __post_init__(self) -> None:
        self._expected: Callable[[Contract], Iterable[Expected]]
        self._likely: Callable[[Contract], LikelyText | None]
        if self.loaded:
            from txl_export.parity.live import record_likely_text, run_reference

            model = self.loaded.model()
            self._expected = partial(run_reference, model, scenario=self.scenario)
            self._likely = cache(partial(record_likely_text, model))
        else:
            self.scenario = recording = Recording.of(self.bundle)
            self._expected, self._likely = recording.replay, lambda contract: recording.likely
        # The reference is judged first, since only it can find a wrong setting.
        self._judged = []
        if self.own and self.loaded:
            self._judged = [judge_reference(self.loaded, self.bundle.contract, self.own)]

    def run(self, backend: Backend) -> ParityReport:
        contract, scenario, manifest = backend.contract, self.scenario, self.bundle.manifest
        by_weights = TOLERANCES[self.bundle.contract.precision]
        by_formats = max(by_weights, MEMORY_TOLERANCES[backend.memory_precision or "fp32"])
        # Export's tolerance stands, unless the memory is kept in a coarser format than it knew.
        stored = max(manifest.tolerance or by_formats, by_formats * (by_formats > by_weights))
        tolerance, expected = self.tolerance or stored, self._expected(contract)
        report = ParityReport(
            backend=backend.name,
            device=backend.device,
            precision=contract.precision,
            memory_precision=backend.memory_precision,
            files=_files_run_by(backend),
            random_weights=manifest.source.random_weights,
            reference="eager" if self.loaded else "recorded",
            reference_detail=self.detail,
            tolerance=tolerance,
            turnovers=scenario.turnovers(contract),
            tokens=int(scenario.lengths.sum()),
            text_covered=scenario.covered,
            against=self._judged.copy(),
            assumed=None if self.own else assumptions(contract.config),
            **compare_segments(backend, scenario, expected, tolerance, self.progress),
        )
        if self.own and all(agreement.passed for agreement in self._judged):
            report.against.append(judge_backend(backend, self.own, tolerance, not self.loaded))
        if not COARSE_FORMATS & {contract.precision, backend.memory_precision}:
            return report
        if likely := self._likely(contract):
            # A divergence grows as the square of an error.
            limit = DIVERGENCE_LIMIT * max(1, tolerance / by_formats) ** 2
            found = report.divergence = likely.measure(backend, limit)
            if not report.failure and not found.passed:
                miss = {
                    "kind": "divergence",
                    "layer": None,
                    "error": found.nats,
                    "tolerance": limit,
                }
                report.failure = Failure.at(backend, likely, found.worst_segment, **miss)
        else:
            report.notes.append("This recording has no likely text, so only gross faults show.")
        return report


def _files_run_by(backend: Backend) -> list[str]:
    """The backends that aren't named here run an engine, or weights of their own making."""
    if backend.name == "onnxruntime":
        heads = len(backend.contract.config.clusters) * (backend.contract.output == "log_probs")
        return [files.BODY, *map(files.cluster, range(heads)), files.WEIGHTS]
    if backend.name.startswith("onnxruntime"):
        return [files.MODEL, files.WEIGHTS]
    return [files.FUSED] * (backend.name == "fused")


def _find_reference(
    bundle: Bundle, checkpoint: txl.Checkpoint | Location | None, reference: str
) -> tuple[txl.Checkpoint | None, str]:
    """Returns the checkpoint at the bundle's lengths or None for the recording, and which in words."""
    if not isinstance(checkpoint, str | os.PathLike | None):
        return at_lengths_of(bundle, checkpoint), f"PyTorch on {checkpoint.source}"
    try:
        loaded = None if reference == "recorded" else load_source(bundle, checkpoint)
    except TxlError as error:
        if reference == "eager":
            raise
        return None, f"outputs recorded at export, because {error}"
    return loaded, f"PyTorch on {loaded.source}" if loaded else "outputs recorded at export"
