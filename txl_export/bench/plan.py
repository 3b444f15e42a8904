"""A benchmark's settings, checked before anything is timed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from txl_export import limits
from txl_export.bundle import Bundle
from txl_export.bundle.contract import Precision
from txl_export.errors import InputError
from txl_export.machine.cores import default_threads
from txl_export.parity.coverage import cpu_backends
from txl_export.parity.report import MEMORY_TOLERANCES
from txl_export.streams.registry import BACKENDS, default_backend
from txl_export.tasks.timing import MAX_STEPS, TimedTask, check_task

Location = str | os.PathLike[str]


@dataclass
class Plan:
    """Empty lists become their defaults, and repeats are dropped."""

    bundle: Bundle
    backends: Sequence[str]
    precisions: Sequence[Precision]
    memory_precisions: Sequence[str]
    mem_lens: Sequence[int]
    threads: Sequence[int]
    batches: Sequence[int]
    segment_lens: Sequence[int]
    task: TimedTask
    steps: int
    engine: Location | None
    checkpoint: Location | None

    def __post_init__(self) -> None:
        contract, config = self.bundle.contract, self.bundle.contract.config
        usable = sorted({"onnxruntime", "fused"} & cpu_backends(self.bundle).keys(), reverse=True)
        default = ["tensorrt"] if self.engine else usable or [default_backend(self.bundle)]
        self.backends = _distinct(self.backends or default)
        for name in self.backends:
            limits.check_choice("the backend", name, BACKENDS)
        self.batches = _distinct(map(contract.check_batch, self.batches or [1]))
        self.segment_lens = _distinct(
            map(contract.check_segment_len, self.segment_lens or [config.segment_len, 1])
        )
        self.mem_lens = _distinct(
            config.with_lengths(mem_len=n).mem_len for n in self.mem_lens or [config.mem_len]
        )
        self.threads = _distinct(
            limits.check_range("threads", n, 1, limits.MAX_THREADS)
            for n in self.threads or [default_threads()]
        )
        limits.check_range("the number of steps", self.steps, 1, MAX_STEPS)
        check_task(contract, self.task)
        for precision in self.precisions:
            limits.check_choice("the precision", precision, get_args(Precision))
        for name in self.memory_precisions:
            limits.check_choice("the memory precision", name, list(MEMORY_TOLERANCES))
        other_models = self.precisions or self.mem_lens != [config.mem_len]
        if self.engine and ("tensorrt" not in self.backends or other_models):
            raise InputError(
                "an engine has one precision and memory length, and runs on tensorrt; drop the other options"
            )
        if self.memory_precisions and "fused" not in self.backends:
            raise InputError("--memory-precision is the fused backend's; give --backend fused")
        self.precisions = _distinct(self.precisions or [contract.precision])

    def openings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each backend's name, with the other arguments that open it but for the threads."""
        for name in self.backends:
            engine = self.engine if name == "tensorrt" else None
            options = {"engine": engine, "checkpoint": self.checkpoint}
            if self.memory_precisions and name == "fused":
                for precision in _distinct(self.memory_precisions):
                    yield name, options | {"memory_precision": precision}
            else:
                yield name, options


def _distinct(values: Any) -> list[Any]:
    return list(dict.fromkeys(values))
