"""Each plot lives with its report."""

from txl_export.bench import plot_bench
from txl_export.parity import plot_parity

__all__ = ["plot_bench", "plot_parity"]
