"""Latency, measured beside the eager reference."""

from txl_export.bench.timing import Timing, time_backends

__all__ = ["Timing", "time_backends"]
