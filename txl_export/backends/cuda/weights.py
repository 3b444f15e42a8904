"""A bundle's folded weights: where each lies in weights.bin, and their one copy on the device."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda.interface import Device, Span, storage_of
from txl_export.bundle import Bundle, files
from txl_export.errors import InputError
from txl_export.optional import require
from txl_export.tensorrt.manifest import StoredTensor

_DTYPES = {"FLOAT": "float32", "FLOAT16": "float16", "BFLOAT16": "bfloat16", "INT8": "int8"}
_TIED = re.compile(r"(?:embed|head)_(table|projection)_\d+(_scales)?")


def stored_tensors(bundle: Bundle) -> dict[str, StoredTensor]:
    """By `export.folding`'s names. Tied tensors have several names, and one offset."""
    ir = require("onnx_ir", "reading a bundle's graphs", "onnx onnx-ir")
    config = bundle.contract.config

    def listed_in(graph: str) -> dict[str, StoredTensor]:
        tensors = (
            value.const_value for value in ir.load(bundle.path(graph)).graph.initializers.values()
        )
        return {
            t.name: StoredTensor(_DTYPES[t.dtype.name], tuple(t.shape), t.offset)
            for t in tensors
            if isinstance(t, ir.ExternalTensor) and t.dtype.name in _DTYPES
        }

    # A graph knows a tied tensor only by the first of its names.
    stored = listed_in(files.MODEL)
    for i in range(len(config.clusters)):
        if shared := stored.get(f"embed_projection_{config.table_of(i)}"):
            stored[f"embed_projection_{i}"] = shared
        if bundle.contract.output == "log_probs":
            for name, tensor in listed_in(files.cluster(i)).items():
                if match := _TIED.fullmatch(name):
                    stored[f"head_{match[1]}_{i}{match[2] or ''}"] = tensor
    return stored


def mapped(bundle: Bundle) -> NDArray[np.uint8]:
    return np.memmap(bundle.path(files.WEIGHTS), np.uint8, "c")


def upload(
    device: Device, tensors: Mapping[str, StoredTensor], file: NDArray[Any]
) -> dict[str, Span]:
    spans: dict[StoredTensor, Span] = {}
    with device.turn():
        for tensor in dict.fromkeys(tensors.values()):
            n_bytes = math.prod(tensor.shape) * storage_of(tensor.dtype).itemsize
            if not 0 <= tensor.offset <= len(file) - n_bytes:
                raise InputError(f"a tensor lies outside {files.WEIGHTS}; export the bundle again")
            spans[tensor] = device.allocate(n_bytes)
            device.upload(spans[tensor], file[tensor.offset : tensor.offset + n_bytes])
        device.wait()
    return {name: spans[tensor] for name, tensor in tensors.items()}
