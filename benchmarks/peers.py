"""The fused backend beside ONNX Runtime, OpenVINO, PyTorch, transformers 4.37.2 and the floor.

make benchmarks
"""

import math
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import click
import numpy as np
import torch

from benchmarks.floor import Floor, Probes
from benchmarks.openvino_peer import OpenVino
from benchmarks.publishing import publish, write_option
from benchmarks.workers import Peer, start_peer
from txl_export import Bundle, Model, export_bundle, load, load_checkpoint
from txl_export.backends import Backend
from txl_export.backends.eager import EagerBackend
from txl_export.bundle.contract import Precision
from txl_export.checkpoints import preset_config
from txl_export.machine.cores import default_threads
from txl_export.model import ModelConfig
from txl_export.tasks.timing import TimedStep, TimedTask, recurrent_loop, time_steps, zipf_ids

PEER, COMPILED = "transformers 4.37.2", "torch.compile"
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
ON_ONNX_RUNTIME = ("fp32", "int8", "int4")  # it is no faster in the other two
RUNS, SLOW_STEPS = 3, 10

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
    """All run the weights that the peer made, and the fp32 ones must give its losses."""

    def __init__(self, folder: Path, config: ModelConfig, peer: Peer) -> None:
        self._config, self._peer, self._threads = config, peer, default_threads()
        peer.ask(sizes=config.to_dict(), folder=str(folder / "weights"), threads=self._threads)
        checkpoint = load_checkpoint(folder / "weights")
        bundles: dict[str, Bundle] = {
            p: export_bundle(checkpoint, folder / p, segment_len=64, precision=p).bundle
            for p in PRECISIONS
        }
        self._exact = bundles["fp32"]
        eager, compiled = (
            EagerBackend(checkpoint.model(), self._exact.contract, self._threads) for _ in range(2)
        )
        compiled.model.compile(dynamic=False)
        self._torch: dict[str, Backend] = {"eager": eager, COMPILED: compiled}
        self._ours = {
            f"ONNX Runtime, {p}": load(bundles[p], "onnxruntime").backend for p in ON_ONNX_RUNTIME
        }
        self._ours |= {f"fused, {p}": load(bundles[p], "fused").backend for p in PRECISIONS}
        self._check_losses()

    def runs(self, workload: Workload) -> list[Times]:
        config, shape = self._config, (1, workload.length, workload.task)
        # These take ten or a hundred times as long, so they get fewer steps.
        slow = {PEER: self._peer_loop(workload)}
        slow |= {name: recurrent_loop(backend, *shape) for name, backend in self._torch.items()}
        for name, exact in ("OpenVINO, f32", True), ("OpenVINO, its default", False):
            slow[name] = OpenVino(self._exact, workload.length, self._threads, exact=exact).loop(
                workload.task
            )
        for _ in range(3):  # compilation is not part of the warm-up's time allowance
            slow[COMPILED]()
        fast = {name: recurrent_loop(backend, *shape) for name, backend in self._ours.items()}
        whole = math.log(2 * config.vocab_size + 1)
        masses = [math.log((ids.stop + 0.5) / (ids.start + 0.5)) / whole for ids in config.clusters]
        floors = {
            f"floor, {p}": Floor(self._ours[f"fused, {p}"], workload.length, masses)
            for p in PRECISIONS
        }
        probes = Probes(floors, self._threads)

        def run() -> Times:
            loops = [*slow.values(), *fast.values(), *probes.steps()]
            counts = [SLOW_STEPS] * len(slow) + [workload.steps] * (len(loops) - len(slow))
            timings = time_steps(loops, counts)
            named = dict(zip(slow | fast, timings, strict=False))
            # A median would leave out our steps that pay for a tail cluster.
            times = {
                n: t.mean_ms if config.cutoffs and n in fast else t.p50_ms for n, t in named.items()
            }
            return times | probes.floors(timings[len(named) :])

        return [run() for _ in range(RUNS)]

    def _peer_loop(self, workload: Workload) -> TimedStep:
        """Its timings include a round trip through a pipe, well under a thousandth of a step."""
        random = np.random.default_rng(0)

        def step() -> None:
            ids = zipf_ids(random, self._config.vocab_size, (workload.length + 1,))
            self._peer.ask(task=workload.task, ids=ids.tolist())

        return step

    def _check_losses(self) -> None:
        ids = zipf_ids(np.random.default_rng(1), self._config.vocab_size, (3 * 64 + 1,))
        segments = [ids[at : at + 65] for at in (0, 64, 128)]
        theirs = np.ravel([self._peer.ask(task="score", ids=s.tolist()) for s in segments])
        exact = self._torch | {
            n: b for n, b in self._ours.items() if b.contract.precision == "fp32"
        }
        found = {name: Model(self._exact, b).score(ids).per_token for name, b in exact.items()}
        openvino = OpenVino(self._exact, 64, self._threads, exact=True)
        found["OpenVINO"] = np.concatenate([openvino.losses(segment) for segment in segments])
        for name, losses in found.items():
            np.testing.assert_allclose(np.asarray(losses), theirs, atol=1e-3, err_msg=name)


def report(results: dict[str, list[Times]], write: bool) -> None:
    def milliseconds(name: str) -> list[str]:
        medians = (statistics.median(run[name] for run in runs) for runs in results.values())
        return [f"{ms:.{(ms < 100) + (ms < 10)}f}" for ms in medians]

    def ratios(above: str, below: str, form: str = "{:.1f}x") -> list[str]:
        """Each is taken within its run."""
        medians = (
            statistics.median(r[above] / r[below] for r in runs) for runs in results.values()
        )
        return list(map(form.format, medians))

    names = next(iter(results.values()))[0]
    publish("peers", ["ms for a step", *results], [[n, *milliseconds(n)] for n in names], write)
    rows = [
        [f"{p}, over ONNX Runtime's {rival}", *ratios(f"ONNX Runtime, {rival}", f"fused, {p}")]
        for p in PRECISIONS
        for rival in [p if p in ON_ONNX_RUNTIME else "fp32"]
    ]
    rows += [
        [f"{p}, time / floor", *ratios(f"fused, {p}", f"floor, {p}", "{:.2f}")] for p in PRECISIONS
    ]
    publish("ratios", ["The fused backend", *results], rows, write, machine=False)
    rows = [[p, *ratios(PEER, f"fused, {p}", "{:.0f}x")] for p in PRECISIONS if p != "fp16"]
    publish("headline", ["", *results], rows, write)


@click.command(help=__doc__)
@click.option("--transformers-python", required=True, help="A Python with transformers 4.37.2.")
@write_option
def main(transformers_python: str, write: bool) -> None:
    results = {}
    for name, workloads in WORKLOADS.items():
        torch.compiler.reset()
        with (
            tempfile.TemporaryDirectory() as folder,
            start_peer(transformers_python, "transformers_peer") as peer,
        ):
            contenders = Contenders(Path(folder), preset_config(name), peer)
            for workload in workloads:
                click.echo(f"Timing {workload.label}", err=True)
                results[workload.label] = contenders.runs(workload)
            del contenders
    report(results, write)


if __name__ == "__main__":
    main()
