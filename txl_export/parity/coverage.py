"""Which backends can run a bundle here, and which of its files each one runs."""

from txl_export.backends import Backend
from txl_export.backends.cpu import obstacle
from txl_export.bundle import Bundle, files
from txl_export.optional import installed

# The file that each backend starts from. The others run an engine, or weights of their own making.
_ENTRIES = {
    "onnxruntime": files.BODY,
    "onnxruntime-whole": files.MODEL,
    "onnxruntime-cuda": files.GPU_BODY,
    "fused": files.FUSED,
}


def cpu_backends(bundle: Bundle) -> list[str]:
    """ONNX Runtime first. If neither can run, opening it says what to install."""
    usable = {"onnxruntime": installed("onnxruntime"), "fused": obstacle(bundle) is None}
    return [name for name, can_run in usable.items() if can_run] or ["onnxruntime"]


def files_run_by(bundle: Bundle, backend: Backend) -> list[str]:
    entry = _ENTRIES.get(backend.name)
    if entry is None or entry == files.FUSED:
        return [entry] if entry else []
    in_parts = entry != files.MODEL and bundle.contract.output == "log_probs"
    heads = map(files.cluster, range(len(bundle.contract.config.clusters) * in_parts))
    return [entry, *heads, files.WEIGHTS]


def other_backends_note(bundle: Bundle, backend: Backend) -> str | None:
    """A pass says nothing of weights that it didn't read."""
    if files.FUSED in bundle.manifest.files and backend.name != "fused":
        return f"{files.FUSED} has its own copy of the weights, and wasn't run; --backend fused checks it."
    return None
