"""Libraries that a slim install may lack."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from txl_export.errors import UnavailableError


def installed(module: str) -> bool:
    return find_spec(module) is not None


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import `module`, or say what needs it and which package brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs {module} ({error}); run: pip install {package or module}"
        ) from error
