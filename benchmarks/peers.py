"""The fused backend beside other engines, and beside the least time that a step could take.

make benchmarks
"""

import math
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import click
import numpy as np

from benchmarks.floor import BYTES, Floor, Probes
from benchmarks.openvino_peer import OpenVino
from benchmarks.publishing import publish, write_option
from benchmarks.workers import Peer, start_peer
from txl_export import Backend, Bundle, Model, ModelConfig, export_bundle, load, load_checkpoint
from txl_export.backends.eager import EagerBackend
from txl_export.bundle.contract import Precision
from txl_export.checkpoints import preset_config
from txl_export.machine.cores import default_threads
from txl_export.tasks.timing import TimedStep, TimedTask, recurrent_loop, time_steps, zipf_ids

TRANSFORMERS = "transformers 4.37.2"
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
ON_ONNX_RUNTIME = ("fp32", "int8", "int4")  # it is no faster in the other two
RUNS, SLOW_STEPS, BURSTS = 3, 10, 5

Times = dict[str, float]  # milliseconds for a step, in one run


@dataclass(frozen=True)
class Workload:
    label: str
    length: int
    task: TimedTask
    steps: int


WORKLOADS = {
    "base": [
        Workload("base, 64 tokens", 64, "score", 30),
        Workload("base, 1 token", 1, "score", 100),
    ],
    "wt103-base": [
        Workload("wt103-base, scoring 64", 64, "score", 30),
        Workload("wt103-base, sampling 1", 1, "sample", 200),
    ],
}


class Contenders:
    """All but the GPT-2 engines run transformers' weights, and in fp32 must give its losses."""

    def __init__(self, folder: Path, config: ModelConfig, transformers: Peer) -> None:
        self._config, self._transformers, self._threads = config, transformers, default_threads()
        self._job = {"sizes": config.to_dict(), "threads": self._threads}
        transformers.ask(**self._job, folder=str(folder / "weights"))
        checkpoint = load_checkpoint(folder / "weights")
        bundles: dict[str, Bundle] = {
            p: export_bundle(checkpoint, folder / p, segment_len=64, precision=p).bundle
            for p in PRECISIONS
        }
        self._exact = bundles["fp32"]
        self._eager = EagerBackend(checkpoint.model(), self._exact.contract, self._threads)
        self._ours: dict[str, Backend] = {
            f"ONNX Runtime, {p}": load(bundles[p], "onnxruntime").backend for p in ON_ONNX_RUNTIME
        }
        self._ours |= {f"fused, {p}": load(bundles[p], "fused").backend for p in PRECISIONS}
        self._gpt2: list[tuple[str, Callable[..., float]]] = []
        # Each other engine's precision. OpenVINO's default is bf16 on a CPU that has that.
        self.rivals = {"OpenVINO, f32": "fp32", "OpenVINO, its default": "bf16"}
        self._check_losses()

    def add_gpt2(self, engine: str, peer: Peer, folder: Path) -> None:
        settings = peer.ask(**self._job, engine=engine, folder=str(folder / engine))
        for index, (name, precision) in enumerate(settings):
            self._gpt2.append((name, partial(peer.ask, setting=index)))
            self.rivals[name] = precision

    def runs(self, workload: Workload) -> list[Times]:
        config, shape = self._config, (1, workload.length, workload.task)
        # These take ten or a hundred times as long, so they get fewer steps.
        slow = {TRANSFORMERS: self._transformers_loop(workload)}
        slow["eager"] = recurrent_loop(self._eager, *shape)
        for name, exact in ("OpenVINO, f32", True), ("OpenVINO, its default", False):
            openvino = OpenVino(self._exact, workload.length, self._threads, exact=exact)
            slow[name] = openvino.loop(workload.task)
        fast = {name: recurrent_loop(backend, *shape) for name, backend in self._ours.items()}
        bursts = [partial(ask, length=workload.length) for _, ask in self._gpt2]
        total = math.log(2 * config.vocab_size + 1)
        masses = [math.log((ids.stop + 0.5) / (ids.start + 0.5)) / total for ids in config.clusters]
        floors = {
            f"floor, {p}": Floor(self._ours[f"fused, {p}"], workload.length, masses)
            for p in PRECISIONS
        }
        probes = Probes(floors, self._threads)

        def run() -> Times:
            loops: list[TimedStep] = [*slow.values(), *bursts, *fast.values(), *probes.steps()]
            counts = [SLOW_STEPS] * len(slow) + [BURSTS] * len(bursts)
            timings = iter(
                time_steps(loops, counts + [workload.steps] * (len(loops) - len(counts)))
            )
            times = {name: next(timings).p50_ms for name in slow}
            for name, _ in self._gpt2:  # each times itself, and its best setting counts
                times[name] = min(times.get(name, math.inf), next(timings).device_p50_ms or 0)
            for name, timing in zip(fast, timings, strict=False):
                # A median would leave out our steps that pay for a tail cluster.
                times[name] = timing.mean_ms if config.cutoffs else timing.p50_ms
            return times | probes.floors(list(timings))

        return [run() for _ in range(RUNS)]

    def _transformers_loop(self, workload: Workload) -> TimedStep:
        """Its timings include a round trip through a pipe, well under a thousandth of a step."""
        random = np.random.default_rng(0)

        def step() -> None:
            ids = zipf_ids(random, self._config.vocab_size, (workload.length + 1,))
            self._transformers.ask(task=workload.task, ids=ids.tolist())

        return step

    def _check_losses(self) -> None:
        ids = zipf_ids(np.random.default_rng(1), self._config.vocab_size, (3 * 64 + 1,))
        segments = [ids[at : at + 65] for at in (0, 64, 128)]
        theirs = np.ravel([self._transformers.ask(task="score", ids=s.tolist()) for s in segments])
        exact = {n: b for n, b in self._ours.items() if b.contract.precision == "fp32"}
        found = {
            name: Model(self._exact, backend).score(ids).per_token
            for name, backend in (exact | {"eager": self._eager}).items()
        }
        openvino = OpenVino(self._exact, 64, self._threads, exact=True)
        found["OpenVINO"] = np.concatenate([openvino.losses(segment) for segment in segments])
        for name, losses in found.items():
            np.testing.assert_allclose(np.asarray(losses), theirs, atol=1e-3, err_msg=name)


