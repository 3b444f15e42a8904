"""Shows that a backend computes what the reference does, however long the stream runs."""

from txl_export.parity.check import Table, check_parity
from txl_export.parity.plot import plot_parity
from txl_export.parity.report import TOLERANCES, Failure, ParityReport

__all__ = ["TOLERANCES", "Failure", "ParityReport", "Table", "check_parity", "plot_parity"]
