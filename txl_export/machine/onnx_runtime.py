"""Imports ONNX Runtime: quiet, without telemetry, and able to find NVIDIA's libraries."""

import contextlib
import importlib
import io
import os
from typing import Any

from txl_export.optional import require

GPU_PRECISIONS = ("fp32", "fp16")  # its GPU providers leave parts of the others on the CPU
FATAL_ONLY = 4  # its errors reach us as exceptions too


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
