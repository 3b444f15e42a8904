"""Times a bundle over every combination of the settings that size a deployment."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from txl_export.backends import Backend
from txl_export.backends.source import load_source
from txl_export.backends.validation import check_ids
from txl_export.bench.cold_start import measure_cold_start
from txl_export.bench.plan import Location, Plan
from txl_export.bench.report import BenchReport, Untimed
from txl_export.bench.row import Baseline, BenchRow, describe
from txl_export.bundle import Bundle
from txl_export.bundle.contract import Precision
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.machine import describe_machine
from txl_export.optional import installed
from txl_export.parity import ParityReport, Table, check_parity
from txl_export.progress import StageProgress, no_stages
from txl_export.streams import Model
from txl_export.streams.registry import open_backend
from txl_export.tasks.timing import TimedTask, time_backends


def run_benchmark(
    bundle: Bundle | Location,
    *,
    backends: Sequence[str] = (),
    precisions: Sequence[Precision] = (),
    memory_precisions: Sequence[str] = (),
    mem_lens: Sequence[int] = (),
    batches: Sequence[int] = (),
    segment_lens: Sequence[int] = (),
    task: TimedTask = "score",
    steps: int = 50,
    eager: bool = True,
    cold_start: bool = True,
    threads: int | Sequence[int] | None = None,
    engine: Location | None = None,
    checkpoint: Location | None = None,
    text: str | bytes | ArrayLike | None = None,
    table: Table | Location | None = None,
    baseline: Location | None = None,
    budget_ms: float | None = None,
    progress: StageProgress = no_stages,
) -> BenchReport:
    """Times a bundle. The default is one stream, in full segments and in single tokens, on each CPU backend.

    Other precisions and memory lengths than the bundle's are exported for the run. `text`, or its
    ids, adds each row's perplexity, and a `table` of documents its agreement with fp32 and its
    accuracy. `baseline` is an earlier report's JSON file. What can't be
    timed is listed in the report's `untimed`, and raises its error only if nothing could be.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    counts = threads if isinstance(threads, Sequence) else [] if threads is None else [threads]
    plan = Plan(
        bundle,
        backends,
        precisions,
        memory_precisions,
        mem_lens,
        counts,
        batches,
        segment_lens,
        task,
        steps,
        engine,
        checkpoint,
    )
    if budget_ms is not None and not 0 < budget_ms < math.inf:
        raise InputError(f"the budget is {budget_ms}; give a positive number of milliseconds")
    ids = None if text is None else _ids_of(bundle, text)
    text_id = None if ids is None else hashlib.sha256(ids.data).hexdigest()[:16]
    text_tokens = None if ids is None else len(ids) - 1
    earlier = (
        None if baseline is None else Baseline.read(Path(baseline), task, text_tokens, text_id)
    )

    documents = Table(table) if isinstance(table, str | os.PathLike) else table
    sweep = _Sweep(plan, ids, documents, eager and installed("torch"), cold_start, progress)
    sweep.run()
    if not sweep.rows:
        raise sweep.untimed[0].error
    rows = sweep.rows
    if earlier:
        rows = [replace(row, earlier=earlier.find(row.settings)) for row in rows]
    machine = describe_machine() | {"threads": max(plan.threads)}
    remarks = {
        "PyTorch isn't installed, so there is no eager baseline.": eager and not sweep.eager,
        "The weights are random, which doesn't change the timings.": bundle.manifest.source.random_weights,
        "Some timings were unstable; stop other programs, or raise --steps.": any(
            row.unstable for row in rows
        ),
        "The baseline was timed on another kind of CPU.": earlier and earlier.cpu != machine["cpu"],
    }
    notes = [*dict.fromkeys(sweep.notes), *(note for note, applies in remarks.items() if applies)]
    return BenchReport(
        str(bundle.folder),
        task,
        rows,
        machine,
        notes,
        sweep.untimed,
        text_tokens,
        None if baseline is None else str(baseline),
        budget_ms,
        text_id,
    )


def _ids_of(bundle: Bundle, text: str | bytes | ArrayLike) -> Ints:
    contract = bundle.contract
    if (contract.input, contract.output) != ("tokens", "log_probs"):
        raise InputError(
            "this bundle doesn't predict tokens, so it has no perplexity; drop the text"
        )
    if isinstance(text, str | bytes):
        text = bundle.require_tokenizer().encode(text)
    ids = check_ids(text, contract.config.vocab_size).ravel()
    if len(ids) < 2:
        raise InputError("the text has fewer than 2 tokens; give a longer one")
    return ids


