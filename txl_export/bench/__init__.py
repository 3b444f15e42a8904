"""Times a bundle over every combination of the settings that size a deployment."""

import hashlib
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.backends import Backend
from txl_export.backends.source import load_source
from txl_export.bench.report import FIGURES, BenchReport, BenchRow, describe, read_baseline
from txl_export.bundle import Bundle
from txl_export.errors import InputError, UnavailableError
from txl_export.machine import describe_machine, peak_memory_bytes
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.machine.cores import default_threads
from txl_export.optional import installed
from txl_export.parity.check import Table, check_parity, cpu_backends
from txl_export.parity.report import MEMORY_TOLERANCES, TOLERANCES
from txl_export.parity.scenario import read_text
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location
from txl_export.streams import Model, Sampler, load
from txl_export.streams.registry import BACKENDS, default_backend
from txl_export.tasks import timing


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """Says what `run_benchmark` times. Each field is like the flag of `txl-export bench`.

    Other precisions and memory lengths than the bundle's are exported for the run. A `text`, its ids
    or the `Path` of a .npy file adds each row's perplexity, and a `table` its agreement with fp32 and
    its accuracy. `baseline` is an earlier report's JSON file.
    """

    backends: Sequence[str] = ()
    precisions: Sequence[str] = ()
    memory_precisions: Sequence[str] = ()
    mem_lens: Sequence[int] = ()
    threads: Any = ()  # a count, or several
    batches: Sequence[int] = ()
    segment_lens: Sequence[int] = ()
    task: timing.TimedTask = "score"
    steps: int = 50
    eager: bool = True
    cold_start: bool = True
    engine: Location | None = None
    checkpoint: Location | None = None
    text: Any = None
    raw: bool | None = None
    table: Table | None = None
    baseline: Location | None = None
    budget_ms: float | None = None


