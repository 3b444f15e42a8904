"""Latency, measured beside the eager reference."""

from txl_export.bench.plot import plot_bench
from txl_export.bench.report import BenchReport
from txl_export.bench.sweep import run_benchmark

__all__ = ["BenchReport", "plot_bench", "run_benchmark"]
