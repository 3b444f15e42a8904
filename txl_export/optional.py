"""Libraries that a slim install may lack."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from txl_export.errors import UnavailableError


class PackageError(UnavailableError):
    """A gap that one command mends."""

    def __init__(self, problem: str, command: str) -> None:
        super().__init__(problem, command)
        self.problem, self.command = problem, command

    def __str__(self) -> str:
        return f"{self.problem}; run: {self.command}"


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is absent
        return False


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import `module`, or say what needs it and which package brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = f"{purpose} needs {module} ({error})"
        raise PackageError(problem, f"pip install {package or module}") from error
