"""TensorRT and TensorRT-RTX: nearly one API under two module names."""

import functools
from collections import deque
from typing import Any

from txl_export.errors import UnavailableError
from txl_export.optional import installed, require

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {TENSORRT: "TensorRT", RTX: "TensorRT-RTX"}
PACKAGES = {TENSORRT: "tensorrt", RTX: "tensorrt-rtx"}

_OLDEST_TENSORRT = (10, 3)
_MESSAGES_KEPT = 1000


def installed_libraries() -> list[str]:
    return [name for name in TITLES if installed(name)]


def load_library(name: str) -> Any:
    trt = require(name, f"a {TITLES[name]} engine", PACKAGES[name])
    if name == TENSORRT and release_of(trt.__version__) < _OLDEST_TENSORRT:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is older than 10.3; run: pip install -U {PACKAGES[name]}"
        )
    return trt


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(int(part) for part in version.split(".")[:2])


@functools.cache
def message_log(trt: Any) -> Any:
    """A logger that prints nothing. Its `errors` and `warnings` list the latest of each."""

    class Log(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=_MESSAGES_KEPT)
            self.warnings: deque[str] = deque(maxlen=_MESSAGES_KEPT)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                kept = self.warnings if severity == trt.ILogger.WARNING else self.errors
                kept.append(" ".join(message.split()))

        def reason(self) -> str:
            """The first error since the last call; later ones tend to be its consequences."""
            first = self.errors[0][:400] if self.errors else "it gave no reason"
            self.errors.clear()
            return first

    return Log()
