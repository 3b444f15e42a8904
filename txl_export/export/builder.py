"""Builds an ONNX graph node by node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from txl_export.bundle.contract import TensorSpec
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.tensorfile import TensorEntry
from txl_export.bundle.weights import Weight
from txl_export.export.symbol import Operand, Symbol, Symbols
from txl_export.model.config import INT4_BLOCK


def onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType(DTYPES[dtype].onnx)


class GraphBuilder:
    """Equal nodes and constants are made once, so what all layers share is computed once."""

    def __init__(self, opset: int) -> None:
        self.scope = ""  # starts the names of new nodes
        self._opset = opset
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="transformer_xl")
        self._made: dict[object, ir.Value] = {}

    def input(self, spec: TensorSpec) -> Symbol:
        value = _declare(ir.Value(), spec)
        self._graph.inputs.append(value)
        return Symbol(self, value, onnx_type(spec.dtype))

    def output(self, symbol: Symbol, spec: TensorSpec) -> None:
        self._graph.outputs.append(_declare(self.value(symbol.operand), spec))

    def weights(self, stored: Mapping[str, Weight]) -> Symbols:
        """Only those that a node uses become part of the graph."""
        return {
            name: Symbol(self, weight, onnx_type(weight.dtype)) for name, weight in stored.items()
        }

    def lower(
        self, op_type: str, inputs: Sequence[Symbol], dtype: ir.DataType, attributes: dict[str, Any]
    ) -> ir.Value:
        """The result of one operation, which has `dtype`. Subclasses give some another form."""
        return self.op(op_type, *(x.operand for x in inputs), **attributes)

    def fused_attention(
        self, query: Symbol, keys: Symbol, values: Symbol, position_scores: Symbol, heads: int
    ) -> Symbol | None:
        """Attention over rings as one node, where the runtime has one."""
        return None

    def op(
        self, op_type: str, *operands: Operand | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        inputs = tuple(None if operand is None else self.value(operand) for operand in operands)
        key = (op_type, inputs, repr(sorted(attributes.items())))
        if key not in self._made:
            count = attributes.get("num_outputs", 1)
            self._made[key] = self.node(op_type, inputs, attributes, domain, count)[0]
        return self._made[key]

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        domain: str,
        n_outputs: int,
    ) -> Sequence[ir.Value]:
        """Adds a node, and returns its outputs."""
        name = f"{self.scope}{op_type}_{len(self._graph)}"
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, num_outputs=n_outputs)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.append(node)
        return node.outputs

    def value(self, operand: Operand) -> ir.Value:
        return self.stored(operand.data) if isinstance(operand, Weight) else operand

    def stored(self, entry: TensorEntry) -> ir.Value:
        """Returns a tensor that stays in the bundle's weights.bin."""
        dtype, shape, path = onnx_type(entry.dtype), entry.shape, entry.path
        if entry.dtype == "uint8":
            dtype, shape = ir.DataType.INT4, (shape[0] * INT4_BLOCK, 2 * shape[1] // INT4_BLOCK)
        place = path.name, entry.offset, entry.n_bytes
        return self.initializer(
            ir.ExternalTensor(
                *place, dtype, shape=ir.Shape(shape), name=entry.name, base_dir=path.parent
            )
        )

    def literal(self, values: Any, dtype: ir.DataType = ir.DataType.INT64) -> Symbol:
        return Symbol(self, self.constant(values, dtype.numpy()), dtype)

    def constant(self, values: Any, dtype: Any = None) -> ir.Value:
        array = np.asarray(values, dtype)
        key = (str(array.dtype), array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.initializer(ir.tensor(array, name=f"constant_{len(self._made)}"))
        return self._made[key]

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = str(tensor.name)
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.Value(name=name, const_value=tensor))
        return self._graph.initializers[name]

    def model(self) -> ir.Model:
        ir_version = 8 if self._opset <= 18 else 10
        model = ir.Model(self._graph, ir_version=ir_version, producer_name="txl-export")
        return RemoveUnusedNodesPass()(model).model

    def serialized(self) -> bytes:
        return ir.to_proto(self.model()).SerializeToString()


def _declare(value: ir.Value, spec: TensorSpec) -> ir.Value:
    value.name, value.shape = spec.name, ir.Shape(spec.shape)
    value.type = ir.TensorType(onnx_type(spec.dtype))
    return value