def run_benchmark(
    bundle: Bundle | Location, *, progress: StageProgress = no_stages, **options: Any
) -> BenchReport:
    """Times a bundle, with the `options` that `BenchOptions` lists.

    The default is one stream, in full segments and in single tokens, on each CPU backend. What can't
    be timed is listed in the report's `untimed`, and raises its error only if nothing could be.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    plan = _checked(BenchOptions(**options), bundle)
    machine = describe_machine() | {"threads": max(plan.threads)}
    report = BenchReport(str(bundle.folder), plan.task, [], machine, budget_ms=plan.budget_ms)
    if plan.text is not None:
        ids, report.unknown, report.notes = read_text(bundle, plan.text, plan.raw)
        report.text_tokens, report.text_id = len(ids) - 1, hashlib.sha256(ids.data).hexdigest()[:16]
        plan = replace(plan, text=ids)
    earlier = read_baseline(Path(plan.baseline), report, bool(plan.table)) if plan.baseline else {}
    if plan.eager and not installed("torch"):
        report.notes.append("PyTorch isn't installed, so there is no eager baseline.")
        plan = replace(plan, eager=False)
    sweep = _Sweep(plan, report, progress)
    for precision, mem_len in product(plan.precisions, plan.mem_lens):
        sweep.time_form(bundle, {"precision": precision, "mem_len": mem_len})
    if not report.rows:
        raise report.untimed[0][1]
    report.compare(earlier)
    if bundle.manifest.source.random_weights:
        report.notes.append("The weights are random, which doesn't change the timings.")
    if any(row["unstable"] for row in report.rows):
        report.notes.append("Some timings were unstable; stop other programs, or raise --steps.")
    report.notes = list(dict.fromkeys(report.notes))
    return report


def _checked(given: BenchOptions, bundle: Bundle) -> BenchOptions:
    """Refuses what is wrong before anything is timed, fills in defaults, and drops repeats."""
    contract, config = bundle.contract, bundle.contract.config
    usable = sorted({"onnxruntime", "fused"} & {*cpu_backends(bundle)}, reverse=True)
    backends = ["tensorrt"] if given.engine else usable or [default_backend(bundle)]
    choice, within = limits.check_choice, limits.check_range
    axes: dict[str, tuple[list[Any], Any]] = {  # each list's default, and its check
        "backends": (backends, lambda name: choice("the backend", name, BACKENDS)),
        "precisions": ([contract.precision], lambda p: choice("the precision", p, [*TOLERANCES])),
        "memory_precisions": ([], lambda p: choice("the memory's type", p, [*MEMORY_TOLERANCES])),
        "mem_lens": ([config.mem_len], lambda n: config.with_lengths(mem_len=n)),
        "threads": ([default_threads()], lambda n: within("threads", n, 1, limits.MAX_THREADS)),
        "batches": ([1], contract.check_batch),
        "segment_lens": ([config.segment_len, 1], contract.check_segment_len),
    }
    plan = replace(given, threads=[given.threads]) if isinstance(given.threads, int) else given
    for name, (default, check) in axes.items():
        values: Any = list(dict.fromkeys(getattr(plan, name) or default))
        list(map(check, values))
        plan = replace(plan, **{name: values})
    within("the number of steps", plan.steps, 1, timing.MAX_STEPS)
    timing.check_task(contract, plan.task)
    is_own_form = (plan.precisions, plan.mem_lens) == ([contract.precision], [config.mem_len])
    if plan.engine and not ("tensorrt" in plan.backends and is_own_form):
        raise InputError("an engine has one backend, precision and memory; drop those flags")
    if plan.memory_precisions and "fused" not in plan.backends:
        raise InputError("--memory-precision is the fused backend's; give --backend fused")
    if plan.budget_ms is not None and not 0 < plan.budget_ms < math.inf:
        raise InputError(f"the budget is {plan.budget_ms}; give a positive number of milliseconds")
    if plan.text is not None and (contract.input, contract.output) != ("tokens", "log_probs"):
        raise InputError("this bundle doesn't predict tokens, so has no perplexity; drop the text")
    return plan


@dataclass
class _Sweep:
    plan: BenchOptions
    report: BenchReport
    progress: StageProgress

    def time_form(self, bundle: Bundle, form: dict[str, Any]) -> None:
        plan, contract = self.plan, bundle.contract
        with self._trying(form), ExitStack() as temporary:
            if (*form.values(),) != (contract.precision, contract.config.mem_len):
                folder = temporary.enter_context(tempfile.TemporaryDirectory(prefix="txl-bench-"))
                bundle = self._export(bundle, folder, form)
            for name in plan.backends:
                for memory in list[Any](plan.memory_precisions) * (name == "fused") or [None]:
                    quality: BenchRow = {}  # threads don't change it, so it is measured once
                    for threads in plan.threads:
                        loading = {"backend": name, "memory_precision": memory, "threads": threads}
                        with self._trying(form | loading):
                            self._time_backend(bundle, form, loading, quality)

    @contextmanager
    def _trying(self, settings: BenchRow) -> Iterator[None]:
        """Runtimes raise errors of their own kinds, and none is worth the rows already timed."""
        try:
            yield
        except ChildDied as died:
            problem = f"the cold-start process {died}; give --no-cold-start to skip it"
            self.report.untimed.append((describe(settings), UnavailableError(problem)))
        except Exception as error:
            # Its traceback would keep the failed model in memory for the rest of the sweep.
            self.report.untimed.append((describe(settings), error.with_traceback(None)))

    def _export(self, bundle: Bundle, folder: str, form: dict[str, Any]) -> Bundle:
        source = replace(load_source(bundle, self.plan.checkpoint), tokenizer=bundle.tokenizer)
        from txl_export.workflows.export import export_bundle

        old = bundle.contract
        same: Any = {"max_segment_len": old.max_segment_len, "memory": old.memory}
        same |= {"input_kind": old.input, "output_kind": old.output}
        if form["precision"] == old.precision:
            same["tolerance"] = bundle.manifest.tolerance
        return export_bundle(source, folder, progress=self.progress, **form, **same).bundle

    def _time_backend(self, bundle: Bundle, row: BenchRow, loading: Any, quality: BenchRow) -> None:
        plan, name, row = self.plan, loading["backend"], dict.fromkeys(FIGURES) | row | loading
        loading = loading | {"checkpoint": plan.checkpoint}
        loading["engine"] = plan.engine if name == "tensorrt" else None
        backend = (model := load(bundle, **loading)).backend
        self.progress(f"Checking {name}", 0, 1)
        # The recording is quick, but serves only a backend whose memory has the bundle's form.
        if backend.contract.memory == bundle.contract.memory and not name.startswith("eager"):
            parity = check_parity(bundle, backend, reference="recorded")
        else:
            parity = check_parity(bundle, backend, plan.checkpoint, reference="eager")
        if plan.text is not None and parity.passed and not quality:
            quality["perplexity"] = model.score(plan.text).perplexity
        if plan.table and parity.passed and not quality:
            found = asdict(plan.table.compare(model, plan.checkpoint))
            quality.update({key: found[key] for key in found if key in FIGURES})
        row |= quality | {"device": backend.device, "on_gpu": backend.on_gpu}
        row |= {"precision": parity.precision, "memory_precision": backend.memory_precision}
        row |= {"parity": "passed" if parity.passed else "FAILED", "parity_summary": parity.summary}
        row |= {"parity_tolerance": parity.tolerance, "state_bytes": backend.pool.state_bytes}
        backends = [backend, self._eager(model, row["threads"])] if plan.eager else [backend]
        for batch, segment_len in product(plan.batches, plan.segment_lens):
            shape: Any = {"batch": batch, "segment_len": segment_len}
            with self._trying(row := row | shape):
                progress = partial(self.progress, f"Timing {describe(row)}")
                loops = [timing.recurrent_loop(b, **shape, task=plan.task) for b in backends]
                timings = timing.time_steps(loops, plan.steps, progress)
                # Now, so that a failed cold start doesn't cost the timing.
                self.report.rows.append(timed := row | _figures(batch * segment_len, *timings))
                if plan.cold_start:
                    self.progress(f"Starting {name} in a new process", 0, 1)
                    timed |= run_in_child(_start_cold, time.time(), bundle.folder, loading, shape)

    def _eager(self, rival: Model, threads: int) -> Backend:
        """Runs on the rival's kind of device: in fp32 on a CPU, and in its float type on a GPU."""
        import torch

        from txl_export.backends.eager import EagerBackend
        from txl_export.checkpoints import random_checkpoint

        contract = rival.bundle.contract
        try:
            source = load_source(rival.bundle, self.plan.checkpoint)
        except InputError:
            if self.plan.checkpoint:
                raise
            source = random_checkpoint(contract.config)
            self.report.notes.append("The checkpoint isn't here, so eager ran on random weights.")
        on_gpu = ("cuda", getattr(torch, contract.memory_dtype)) if rival.backend.on_gpu else ()
        return EagerBackend(source.model(), contract, threads, *on_gpu)


def _figures(tokens: int, own: timing.Timing, eager: timing.Timing | None = None) -> BenchRow:
    row = asdict(own) | {"tokens_per_second": 1e3 * tokens / own.mean_ms, "unstable": own.unstable}
    if eager:
        row |= {f"eager_{p}": getattr(eager, p) for p in ("p50_ms", "p90_ms", "p99_ms")}
        row |= {"speedup": eager.p50_ms / own.p50_ms, "unstable": own.unstable or eager.unstable}
    return row


def _start_cold(start: float, folder: Path, loading: Any, shape: Any) -> BenchRow:
    """Measures a new process up to a token after one segment, and then with the batch's memory full."""
    model = load(folder, **loading, segment_len=shape["segment_len"])
    row: BenchRow = {"ready_ms": 1e3 * (time.time() - start)}
    stream = model.stream()
    stream.feed(timing.random_inputs(model.backend.contract, (model.segment_len,)))
    if model.backend.contract.output == "log_probs":
        Sampler().sample(stream.next_token())
    row["first_token_ms"] = 1e3 * (time.time() - start)
    del stream
    timing.recurrent_loop(model.backend, **shape)()
    return row | {"peak_memory_bytes": peak_memory_bytes()}
