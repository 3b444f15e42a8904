"""Which backends can run a bundle here, and which of its files each one runs."""

from txl_export.backends import Backend
from txl_export.backends.cpu.backend import why_unavailable
from txl_export.bundle import Bundle, files
from txl_export.optional import installed

# The file that each backend starts from. The others run an engine, or weights of their own making.
_ENTRIES = {
    "fused": files.FUSED,
    "onnxruntime": files.BODY,
    "onnxruntime-whole": files.MODEL,
    "onnxruntime-cuda": files.MODEL,
    "onnxruntime-tensorrt": files.MODEL,
}


def cpu_backends(bundle: Bundle) -> dict[str, str]:
    """Returns each that can run here with its first file, starting with the default one."""
    graphs = files.BODY in bundle.manifest.files and installed("onnxruntime")
    usable = {
        "fused": why_unavailable(bundle) is None,
        "onnxruntime": graphs,
        "onnxruntime-whole": graphs and bundle.contract.precision != "bf16",
    }
    return {name: _ENTRIES[name] for name, can_run in usable.items() if can_run}


def files_run_by(bundle: Bundle, backend: Backend) -> list[str]:
    entry = _ENTRIES.get(backend.name)
    if entry is None or entry == files.FUSED:
        return [entry] if entry else []
    in_parts = entry != files.MODEL and bundle.contract.output == "log_probs"
    heads = map(files.cluster, range(len(bundle.contract.config.clusters) * in_parts))
    return [entry, *heads, files.WEIGHTS]
