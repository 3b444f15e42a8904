"""Times two ONNX models side by side, such as one before and after `fuse`."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.errors import UnavailableError
from txl_export.fuse import ModelComparison, compare_models
from txl_export.fuse.graphs import Inputs, load_model, open_graph, read_sample
from txl_export.machine import describe_machine, peak_memory_bytes
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.machine.cores import default_threads
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location
from txl_export.tasks.timing import Timing, time_steps


@dataclass(frozen=True)
class GraphCost:
    model: str
    timing: Timing
    loaded_memory_bytes: int | None  # of a process that holds only this model
    peak_memory_bytes: int | None  # of that process, while it runs the sample


@dataclass(frozen=True)
class GraphBenchReport:
    """What each of two ONNX models costs, and how far the second's outputs are from the first's."""

    costs: list[GraphCost]
    comparison: ModelComparison
    machine: dict[str, Any]

    @property
    def speedup(self) -> float:
        """Gives the first model's median time over the second's."""
        return self.costs[0].timing.p50_ms / self.costs[1].timing.p50_ms

    def to_dict(self) -> dict[str, Any]:
        """Returns what `bench --json` prints for two ONNX models."""
        results = [cost.pop("timing") | cost for cost in map(asdict, self.costs)]
        rest = {"speedup": self.speedup, "results": results, "machine": self.machine}
        return self.comparison.to_dict() | rest


def benchmark_models(
    original: Location,
    other: Location,
    inputs: Location,
    *,
    steps: int = 10,
    threads: int | None = None,
    tolerance: float | None = None,
    progress: StageProgress = no_stages,
) -> GraphBenchReport:
    """Measures two ONNX models on ONNX Runtime's CPU provider, on the arrays in an .npz file."""
    threads = limits.check_range("threads", threads or default_threads(), 1, limits.MAX_THREADS)
    paths = Path(original), Path(other)
    progress("Comparing the outputs", 0, 1)
    comparison = compare_models(original, other, inputs, tolerance=tolerance)
    sample = read_sample(Path(inputs), load_model(paths[0]))
    progress("Measuring memory", 0, 1)
    try:
        memories = [run_in_child(measure_memory, path, sample, threads) for path in paths]
    except ChildDied as died:
        raise UnavailableError(f"a model's own process {died}; give a shorter sample") from None

    def run(session: Any) -> None:
        session.run(None, sample)

    loops = [partial(run, open_graph(path, threads)) for path in paths]
    timings = time_steps(loops, steps, partial(progress, "Timing"))
    costs = [GraphCost(str(p), t, *m) for p, t, m in zip(paths, timings, memories, strict=True)]
    return GraphBenchReport(costs, comparison, describe_machine() | {"threads": threads})


def measure_memory(path: Path, sample: Inputs, threads: int) -> tuple[int | None, int | None]:
    """Returns the bytes that this process holds with the model loaded, and then at its peak."""
    session = open_graph(path, threads)
    loaded = peak_memory_bytes(reset=True)
    session.run(None, sample)
    return loaded, peak_memory_bytes()
