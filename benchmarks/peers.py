"""The export beside eager PyTorch, torch.compile, transformers 4.37.2 and the floor, in one run.

make benchmarks
"""

import json
import math
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks.floor import Probes, Work, work_of
from benchmarks.publishing import DOCS, publish, write_option
from txl_export import Model, export_bundle, load, load_checkpoint
from txl_export.backends import Backend, default_threads
from txl_export.backends.eager import EagerBackend
from txl_export.bench.timing import Step, Task, recurrent_loop, time_steps, zipf_ids
from txl_export.checkpoints import preset_config
from txl_export.config import ModelConfig

PEER, FLOOR = "transformers 4.37.2", "fp32 floor"
PRECISIONS = ("fp32", "int8", "int4")


@dataclass(frozen=True)
class Workload:
    label: str
    length: int
    task: Task
    steps: int
    targets: dict[str, float]  # speed-ups over the peer


WORKLOADS = {
    "base": [
        Workload("base, 64 tokens", 64, "score", 50, {"fp32": 4.3, "int8": 6}),
        Workload("base, 1 token", 1, "score", 100, {"fp32": 18, "int8": 32}),
    ],
    "wt103-base": [
        Workload("wt103-base, scoring 64", 64, "score", 50, {"fp32": 3, "int8": 4.5}),
        Workload("wt103-base, sampling 1", 1, "sample", 150, {"fp32": 15, "int8": 25}),
    ],
}


class Peer:
    """Its timings include a round trip through a pipe, well under a thousandth of a step."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise click.ClickException("the transformers worker stopped; its error is above")
        return json.loads(answer)

    def loop(self, config: ModelConfig, workload: Workload) -> Step:
        random = np.random.default_rng(0)

        def step() -> None:
            ids = zipf_ids(random, config.vocab_size, (workload.length + 1,))
            self.ask(task=workload.task, ids=ids.tolist())

        return step


@contextmanager
def start_peer(python: str) -> Iterator[Peer]:
    command = [python, "-W", "ignore", str(Path(__file__).with_name("transformers_peer.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        yield Peer(run)


def contenders(folder: Path, config: ModelConfig, peer: Peer) -> dict[str, Backend]:
    """All run the weights that the peer made, and the fp32 ones must give its losses."""
    threads = default_threads()
    peer.ask(sizes=config.to_dict(), folder=str(folder / "weights"), threads=threads)
    checkpoint = load_checkpoint(folder / "weights")
    bundles = {
        precision: export_bundle(checkpoint, folder / precision, segment_len=64, precision=precision).bundle  # type: ignore[arg-type]
        for precision in PRECISIONS
    }  # fmt: skip
    contract = bundles["fp32"].contract
    eager, compiled = (EagerBackend(checkpoint.model(), contract, threads) for _ in range(2))
    compiled.model.compile(dynamic=False)
    backends: dict[str, Backend] = {"eager": eager, "torch.compile": compiled}
    backends |= {precision: load(bundle).backend for precision, bundle in bundles.items()}

    ids = zipf_ids(np.random.default_rng(1), config.vocab_size, (3 * 64 + 1,))
    losses = [peer.ask(task="score", ids=ids[at : at + 65].tolist()) for at in (0, 64, 128)]
    for name in ("eager", "torch.compile", "fp32"):
        ours = Model(bundles["fp32"], backends[name]).score(ids).per_token
        np.testing.assert_allclose(np.asarray(ours), np.ravel(losses), atol=1e-3, err_msg=name)
    return backends


def measure(
    config: ModelConfig, workload: Workload, peer: Peer, backends: dict[str, Backend]
) -> tuple[dict[str, float], Work]:
    """Each contender's milliseconds per step, and the machine's rates during the same rounds."""
    loops = {PEER: peer.loop(config, workload)}
    loops |= {k: recurrent_loop(b, 1, workload.length, workload.task) for k, b in backends.items()}
    for _ in range(3):  # compilation is not part of the warm-up's time allowance
        loops["torch.compile"]()
    whole = math.log(2 * config.vocab_size + 1)
    masses = [math.log((ids.stop + 0.5) / (ids.start + 0.5)) / whole for ids in config.clusters]
    work = work_of(config, workload.length, masses)
    probes = Probes(work.bytes_read, default_threads())
    timings = time_steps([*loops.values(), *probes.steps()], workload.steps)
    rates = probes.rates(timings[len(loops) :])
    # A median would leave out the steps that pay for a tail cluster.
    times = [timing.mean_ms if config.cutoffs else timing.p50_ms for timing in timings]
    return dict(zip(loops, times, strict=False)) | {FLOOR: 1e3 * work.seconds(rates)}, rates


def plot(results: list[tuple[Workload, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (workload, times) in zip(figure.subplots(2, 2).flat, results, strict=True):
        shown = {name: ms for name, ms in times.items() if name != FLOOR}
        names = [f"export, {name}" if name in PRECISIONS else name for name in shown]
        colours = ["#1f77b4" if name in PRECISIONS else "#b0b0b0" for name in shown]
        bars = axes.barh(names, list(shown.values()), color=colours)
        labels = [f"{ms:.1f} ms, {times[PEER] / ms:.1f}×" for ms in shown.values()]  # noqa: RUF001
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set(xlim=(0, 1.35 * max(shown.values())), xticks=[], title=workload.label)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Time per step on a CPU, batch 1, memory full (shorter is better)")
    figure.savefig(path, dpi=110)


def speed_up(workload: Workload, times: dict[str, float], precision: str) -> str:
    ratio, target = times[PEER] / times[precision], workload.targets[precision]
    return f"{ratio:.1f}x ({'meets' if ratio >= target else 'misses'} {target:g}x)"


@click.command(help=__doc__)
@click.option("--transformers-python", required=True, help="A Python with transformers 4.37.2.")
@write_option
def main(transformers_python: str, write: bool) -> None:
    results, rates = [], []
    for name, workloads in WORKLOADS.items():
        config = preset_config(name)
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder, start_peer(transformers_python) as peer:
            backends = contenders(Path(folder), config, peer)
            for workload in workloads:
                click.echo(f"Timing {workload.label}", err=True)
                times, measured = measure(config, workload, peer, backends)
                results.append((workload, times))
                rates.append(measured)
    rows = [[f"{name}, ms", *(f"{t[name]:.1f}" for _, t in results)] for name in results[0][1]]
    rows += [
        *([f"{p} over transformers", *(speed_up(*r, p) for r in results)] for p in ("fp32", "int8")),
        ["fp32 over eager", *(f"{t['eager'] / t['fp32']:.1f}x" for _, t in results)],
        ["fp32 time / floor", *(f"{t['fp32'] / t[FLOOR]:.2f}" for _, t in results)],
        ["GFLOP/s, GB/s", *(f"{r.flops / 1e9:.0f}, {r.bytes_read / 1e9:.0f}" for r in rates)],
    ]  # fmt: skip
    publish("peers", ["", *(workload.label for workload, _ in results)], rows, write)
    if write:
        plot(results, DOCS / "peers.png")


if __name__ == "__main__":
    main()
