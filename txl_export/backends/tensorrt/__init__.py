"""Running TensorRT engines, and the forms in which TensorRT calls our attention kernel."""

from pathlib import Path

from txl_export.backends.backend import Backend
from txl_export.bundle import Bundle


def open_engine(bundle: Bundle, path: Path, *, whole: bool = False) -> Backend:
    """It runs the folder's body engine if it has one, unless `whole` asks for model.engine."""
    from txl_export.backends.tensorrt.backend import TensorRtBackend

    return TensorRtBackend(bundle, path, whole=whole)
