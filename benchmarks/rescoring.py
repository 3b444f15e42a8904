"""What 50 candidates of 10 tokens cost, beside those tokens on one stream. Linux only.

python -m benchmarks.rescoring
"""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from benchmarks.processes import run_command
from benchmarks.publishing import publish, write_option
from txl_export import load
from txl_export.tasks.timing import zipf_ids

CANDIDATES, TOKENS, ROUNDS = 50, 10, 7
HEADERS = (
    "Backend",
    "Candidates, ms",
    "One stream, ms",
    "Ratio",
    "Extra states",
    "Error from forks",
)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _peak_bytes(work: Callable[[], object]) -> int:
    """How far the resident memory rises above where it was."""

    def peak() -> int:
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    work()
    return peak() - before


def measure(bundle: Path, backend: str | None) -> list[str]:
    model, random = load(bundle, backend), np.random.default_rng(0)
    config, stream = model.bundle.contract.config, model.stream()
    stream.score(zipf_ids(random, config.vocab_size, (config.mem_len + 2 * model.segment_len,)))
    candidates = zipf_ids(random, config.vocab_size, (CANDIDATES, TOKENS))
    extra = _peak_bytes(lambda: stream.score_candidates(candidates))
    forks = [stream.fork().score(candidate) for candidate in candidates]
    error = np.abs(np.array(stream.score_candidates(candidates)) - forks).max()
    rounds = [
        (
            _seconds(lambda: stream.score_candidates(candidates)),
            _seconds(lambda: stream.score(candidates.ravel())),
        )
        for _ in range(ROUNDS)
    ]
    times = [f"{1e3 * statistics.median(each):.0f}" for each in zip(*rounds, strict=True)]
    ratio = statistics.median(shared / alone for shared, alone in rounds)
    states = extra / model.backend.pool.state_bytes
    return [model.backend.name, *times, f"{ratio:.2f}x", f"{states:.2f}", f"{error:.1e}"]


@click.command(help=__doc__)
@click.option("--model", default="base", show_default=True, help="A preset or a checkpoint.")
@click.option("--precision", default="fp32", show_default=True)
@click.option("--backend", help="[default: as for load]")
@write_option
def main(model: str, precision: str, backend: str | None, write: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_command("export", model, "-o", Path(folder, "bundle"), "--precision", precision)
        row = measure(Path(folder, "bundle"), backend)
    note = f"{model} in {precision}, with a full memory; medians of {ROUNDS} rounds."
    publish("rescoring", HEADERS, [row], write, note)


if __name__ == "__main__":
    main()
