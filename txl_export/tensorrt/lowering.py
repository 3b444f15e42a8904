"""How operations are written so that TensorRT runs them well, and stores each weight once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from txl_export.backends.cuda.attention import Program
from txl_export.bundle.operator import NAME, NAMESPACE, VERSION, AttentionSpec
from txl_export.bundle.tensorfile import TensorEntry
from txl_export.bundle.weights import Weight
from txl_export.export.builder import onnx_type
from txl_export.export.lowering import PortableBuilder
from txl_export.export.symbol import FLOAT, Symbol, Symbols
from txl_export.model.config import INT4_BLOCK

_HALF = ir.DataType.FLOAT16
_MULTIPLE = 16  # at other sizes, TensorRT may dequantize a whole matrix before each product
_LARGEST_INLINE = 2**29  # a changed tensor travels in the graph, which protobuf limits to 2 GiB


def plugin_attributes(spec: AttentionSpec, sm: int, in_place: bool) -> dict[str, Any]:
    """Returns those of a node that is our plugin, which carries its kernels for a chip."""
    program = ir.tensor(np.frombuffer(Program.compile(spec, sm).pack(), np.int8))
    names = {"plugin_namespace": NAMESPACE, "plugin_version": VERSION}
    return {**names, "program": program, "in_place": int(in_place)}


class TensorRtBuilder(PortableBuilder):
    """A quantized model's products are in fp16, as an fp16 model's are. All else stays in fp32."""

    def __init__(self, is_quantized: bool) -> None:
        super().__init__(21 if is_quantized else 18)  # DequantizeLinear gives fp16 from 19 on
        self._is_quantized, self._logit_products = is_quantized, 0
        self.tables: dict[Weight, Symbol] = {}  # those that are inputs, padded, and not stored

    def plugin(self, spec: AttentionSpec, operands: Symbols, sm: int, in_place: bool) -> Symbols:
        """Adds the attention operator as our plugin, and returns its outputs."""
        inputs = [operands[name].to(onnx_type(dtype)) for name, dtype in spec.inputs.items()]
        values = [self.value(each.operand) for each in inputs]
        attributes = plugin_attributes(spec, sm, in_place)
        outputs = self.node(NAME, values, attributes, NAMESPACE, len(spec.outputs))
        symbols = (Symbol(self, value, onnx_type(spec.dtype)) for value in outputs)
        return dict(zip(spec.outputs, symbols, strict=True))

    def lower(
        self, op_type: str, inputs: Sequence[Symbol], dtype: ir.DataType, attributes: dict[str, Any]
    ) -> ir.Value:
        weight = next((x.operand for x in inputs if isinstance(x.operand, Weight)), None)
        if op_type == "LogSoftmax":  # TensorRT's is log(softmax), which is -inf below -90 nats
            shifted = inputs[0] - inputs[0].op("ReduceMax", [-1])
            result = shifted - shifted.op("Exp").op("ReduceSum", [-1]).op("Log")
        elif op_type == "Gather" and weight in self.tables:
            result = self._rows_of(weight, inputs[1])
        elif op_type == "Gemm" and weight and not weight.scales:
            result = self._logits(*inputs)
        elif op_type == "MatMul" and dtype == FLOAT and self._is_quantized and _is_narrowed(weight):
            result = inputs[0].to(_HALF) @ inputs[1].to(_HALF)
        elif op_type == "Relu":  # in place of the form that suits ONNX Runtime
            return self.op(op_type, inputs[0].operand)
        else:
            return super().lower(op_type, inputs, dtype, attributes)
        return self.value(result.to(dtype).operand)

    def stored(self, entry: TensorEntry) -> ir.Value:
        """TensorRT would make a second copy of a 16-bit table to give it an even number of rows."""
        is_table = "_table" in entry.name and entry.dtype.endswith("float16")
        if not (is_table and entry.shape[0] % 2 and entry.n_bytes < _LARGEST_INLINE):
            return super().stored(entry)
        return self._changed(entry, np.pad(entry.read(), [(0, 1), (0, 0)], "edge"))

    def product(self, rows: ir.Value, weight: Weight, transposed: bool) -> ir.Value:
        assert weight.scales is not None
        inputs, outputs = weight.shape[::-1] if transposed else weight.shape
        more_inputs = -inputs % (INT4_BLOCK if weight.is_int4 else _MULTIPLE)
        more_outputs, integers = -outputs % _MULTIPLE, self.stored(weight.data)
        if transposed or more_outputs or (more_inputs and not weight.is_int4):
            values = np.asarray(integers.const_value)
            values = values.T if transposed else values
            padded = np.zeros((inputs + more_inputs, outputs + more_outputs), values.dtype)
            padded[: len(values), :outputs] = values
            integers = self._changed(weight.data, padded)
        scales = weight.scales.read()
        scales = np.pad(scales, [(0, 0)] * (scales.ndim - 1) + [(0, more_outputs)])
        # TensorRT refuses a scale of 0, to which a row of zeros' would round.
        scales = np.maximum(scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal)
        layout: Any = {"axis": 0, "block_size": INT4_BLOCK} if weight.is_int4 else {"axis": 1}
        matrix = self.op("DequantizeLinear", integers, self.constant(scales), **layout)

        x = Symbol(self, rows, FLOAT).to(_HALF)
        x = x.op("Pad", [0, 0, 0, more_inputs]) if more_inputs else x
        y = x @ Symbol(self, matrix, _HALF)
        return self.value((y.slice(1, 0, outputs) if more_outputs else y).to(FLOAT).operand)

    def _changed(self, entry: TensorEntry, values: Any) -> ir.Value:
        return self.initializer(ir.Tensor(values, name=f"{entry.name}_padded"))

    def _rows_of(self, table: Weight, ids: Symbol) -> Symbol:
        rows = self.tables[table].op("Gather", ids, axis=0).slice(2, 0, table.shape[1])
        if table.scales is None:
            return rows
        scales = Symbol(self, self.scales(table), FLOAT).op("Gather", ids, axis=0)
        return rows.to(FLOAT) * scales.unsqueeze(-1)

    def _logits(self, rows: Symbol, table: Symbol, bias: Symbol) -> Symbol:
        """TensorRT would join products of the same rows, and copy their tables to do so.

        So each product gets rows of its own, through a Max that changes no value.
        """
        assert isinstance(table.operand, Weight)
        self._logit_products += 1
        floor = (2.0**15 if rows.dtype == _HALF else 2.0**100) * (self._logit_products / 128 - 2)
        product = self.op("Gemm", rows.op("Max", floor).operand, table.operand, transB=1)
        logits = Symbol(self, product, rows.dtype).slice(1, 0, table.operand.shape[0])
        return logits.to(FLOAT) + bias.to(FLOAT)


def _is_narrowed(weight: Weight | None) -> bool:
    """Attention's products are. Of the others, those that weren't quantized stay in fp32."""
    return weight is None or weight.data.name.endswith("/positions")
