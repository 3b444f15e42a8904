"""Latency, measured beside the eager reference."""

from txl_export.bench.plot import plot_bench
from txl_export.bench.report import BenchReport
from txl_export.bench.sweep import run_benchmark
from txl_export.tasks.timing import Timing, time_backends

__all__ = ["BenchReport", "Timing", "plot_bench", "run_benchmark", "time_backends"]
