"""Backends by name."""

from pathlib import Path

from txl_export import limits
from txl_export.backends.backend import Backend
from txl_export.backends.cpu.backend import FusedBackend, why_unavailable
from txl_export.backends.ort.cpu import OrtBackend
from txl_export.backends.ort.whole import WholeGraphBackend
from txl_export.backends.source import load_source
from txl_export.bundle import Bundle, files
from txl_export.errors import InputError
from txl_export.machine.cores import default_threads
from txl_export.storage import Location

_ON_A_GPU = ("fused-cuda", "onnxruntime-cuda", "onnxruntime-tensorrt", "tensorrt", "eager-cuda")
BACKENDS = ("fused", "onnxruntime", "onnxruntime-whole", "eager", *_ON_A_GPU)


def default_backend(bundle: Bundle) -> str:
    """Returns the fastest that runs this bundle on this machine's CPU."""
    has_graphs = files.BODY in bundle.manifest.files
    return "onnxruntime" if has_graphs and why_unavailable(bundle) else "fused"


def open_backend(
    bundle: Bundle,
    name: str | None = None,
    *,
    threads: int | None = None,
    engine: Location | None = None,
    checkpoint: Location | None = None,
    memory_precision: str | None = None,
) -> Backend:
    """The default is TensorRT if an engine is given, and `default_backend` otherwise."""
    if not name:
        name = "tensorrt" if engine else "fused" if memory_precision else default_backend(bundle)
    limits.check_choice("the backend", name, BACKENDS)
    if name != "fused" and memory_precision:
        raise InputError("--memory-precision is the fused backend's; give --backend fused")
    if (name == "tensorrt") != bool(engine):
        raise InputError("--engine and the tensorrt backend go together; give both or neither")
    threads = default_threads() if threads is None else threads
    limits.check_range("threads", threads, 1, limits.MAX_THREADS)
    if engine:
        from txl_export.tensorrt.backend import TensorRtBackend

        return TensorRtBackend(bundle, Path(engine))
    if name == "fused-cuda":
        from txl_export.backends.cuda.backend import FusedCudaBackend

        return FusedCudaBackend(bundle)
    if name.startswith("eager"):
        model = load_source(bundle, checkpoint).model()
        from txl_export.backends.eager import EagerBackend

        return EagerBackend(model, bundle.contract, threads, "cpu" if name == "eager" else "cuda")
    if name == "fused":
        return FusedBackend(bundle, threads, memory_precision)
    if name == "onnxruntime":
        return OrtBackend(bundle, threads)
    return WholeGraphBackend(bundle, name, threads)
