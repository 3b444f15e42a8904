"""Backends by name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class BackendOptions:
    threads: int
    engine: Path | None = None  # the engine's file or folder, for TensorRT
    checkpoint: str | os.PathLike[str] | None = None  # where the checkpoint is now, for eager
    memory_precision: str | None = None  # for the fused backend


def _eager(bundle: Bundle, options: BackendOptions, device: str) -> Backend:
    model = load_source(bundle, options.checkpoint).model()
    from txl_export.backends.eager import EagerBackend

    return EagerBackend(model, bundle.contract, options.threads, device)


def _tensorrt(bundle: Bundle, options: BackendOptions) -> Backend:
    from txl_export.tensorrt.backend import TensorRtBackend

    assert options.engine is not None
    return TensorRtBackend(bundle, options.engine)


def _whole_graph(name: str) -> Callable[[Bundle, BackendOptions], Backend]:
    return lambda bundle, options: WholeGraphBackend(bundle, name, options.threads)


def _fused_cuda(bundle: Bundle, options: BackendOptions) -> Backend:
    from txl_export.backends.cuda.backend import FusedCudaBackend

    return FusedCudaBackend(bundle)


BACKENDS: dict[str, Callable[[Bundle, BackendOptions], Backend]] = {
    "fused": lambda bundle, options: FusedBackend(
        bundle, options.threads, options.memory_precision
    ),
    "fused-cuda": _fused_cuda,
    "onnxruntime": lambda bundle, options: OrtBackend(bundle, options.threads),
    "onnxruntime-whole": _whole_graph("onnxruntime-whole"),
    "onnxruntime-cuda": _whole_graph("onnxruntime-cuda"),
    "onnxruntime-tensorrt": _whole_graph("onnxruntime-tensorrt"),
    "tensorrt": _tensorrt,
    "eager": lambda bundle, options: _eager(bundle, options, "cpu"),
    "eager-cuda": lambda bundle, options: _eager(bundle, options, "cuda"),
}


def check_backend_name(name: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"there is no backend {name!r}; choose from {', '.join(BACKENDS)}")
    return name


def default_backend(bundle: Bundle) -> str:
    """The fastest that runs this bundle on this machine's CPU."""
    has_graphs = files.BODY in bundle.manifest.files
    return "onnxruntime" if has_graphs and why_unavailable(bundle) else "fused"


def open_backend(
    bundle: Bundle,
    name: str | None = None,
    *,
    threads: int | None = None,
    engine: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory_precision: str | None = None,
) -> Backend:
    """The default is TensorRT if an engine is given, and `default_backend` otherwise."""
    if not name:
        name = "tensorrt" if engine else "fused" if memory_precision else default_backend(bundle)
    if check_backend_name(name) != "fused" and memory_precision:
        raise InputError(
            f"{name} keeps its memories in the bundle's precision; "
            "drop --memory-precision, or use --backend fused"
        )
    if (name == "tensorrt") != bool(engine):
        raise InputError("--engine and the tensorrt backend go together; give both or neither")
    threads = limits.check_range(
        "threads", default_threads() if threads is None else threads, 1, limits.MAX_THREADS
    )
    return BACKENDS[name](
        bundle,
        BackendOptions(threads, Path(engine) if engine else None, checkpoint, memory_precision),
    )
