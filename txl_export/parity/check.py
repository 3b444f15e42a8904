"""Chooses a reference and tolerances for a backend, and runs every check that applies."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from txl_export.backends import Backend
from txl_export.backends.source import at_lengths_of, load_source
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError, TxlError
from txl_export.parity.against import OwnOutputs, read_against
from txl_export.parity.agreement import assumptions, judge_backend, judge_reference
from txl_export.parity.compare import Expected, compare_segments, diverged
from txl_export.parity.coverage import cpu_backends, files_run_by
from txl_export.parity.recording import COARSE_FORMATS, LikelyText, Recording
from txl_export.parity.report import (
    DIVERGENCE_LIMIT,
    MEMORY_TOLERANCES,
    TOLERANCES,
    Agreement,
    ParityReport,
)
from txl_export.parity.scenario import Scenario
from txl_export.progress import Progress, no_progress
from txl_export.streams import Model, load
from txl_export.streams.registry import open_backend
from txl_export.tasks import TableComparison, compare_on_table

if TYPE_CHECKING:
    from txl_export.checkpoints import Checkpoint

Reference = Literal["auto", "eager", "recorded"]
Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A file of documents, for a model that gives labels. The columns default as in `run`."""

    path: Location
    column: str | None = None
    label: str | None = None  # the column of true labels

    def compare(
        self,
        bundle: Bundle,
        backend: Backend,
        checkpoint: Location | None,
        progress: Progress = no_progress,
    ) -> TableComparison:
        """Returns how the backend's results differ from those of the fp32 reference."""
        reference = load(bundle, "eager", checkpoint=checkpoint)
        return compare_on_table(
            Model(bundle, backend),
            reference,
            self.path,
            field=self.column,
            label=self.label,
            progress=progress,
        )


