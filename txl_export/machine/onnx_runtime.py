"""Imports ONNX Runtime: quiet, without telemetry, and able to find NVIDIA's libraries."""

import contextlib
import importlib
import io
import mmap
import os
import sys
import threading
from typing import Any

from txl_export.errors import InputError
from txl_export.optional import require

GPU_PRECISIONS = ("fp32", "fp16")  # its GPU providers leave parts of the others on the CPU
FATAL_ONLY = 4  # its errors reach us as exceptions too
# glibc reserves a heap for each thread, up to eight for each core.
_HEAP_BYTES, _HEAPS_PER_CORE = 64 * 2**20, 8
_USUAL_STACK_BYTES = 8 * 2**20


def load_onnxruntime(*, gpu: bool = False) -> Any:
    # It has to be set before the library starts. A user's own setting wins.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = require("onnxruntime", "running a bundle")
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    if gpu:  # CUDA, cuDNN and TensorRT from wheels lie where the loader doesn't look
        with contextlib.redirect_stdout(io.StringIO()):  # it prints a line for each absent one
            onnxruntime.preload_dlls()
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")
    return onnxruntime


def check_threads(count: int) -> None:
    """Refuses a count, this thread included, that `ulimit` or a container wouldn't allow."""
    if count < 2 or sys.platform != "linux":
        return
    import resource

    done = threading.Event()
    threads = [threading.Thread(target=done.wait, daemon=True) for _ in range(count - 1)]
    try:
        # Python's own threads can hang when they start with no memory left, so this comes first.
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK_BYTES)
            heaps = min(count - 1, _HEAPS_PER_CORE * (os.cpu_count() or 1)) * _HEAP_BYTES
            mmap.mmap(-1, (count - 1) * stack + heaps, mmap.MAP_PRIVATE, prot=0).close()
        for thread in threads:
            thread.start()
    except (OSError, RuntimeError, MemoryError):
        remedy = "give a lower --threads, or raise the limits (see: ulimit -a)"
        raise InputError(f"this process has no room for {count} threads; {remedy}") from None
    finally:
        done.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
