"""The element types that bundles hold, as NumPy, ONNX and safetensors each know them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from txl_export.optional import require


@dataclass(frozen=True)
class DType:
    name: str  # NumPy's and PyTorch's
    itemsize: int
    onnx: int
    safetensors: str

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            return np.dtype(require("ml_dtypes", "bf16").bfloat16)
        return np.dtype(self.name)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float32", 4, 1, "F32"),
        DType("float16", 2, 10, "F16"),
        DType("bfloat16", 2, 16, "BF16"),
        DType("int8", 1, 3, "I8"),
        DType("uint8", 1, 2, "U8"),
        DType("int32", 4, 6, "I32"),
        DType("int64", 8, 7, "I64"),
    )
}
