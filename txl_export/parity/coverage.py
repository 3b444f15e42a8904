"""Which backends can run a bundle here, and which of its files each one runs."""

from txl_export.bundle import Bundle

CHOOSES_MEMORY_PRECISION = {"fused", "fused-cuda"}


def cpu_backends(bundle: Bundle) -> list[str]:
    """ONNX Runtime first."""
    return ["onnxruntime"]
