"""Latency, measured beside the eager reference."""

from txl_export.bench.report import BenchReport
from txl_export.bench.sweep import run_benchmark
from txl_export.bench.timing import Timing, time_backends

__all__ = ["BenchReport", "Timing", "run_benchmark", "time_backends"]
