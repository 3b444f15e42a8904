"""The bundle folder and the contract that its graphs keep. Needs NumPy alone."""

from txl_export.bundle.contract import Contract
from txl_export.bundle.folder import Bundle
from txl_export.bundle.memory import Memory

__all__ = ["Bundle", "Contract", "Memory"]
