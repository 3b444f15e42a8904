"""Times a bundle over every combination of the settings that size a deployment."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

from txl_export import limits
from txl_export.backends import Backend, default_threads, open_backend
from txl_export.backends.registry import check_backend_name
from txl_export.backends.source import load_source
from txl_export.bench.cold_start import measure_cold_start
from txl_export.bench.report import BenchReport, BenchRow
from txl_export.bench.timing import MAX_STEPS, Task, time_backends
from txl_export.bundle import Bundle
from txl_export.bundle.contract import Precision
from txl_export.errors import InputError
from txl_export.machine.description import describe_machine
from txl_export.optional import installed
from txl_export.parity import check_parity
from txl_export.progress import StageProgress, no_stages

Location = str | os.PathLike[str]


def run_benchmark(
    bundle: Bundle | Location,
    *,
    backends: Sequence[str] = (),
    precisions: Sequence[Precision] = (),
    mem_lens: Sequence[int] = (),
    batches: Sequence[int] = (),
    segment_lens: Sequence[int] = (),
    task: Task = "score",
    steps: int = 50,
    eager: bool = True,
    cold_start: bool = True,
    threads: int | None = None,
    engine: Location | None = None,
    checkpoint: Location | None = None,
    progress: StageProgress = no_stages,
) -> BenchReport:
    """The default is one stream, in whole segments and in single tokens.

    Other precisions and memory lengths than the bundle's are exported for the run.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    contract, config = bundle.contract, bundle.contract.config
    batches = [contract.check_batch(batch) for batch in batches or [1]]
    segment_lens = [
        contract.check_segment_len(n)
        for n in dict.fromkeys(segment_lens or [config.segment_len, 1])
    ]
    mem_lens = [config.with_lengths(mem_len=n).mem_len for n in mem_lens or [config.mem_len]]
    limits.check_range("the number of steps", steps, 1, MAX_STEPS)
    if task not in get_args(Task):
        raise InputError(f"the task is {task!r}; give one of {', '.join(get_args(Task))}")
    threads = default_threads() if threads is None else threads
    names = [check_backend_name(n) for n in backends or ["tensorrt" if engine else "onnxruntime"]]
    if engine and ("tensorrt" not in names or precisions or mem_lens != [config.mem_len]):
        raise InputError(
            "an engine has one precision and memory length, and runs on tensorrt; drop the other options"
        )

    rows, notes = [], []
    if eager and not installed("torch"):
        eager, notes = False, ["PyTorch isn't installed, so there is no eager baseline."]
    for precision, mem_len in itertools.product(precisions or [contract.precision], mem_lens):
        with _variant(bundle, precision, mem_len, checkpoint, progress) as variant:
            for name in names:
                loading: dict[str, Any] = {"threads": threads, "checkpoint": checkpoint}
                loading["engine"] = engine if name == "tensorrt" else None
                backend = open_backend(variant, name, **loading)
                progress(f"Checking {name}", 0, 1)
                is_eager = name.startswith("eager")
                parity = check_parity(
                    variant,
                    backend,
                    checkpoint if is_eager else None,
                    reference="eager" if is_eager else "recorded",
                )
                baseline = (
                    [_baseline(variant, backend, threads, checkpoint, notes)] if eager else []
                )
                for batch, segment_len in itertools.product(batches, segment_lens):
                    label = f"Timing {name}, {precision}, batch {batch}, segment {segment_len}"
                    timing, *others = time_backends(
                        [backend, *baseline], batch=batch, segment_len=segment_len, steps=steps, task=task,
                        progress=functools.partial(progress, label),
                    )  # fmt: skip
                    opening = {"bundle": variant.folder, "backend": name, **loading}
                    rows.append(
                        BenchRow(
                            name, backend.device, backend.contract.precision, mem_len, batch, segment_len, timing,
                            others[0] if others else None, parity, backend.contract.state_bytes,
                            measure_cold_start(opening, batch, segment_len) if cold_start else None,
                        )
                    )  # fmt: skip
    if bundle.manifest.source.random_weights:
        notes.append("The weights are random, which doesn't change the timings.")
    if any(row.unstable for row in rows):
        notes.append("Some timings were unstable; stop other programs, or raise --steps.")
    machine = describe_machine() | {"threads": threads}
    return BenchReport(str(bundle.folder), task, rows, machine, list(dict.fromkeys(notes)))


@contextmanager
def _variant(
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
    source = load_source(bundle, checkpoint)
    from txl_export.export import export_bundle

    with tempfile.TemporaryDirectory(prefix="txl-bench-") as folder:
        yield export_bundle(
            source, folder, mem_len=mem_len, precision=precision, max_segment_len=contract.max_segment_len,
            memory=contract.memory, input_kind=contract.input, output_kind=contract.output, progress=progress,
            tolerance=bundle.manifest.tolerance if precision == contract.precision else None,
        ).bundle  # fmt: skip


def _baseline(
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
