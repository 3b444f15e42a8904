"""Running TensorRT engines, and the forms in which TensorRT calls our attention kernel."""

from pathlib import Path

from txl_export.backends.backend import Backend
from txl_export.bundle import Bundle


def open_engine(bundle: Bundle, path: Path) -> Backend:
    from txl_export.backends.tensorrt.whole import TensorRtBackend

    return TensorRtBackend(bundle, path)