def report(results: dict[str, list[Times]], rivals: dict[str, str], write: bool) -> None:
    def milliseconds(runs: list[Times], name: str) -> str:
        if name not in runs[0]:
            return ""
        ms = statistics.median(run[name] for run in runs)
        return f"{ms:.{(ms < 100) + (ms < 10)}f}"

    def ratio(runs: list[Times], above: str, below: str) -> float:
        return statistics.median(run[above] / run[below] for run in runs)

    def lead(runs: list[Times], precision: str) -> str:
        """Over the fastest engine that has this precision or a finer one."""
        names = [n for n, p in rivals.items() if BYTES[p] >= BYTES[precision] and n in runs[0]]
        least, name = min((ratio(runs, n, f"fused, {precision}"), n) for n in names)
        return f"{least:.2f}x ({name.split(',')[0]})"

    names = next(iter(results.values()))[0]
    rows = [[name, *(milliseconds(runs, name) for runs in results.values())] for name in names]
    publish("peers", ["ms for a step", *results], rows, write)
    rows = [
        [p, *(f"{ratio(runs, f'fused, {p}', f'floor, {p}'):.2f}" for runs in results.values())]
        for p in PRECISIONS
    ]
    publish("floor", ["Our time / the floor", *results], rows, write, machine=False)
    base = [results[workload.label] for workload in WORKLOADS["base"]]
    rows = [[p, *(lead(runs, p) for runs in base)] for p in PRECISIONS]
    publish("headline", ["Precision", "A segment of 64 tokens", "One token"], rows, write)


@click.command(help=__doc__)
@click.option("--transformers-python", required=True, help="A Python with transformers 4.37.2.")
@click.option("--engines-python", required=True, help="A Python with requirements/engines.txt.")
@write_option
def main(transformers_python: str, engines_python: str, write: bool) -> None:
    results: dict[str, list[Times]] = {}
    rivals: dict[str, str] = {}
    for name in WORKLOADS:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            transformers = stack.enter_context(start_peer(transformers_python, "transformers_peer"))
            contenders = Contenders(folder, preset_config(name), transformers)
            # Neither has an adaptive softmax, so they would compute all of a word model's logits.
            for engine in ("llama.cpp", "CTranslate2") if name == "base" else ():
                peer = stack.enter_context(start_peer(engines_python, "gpt2_peers"))
                contenders.add_gpt2(engine, peer, folder)
            for workload in WORKLOADS[name]:
                click.echo(f"Timing {workload.label}", err=True)
                results[workload.label] = contenders.runs(workload)
            rivals |= contenders.rivals
            del contenders
    report(results, rivals, write)


if __name__ == "__main__":
    main()