def check_parity(
    bundle: Bundle | Location,
    backend: Backend | str | None = None,
    checkpoint: Checkpoint | Location | None = None,
    *,
    reference: Reference = "auto",
    ids: Ints | None = None,
    segment_len: int | None = None,
    turnovers: int | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    against: Location | None = None,
    table: Table | Location | None = None,
    threads: int | None = None,
    engine: Location | None = None,
    memory_precision: str | None = None,
    progress: Progress = no_progress,
) -> ParityReport:
    """Compares a bundle with the PyTorch reference or, where that can't be had, with its recording.

    With no backend, it checks every form of the bundle that this machine's CPU can run. It then
    returns the first report that failed, or else the default backend's, with the rest in `others`.
    A recording has one fixed input, so choosing anything about the input needs PyTorch. `against`
    is an .npz file of what the user's own code gave. A `table` of documents adds how often the first
    backend's labels agree with fp32's, and are right.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    if not isinstance(backend, Backend):
        bundle.verify()  # a pass speaks for the bundle, not only for the files that it ran
    if tolerance is not None:
        check_tolerance(tolerance)
    contract, chosen = bundle.contract, tolerance or bundle.manifest.tolerance
    own = None if against is None else read_own(against, contract, chosen)
    given: dict[str, Any] = {"segment_len": segment_len, "turnovers": turnovers, "seed": seed}
    given = {name: value for name, value in given.items() if value is not None}
    if ids is not None:
        given["ids"] = check_ids(ids, contract.config.vocab_size).ravel()
    name = backend.name if isinstance(backend, Backend) else backend
    needs_eager = bool(given or checkpoint or (name or "").startswith("eager"))
    if reference not in ("auto", "eager", "recorded") or (reference == "recorded" and needs_eager):
        raise InputError(
            "a recording has its own input and serves exported graphs only; use --reference eager"
        )
    scenario = Scenario.make(contract, **given)
    loaded, detail = _find_reference(bundle, checkpoint, reference, needs_eager)
    text_tokens = None if ids is None else len(given["ids"]) - 1
    check = _Check(bundle, loaded, detail, scenario, text_tokens, own, tolerance, progress)
    location = checkpoint if isinstance(checkpoint, str | os.PathLike) else None

    def run(opened: Backend, is_first: bool = True) -> ParityReport:
        report = check.run(opened)
        if table is None or not is_first:
            return report
        rows = table if isinstance(table, Table) else Table(table)
        return dataclasses.replace(report, table=rows.compare(bundle, opened, location, progress))

    if isinstance(backend, Backend):
        return run(backend)
    is_chosen = backend or engine or memory_precision
    options: dict[str, Any] = {"threads": threads, "engine": engine, "checkpoint": location}
    names: list[str | None] = [backend] if is_chosen else [*cpu_backends(bundle)]
    reports = [
        run(open_backend(bundle, each, memory_precision=memory_precision, **options), i == 0)
        for i, each in enumerate(
            names or [None]
        )  # where none can run, opening the default says why
    ]
    first, *others = sorted(reports, key=lambda report: report.passed)
    ran = {file for report in reports for file in report.files}
    if not is_chosen and (idle := {files.MODEL, files.FUSED} & bundle.manifest.files.keys() - ran):
        first.notes.append(f"This machine's CPU can't run {' or '.join(sorted(idle))}.")
    return dataclasses.replace(first, others=others)


@dataclasses.dataclass
class _Check:
    """What the checks of all a bundle's backends share."""

    bundle: Bundle
    loaded: Checkpoint | None  # None stands for the recording
    detail: str
    scenario: Scenario
    text_tokens: int | None
    own: OwnOutputs | None
    tolerance: float | None
    progress: Progress
    _texts: dict[Contract, LikelyText] = dataclasses.field(default_factory=dict)

    def run(self, backend: Backend) -> ParityReport:
        bundle, scenario, contract = self.bundle, self.scenario, backend.contract
        tolerance = self.tolerance or _default_tolerance(bundle, backend)
        expected: Iterable[Expected]
        if self.loaded is None:
            scenario, expected = self._recording.scenario, self._recording.replay(contract)
        else:
            from txl_export.parity.live import run_reference

            expected = run_reference(self.loaded.model(), contract, scenario)
        agreements = self._judge(backend, tolerance)
        segments, failure, losses = compare_segments(
            backend, scenario, expected, tolerance, self.progress
        )
        divergence, notes = None, []
        is_coarse = {contract.precision, backend.memory_precision} & set(COARSE_FORMATS)
        if is_coarse and (likely := self._likely_text(contract)):
            # A divergence grows as the square of an error.
            allowance = max(1, tolerance / _tolerance_of_formats(bundle, backend)) ** 2
            divergence = likely.measure(backend, DIVERGENCE_LIMIT * allowance)
            if failure is None and not divergence.passed:
                failure = diverged(backend, likely.scenario, divergence)
        elif is_coarse:
            notes.append(
                "This bundle's recording has no likely text, so at this precision only gross faults "
                "show. For the full check, run it with torch and --checkpoint."
            )
        return ParityReport(
            backend.name,
            backend.device,
            contract.precision,
            "eager" if self.loaded else "recorded",
            self.detail,
            tolerance,
            scenario.turnovers(contract),
            bundle.manifest.source.random_weights,
            segments,
            failure,
            *losses,
            memory_precision=backend.memory_precision,
            files=files_run_by(bundle, backend),
            tokens=int(scenario.lengths.sum()),
            text_tokens=self.text_tokens,
            text_covered=scenario.covered,
            divergence=divergence,
            against=agreements,
            assumed=None if self.own else assumptions(contract.config),
            notes=notes,
        )

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording.of(self.bundle)

    def _likely_text(self, contract: Contract) -> LikelyText | None:
        if self.loaded is None:
            return self._recording.likely
        if contract not in self._texts:
            from txl_export.parity.live import record_likely_text

            self._texts[contract] = record_likely_text(self.loaded.model(), contract)
        return self._texts[contract]

    @functools.cached_property
    def _on_reference(self) -> Agreement:
        assert self.loaded is not None
        assert self.own is not None
        return judge_reference(self.loaded, self.bundle.contract, self.own)

    def _judge(self, backend: Backend, tolerance: float) -> list[Agreement]:
        """The reference comes first, since only it can find a wrong setting."""
        if self.own is None:
            return []
        if self.loaded is None:
            return [judge_backend(backend, self.own, tolerance, alone=True)]
        if not self._on_reference.passed:
            return [self._on_reference]
        return [self._on_reference, judge_backend(backend, self.own, tolerance, alone=False)]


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
