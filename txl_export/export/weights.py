"""The one file of weights that all of a bundle's graphs share, in the chosen precision."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor

from txl_export.bundle.contract import Contract
from txl_export.errors import InputError
from txl_export.export.folding import Tensors
from txl_export.model.reference import quantization

_LAYER_MATRICES = ("project", "key", "value", "output", "expand", "contract")
_ALWAYS_FP32 = ("_norm_scale", "_norm_shift", "output_bias", "_gate_branch_bias")
_DENSE_ENDS = ("input_", "output_")  # fp32 too: they are small, and meet values of any size
_INLINE_BYTES = 256
_PAGE = 4096  # an aligned tensor can be mapped instead of read
_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.int8: ir.DataType.INT8,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A stored tensor. `dtype` and `shape` are what it stands for, before any quantization."""

    data: ir.TensorProtocol
    dtype: ir.DataType
    shape: tuple[int, ...]
    scales: ir.TensorProtocol | None = None


class WeightFile:
    """Writes each tensor as it comes, so that export never holds a second copy of the model."""

    def __init__(self, file: BinaryIO, contract: Contract) -> None:
        self._file, self._contract = file, contract
        self._stored: dict[tuple[object, ...], Weight] = {}

    def add(self, tensors: Tensors, prefix: str = "") -> dict[str, Weight]:
        return {name: self._convert(prefix, name, tensor) for name, tensor in tensors.items()}

    def add_tied(self, tensors: Tensors) -> dict[str, Weight]:
        """Views of the same memory are stored once."""
        weights = {}
        for name, tensor in tensors.items():
            view = (tensor.data_ptr(), tensor.shape, tensor.stride())
            if view not in self._stored:
                self._stored[view] = self._convert("", name, tensor)
            weights[name] = self._stored[view]
        return weights

    def _convert(self, prefix: str, name: str, tensor: Tensor) -> Weight:
        precision, shape, label = self._contract.precision, tuple(tensor.shape), prefix + name
        is_table = "_table_" in name and len(tensor) >= quantization.SMALLEST_QUANTIZED_TABLE
        if precision in ("int8", "int4") and (is_table or name in _LAYER_MATRICES):
            # Tables stay at 8 bits: each row is all that the model knows about a word.
            if precision == "int4" and not is_table:
                packed, scales = quantization.to_int4(tensor)
                rows = len(scales) * quantization.INT4_BLOCK
                data = self._write(label, packed, ir.DataType.INT4, (rows, shape[1]))
            else:
                integers, scales = quantization.to_int8(tensor, inputs_axis=1 if is_table else 0)
                data = self._write(label, integers)
            return Weight(data, _TYPES[tensor.dtype], shape, self._write(f"{label}_scales", scales))
        stays_wide = name.endswith(_ALWAYS_FP32) or name.startswith(_DENSE_ENDS)
        if tensor.is_floating_point() and not stays_wide:
            tensor = tensor.to(getattr(torch, self._contract.memory_dtype))
            if precision == "fp16" and not tensor.isfinite().all():
                raise InputError(
                    f"{label} has values beyond fp16's range; use --precision bf16 or fp32"
                )
        return Weight(self._write(label, tensor), _TYPES[tensor.dtype], shape)

    def _write(
        self,
        name: str,
        tensor: Tensor,
        dtype: ir.DataType | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> ir.TensorProtocol:
        raw = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        dtype, dims = dtype or _TYPES[tensor.dtype], ir.Shape(shape or tensor.shape)
        if (
            raw.nbytes <= _INLINE_BYTES
            and not tensor.is_floating_point()
            and tensor.element_size() > 1
        ):
            return ir.Tensor(tensor.numpy(), name=name)
        self._file.write(bytes(-self._file.tell() % (_PAGE if raw.nbytes >= _PAGE else 64)))
        offset = self._file.tell()
        self._file.write(raw.data)
        path = Path(self._file.name)
        return ir.ExternalTensor(
            path.name, offset, raw.nbytes, dtype, shape=dims, name=name, base_dir=path.parent
        )