@dataclass
class _Sweep:
    plan: Plan
    ids: Ints | None
    table: Table | None
    eager: bool
    cold_start: bool
    progress: StageProgress
    rows: list[BenchRow] = field(default_factory=list)
    untimed: list[Untimed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self) -> None:
        plan = self.plan
        for precision, mem_len in itertools.product(plan.precisions, plan.mem_lens):
            form = {"precision": precision, "mem_len": mem_len}
            with (
                self._trying(form),
                _variant_of(
                    plan.bundle, precision, mem_len, plan.checkpoint, self.progress
                ) as bundle,
            ):
                for name, options in plan.openings():
                    self._run_backend(bundle, name, options, form | options | {"backend": name})

    @contextmanager
    def _trying(self, settings: dict[str, Any]) -> Iterator[None]:
        """Runtimes raise errors of their own kinds, and none is worth the rows already timed."""
        try:
            yield
        except Exception as error:
            # Its traceback would keep the failed model in memory for the rest of the sweep.
            self.untimed.append(Untimed(describe(settings), error.with_traceback(None)))

    def _run_backend(
        self, bundle: Bundle, name: str, options: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        quality: dict[str, Any] = {}  # threads don't change it, so it is measured once
        for threads in self.plan.threads:
            with self._trying(settings | {"threads": threads}):
                backend = open_backend(bundle, name, threads=threads, **options)
                parity = self._check(bundle, backend)
                if self.ids is not None and not quality and parity.passed:
                    self.progress(f"Scoring the text on {name}", 0, 1)
                    quality["perplexity"] = Model(bundle, backend).score(self.ids).perplexity
                if self.table and not quality and parity.passed:
                    self.progress(f"Running the table on {name}", 0, 1)
                    quality["table"] = self.table.compare(bundle, backend, self.plan.checkpoint)
                loading = {"bundle": bundle.folder, "backend": name, "threads": threads, **options}
                self._time_shapes(bundle, backend, loading, parity, quality)

    def _check(self, bundle: Bundle, backend: Backend) -> ParityReport:
        """Against the recording, which is quick, unless this backend's memory has another form."""
        self.progress(f"Checking {backend.name}", 0, 1)
        if backend.contract.memory == bundle.contract.memory:
            return check_parity(bundle, backend, reference="recorded")
        return check_parity(bundle, backend, self.plan.checkpoint, reference="eager")

    def _time_shapes(
        self,
        bundle: Bundle,
        backend: Backend,
        loading: dict[str, Any],
        parity: ParityReport,
        quality: dict[str, Any],
    ) -> None:
        plan, contenders = self.plan, [backend]
        if self.eager:
            contenders.append(
                eager_rival(bundle, backend, loading["threads"], plan.checkpoint, self.notes)
            )
        for batch, segment_len in itertools.product(plan.batches, plan.segment_lens):
            settings = {
                "backend": loading["backend"],
                "precision": backend.contract.precision,
                "memory_precision": backend.memory_precision,
                "mem_len": bundle.contract.config.mem_len,
                "threads": loading["threads"],
                "batch": batch,
                "segment_len": segment_len,
            }
            with self._trying(settings):
                timing, *others = time_backends(
                    contenders,
                    batch=batch,
                    segment_len=segment_len,
                    steps=plan.steps,
                    task=plan.task,
                    progress=functools.partial(self.progress, f"Timing {describe(settings)}"),
                )
                row = BenchRow(
                    **settings,
                    device=backend.device,
                    on_gpu=backend.on_gpu,
                    timing=timing,
                    eager=others[0] if others else None,
                    parity=parity,
                    **quality,
                    state_bytes=backend.pool.state_bytes,
                    cold_start=None,
                )
                self.rows.append(row)  # now, so that a failed cold start doesn't cost the timing
                if self.cold_start:
                    started = measure_cold_start(loading, batch, segment_len)
                    self.rows[-1] = replace(row, cold_start=started)


@contextmanager
def _variant_of(
    bundle: Bundle,
    precision: Precision,
    mem_len: int,
    checkpoint: Location | None,
    progress: StageProgress,
) -> Iterator[Bundle]:
    contract = bundle.contract
    if (precision, mem_len) == (contract.precision, contract.config.mem_len):
        yield bundle
        return
    source = replace(load_source(bundle, checkpoint), tokenizer=bundle.tokenizer)
    from txl_export.workflows.export import export_bundle

    with tempfile.TemporaryDirectory(prefix="txl-bench-") as folder:
        yield export_bundle(
            source,
            folder,
            mem_len=mem_len,
            precision=precision,
            max_segment_len=contract.max_segment_len,
            memory=contract.memory,
            input_kind=contract.input,
            output_kind=contract.output,
            progress=progress,
            tolerance=bundle.manifest.tolerance if precision == contract.precision else None,
        ).bundle


def eager_rival(
    bundle: Bundle, rival: Backend, threads: int, checkpoint: Location | None, notes: list[str]
) -> Backend:
    """Eager PyTorch on the rival's kind of device: fp32 on a CPU, and the rival's float type on a GPU."""
    import torch

    from txl_export.backends.eager import EagerBackend
    from txl_export.checkpoints import random_checkpoint

    try:
        source = load_source(bundle, checkpoint)
    except InputError:
        if checkpoint:
            raise
        source = random_checkpoint(bundle.contract.config)
        notes.append(
            "The checkpoint isn't here, so eager ran on random weights of the same shapes."
        )
    if not rival.on_gpu:
        return EagerBackend(source.model(), bundle.contract, threads)
    return EagerBackend(
        source.model(),
        bundle.contract,
        threads,
        "cuda",
        getattr(torch, bundle.contract.memory_dtype),
    )
