"""How operations are written for any runtime, and for ONNX Runtime on a CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from txl_export.bundle.weights import Weight
from txl_export.export.builder import GraphBuilder
from txl_export.export.symbol import FLOAT, Operand, Symbol
from txl_export.model.config import INT4_BLOCK

_ORT_DOMAIN = "com.microsoft"
_BFLOAT16 = ir.DataType.BFLOAT16
_MOVES_DATA = {"Cast", "Concat", "Gather", "Reshape", "ScatterND", "Shape", "Split", "Transpose"}


class PortableBuilder(GraphBuilder):
    """Quantized weights go through DequantizeLinear, which TensorRT and ONNX Runtime both fuse."""

    _dequantizes = False

    def lower(
        self, op_type: str, inputs: Sequence[Symbol], dtype: ir.DataType, attributes: dict[str, Any]
    ) -> ir.Value:
        operands = [x.operand for x in inputs]
        if op_type == "Relu" and self._dequantizes:
            # ONNX Runtime would fuse Relu with the product, and then dequantize on every step.
            return self.op("Max", *operands, self.constant(0, np.float32))
        quantized = [x for x in operands if isinstance(x, Weight) and x.scales is not None]
        if not quantized:
            return super().lower(op_type, inputs, dtype, attributes)
        (weight,) = quantized
        first, *others = (self.value(x) for x in operands if x is not weight)
        if op_type == "Gather":
            return self.look_up(weight, first)
        assert op_type in ("MatMul", "Gemm"), op_type
        product = self.product(first, weight, transposed=bool(attributes.get("transB")))
        return self.op("Add", product, *others) if others else product

    def look_up(self, table: Weight, ids: ir.Value) -> ir.Value:
        return self.op(
            "Gather", self.op("DequantizeLinear", table, self.scales(table), axis=0), ids, axis=0
        )

    def product(self, rows: ir.Value, weight: Weight, transposed: bool) -> ir.Value:
        scales, self._dequantizes = self.scales(weight), True
        if transposed:
            return self.op(
                "Gemm", rows, self.op("DequantizeLinear", weight, scales, axis=0), transB=1
            )
        if not weight.is_int4:
            return self.op("MatMul", rows, self.op("DequantizeLinear", weight, scales, axis=1))
        if padding := -weight.shape[0] % INT4_BLOCK:
            rows = self.op("Pad", rows, self.constant([0, 0, 0, padding], np.int64))
        matrix = self.op("DequantizeLinear", weight, scales, axis=0, block_size=INT4_BLOCK)
        return self.op("MatMul", rows, matrix)

    def scales(self, weight: Weight) -> ir.Value:
        assert weight.scales is not None
        return self.stored(weight.scales)


class CpuBuilder(PortableBuilder):
    """Integer products, fused attention, and fp32 arithmetic on bf16 values, which has no kernels."""

    def lower(
        self, op_type: str, inputs: Sequence[Symbol], dtype: ir.DataType, attributes: dict[str, Any]
    ) -> ir.Value:
        if dtype != _BFLOAT16 or op_type in _MOVES_DATA:
            return super().lower(op_type, inputs, dtype, attributes)
        widened = [x.to(FLOAT) if x.dtype == _BFLOAT16 else x for x in inputs]
        return self.op("Cast", super().lower(op_type, widened, FLOAT, attributes), to=int(dtype))

    def look_up(self, table: Weight, ids: ir.Value) -> ir.Value:
        rows = self.op("Cast", self.op("Gather", table, ids, axis=0), to=int(FLOAT))
        scales = self.op("Gather", self.scales(table), ids, axis=0)
        return self.op("Mul", rows, self.op("Unsqueeze", scales, self.constant([-1], np.int64)))

    def product(self, rows: ir.Value, weight: Weight, transposed: bool) -> ir.Value:
        if weight.is_int4:
            return super().product(rows, weight, transposed)
        # Each token has its own scale. ONNX Runtime's dynamic quantization has one per tensor,
        # which would make a stream depend on its neighbours and on its own later tokens.
        signed = (source := rows.producer()) is None or source.op_type != "Relu"
        levels, zero = (127, 128) if signed else (255, 0)
        last_axis, unit = self.constant([-1], np.int64), self.constant(1 / levels, np.float32)
        peak = self.op("ReduceMax", self.op("Abs", rows) if signed else rows, last_axis)
        zero_point = self.constant(zero, np.uint8)
        # A row of zeros gets arbitrary integers here, and its peak of 0 then cancels them.
        integers = self.op("QuantizeLinear", self.op("Div", rows, peak), unit, zero_point)
        matrix = self.op("Transpose", weight, perm=[1, 0]) if transposed else weight
        scales = self.op("Mul", self.scales(weight), unit)
        return self._ort_op("MatMulIntegerToFloat", integers, matrix, peak, scales, zero_point)

    def fused_attention(
        self, query: Symbol, keys: Symbol, values: Symbol, position_scores: Symbol, heads: int
    ) -> Symbol | None:
        """It reads the rings where they lie, but only in fp32."""
        if query.dtype != FLOAT:
            return None
        flat = query.op("Reshape", [0, 0, -1])
        operands = flat.operand, keys.operand, values.operand, None, None, position_scores.operand
        attended = self._ort_op("MultiHeadAttention", *operands, num_heads=heads, scale=1.0)
        return Symbol(self, attended, FLOAT)

    def _ort_op(self, op_type: str, *operands: Operand | None, **attributes: Any) -> ir.Value:
        return self.op(op_type, *operands, domain=_ORT_DOMAIN, **attributes)
