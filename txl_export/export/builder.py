"""Builds an ONNX graph from copies of a traced template's parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from txl_export.bundle.contract import TensorSpec
from txl_export.export.weights import Weight

Operand = ir.Value | Weight

_TYPES = {
    "float32": ir.DataType.FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "int64": ir.DataType.INT64,
}


class GraphBuilder:
    """Equal nodes and constants are made once, so what all layers share is computed once."""

    def __init__(self, template: ir.Graph, opset: int) -> None:
        self._parts = {value.name: value for value in template.outputs}
        self._opset = opset
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="transformer_xl")
        self._made: dict[object, ir.Value] = {}
        self._scope = ""

    def input(self, spec: TensorSpec) -> ir.Value:
        value = _declare(ir.Value(), spec)
        self._graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, spec: TensorSpec) -> None:
        self._graph.outputs.append(_declare(value, spec))

    def part(self, name: str, operands: Mapping[str, Operand], scope: str = "") -> ir.Value:
        """Copy all that the template's output `out_<name>` depends on.

        `operands` stand in for the template's values of those names.
        """
        self._scope = scope
        copies: dict[ir.Value, Operand] = {}

        def copy(value: ir.Value) -> Operand:
            if value not in copies:
                # The exporter names inner values after their operators, which a weight's name may match.
                if value.name in operands and (value.is_graph_input() or value.is_graph_output()):
                    copies[value] = operands[str(value.name)]
                elif (node := value.producer()) is not None:
                    made = self.translate(
                        node, [None if x is None else copy(x) for x in node.inputs]
                    ).producer()
                    assert made is not None
                    copies.update(zip(node.outputs, made.outputs, strict=True))
                else:
                    assert value.const_value is not None, value
                    copies[value] = self.constant(value.const_value.numpy())
            return copies[value]

        return self.value(copy(self._parts[f"out_{name}"]))

    def translate(self, node: ir.Node, inputs: Sequence[Operand | None]) -> ir.Value:
        """The copy of one template node. Subclasses give some nodes another form."""
        return self.op(
            node.op_type, *inputs, **{name: a.value for name, a in node.attributes.items()}
        )

    def op(
        self, op_type: str, *operands: Operand | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        inputs = tuple(None if operand is None else self.value(operand) for operand in operands)
        key = (op_type, inputs, repr(sorted(attributes.items())))
        if key not in self._made:
            name = f"{self._scope}{op_type}_{len(self._graph)}"
            node = ir.node(
                op_type,
                inputs,
                attributes,
                domain=domain,
                name=name,
                num_outputs=attributes.get("num_outputs", 1),
            )
            for index, output in enumerate(node.outputs):
                output.name = f"{name}:{index}"
            self._graph.append(node)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def value(self, operand: Operand) -> ir.Value:
        return self.initializer(operand.data) if isinstance(operand, Weight) else operand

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
        return ir.Model(self._graph, ir_version=ir_version, producer_name="txl-export")


def _declare(value: ir.Value, spec: TensorSpec) -> ir.Value:
    value.name, value.shape = spec.name, ir.Shape(spec.shape)
    value.type = ir.TensorType(_TYPES[spec.dtype])
    return value
