"""Shows that a backend computes what the reference does, however long the stream runs."""

from txl_export.parity.check import Table, check_parity
from txl_export.parity.compare import Failure
from txl_export.parity.report import ParityReport

__all__ = ["Failure", "ParityReport", "Table", "check_parity"]
