"""What the pool costs: changing batches, idle streams, a batch of 32, and a shared machine.

python -m benchmarks.many_streams
"""

import itertools
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.floor import BYTES, Floor, Probes
from benchmarks.publishing import publish, write_option
from txl_export import Model, Stream, export_bundle, load
from txl_export.machine.cores import default_threads
from txl_export.tasks.timing import TimedStep, recurrent_loop, time_steps

BATCH, IDLE, LARGE_BATCH, RUNS = 8, 40, 32, 3
COLUMNS = [("fused", "fp32"), ("fused", "int8"), ("onnxruntime", "fp32")]
_SPAWN = multiprocessing.get_context("spawn")


def full_streams(model: Model, count: int) -> list[Stream]:
    first = model.stream()
    first.feed(np.zeros(model.bundle.contract.capacity, np.int64))
    return [first, *(first.fork() for _ in range(count - 1))]


def changing_over_steady(model: Model) -> float:
    """On each step one stream leaves the batch, and another joins it."""

    def loop(streams: list[Stream]) -> TimedStep:
        windows = itertools.cycle((streams * 2)[i : i + BATCH] for i in range(len(streams)))

        def step() -> None:
            model.step(next(windows), [[1]] * BATCH)

        return step

    loops = [loop(full_streams(model, count)) for count in (2 * BATCH, BATCH)]
    runs = (time_steps(loops, 40) for _ in range(RUNS))
    return statistics.median(changing.mean_ms / steady.mean_ms for changing, steady in runs)


def idle_over_state(bundle: Path, backend: str) -> float:
    """Each stream last stepped in a batch whose other members have ended."""
    model, process, idle = load(bundle, backend), psutil.Process(), []
    (parent,), before = full_streams(model, 1), 0
    for count in range(-2, IDLE):
        if count == 0:  # by now the model's own buffers exist
            before = process.memory_info().rss
        batch = [parent.fork() for _ in range(4)]
        model.step(batch, [[1]] * len(batch))
        idle.append(batch[0])
    contract, width = model.bundle.contract, BYTES[model.backend.memory_precision or "fp32"]
    values = len(contract.memory_names) * math.prod(contract.memory_shape(contract.config.mem_len))
    return (process.memory_info().rss - before) / IDLE / (values * width)


def large_batch_over_floor(model: Model) -> float:
    probes = Probes({"": Floor(model.backend, 1, batch=LARGE_BATCH)}, default_threads())
    loops = [recurrent_loop(model.backend, LARGE_BATCH, 1), *probes.steps()]
    runs = (time_steps(loops, 15) for _ in range(RUNS))
    return statistics.median(ours.p50_ms / probes.floors(rest)[""] for ours, *rest in runs)


def timed_work(bundle: Path, backend: str, start: Any) -> float:
    model = load(bundle, backend)
    loops = [recurrent_loop(model.backend, 1, 64)] + [recurrent_loop(model.backend, 1, 1)] * 5
    start.wait()
    began = time.perf_counter()
    for step in loops * 20:
        step()
    return time.perf_counter() - began


def two_processes_over_one(bundle: Path, backend: str) -> float:
    """Each has a thread for every core."""
    with _SPAWN.Manager() as manager, ProcessPoolExecutor(2, _SPAWN) as pool:

        def slowest(count: int) -> float:
            jobs = [bundle] * count, [backend] * count, [manager.Barrier(count)] * count
            return max(pool.map(timed_work, *jobs))

        return statistics.median(slowest(2) / slowest(1) for _ in range(RUNS))


@click.command(help=__doc__)
@write_option
def main(write: bool) -> None:
    columns = []
    with tempfile.TemporaryDirectory() as folder:
        for backend, precision in COLUMNS:
            if not (bundle := Path(folder, precision)).exists():
                export_bundle("base", bundle, precision=precision)  # type: ignore[arg-type]
            with ProcessPoolExecutor(1, _SPAWN) as fresh:
                idle = fresh.submit(idle_over_state, bundle, backend).result()
            model = load(bundle, backend)
            floor = large_batch_over_floor(model) if backend == "fused" else None
            ratios = (
                changing_over_steady(model),
                idle,
                floor,
                two_processes_over_one(bundle, backend),
            )
            columns.append(["" if ratio is None else f"{ratio:.2f}x" for ratio in ratios])
    labels = [
        f"A batch of {BATCH} that changes on every token, over a steady one",
        "An idle stream's memory, over its 640 states",
        f"A token for each of {LARGE_BATCH} streams, over the floor",
        "Two processes on the same cores, over one",
    ]
    headers = ["base", *(", ".join(column) for column in COLUMNS)]
    publish("many-streams", headers, list(zip(labels, *columns, strict=True)), write)


if __name__ == "__main__":
    main()
