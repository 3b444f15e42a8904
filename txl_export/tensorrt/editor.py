"""Small edits to a bundle's ONNX graph, on its way to the builder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

from txl_export.bundle.contract import TensorSpec

TYPES = {
    "float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16,
    "int8": ir.DataType.INT8, "int64": ir.DataType.INT64,
}  # fmt: skip


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.values = ir.convenience.create_value_mapping(model.graph)  # as it was at first
        self._numbers = itertools.count()

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """An operand that isn't a value becomes a constant. Whole numbers are int64."""
        inputs = [x if isinstance(x, ir.Value) else self.constant(x) for x in operands]
        node = ir.node(op_type, inputs, attributes, name=f"engine/{op_type}_{next(self._numbers)}")
        node.outputs[0].name = f"{node.name}:0"
        self.graph.append(node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.op("Cast", value, to=int(TYPES[dtype]))

    def constant(self, values: Any) -> ir.Value:
        name = f"engine/constant_{next(self._numbers)}"
        value = ir.val(name, const_value=ir.Tensor(np.array(values, order="C"), name=name))
        self.graph.register_initializer(value)
        return value

    def size(self, axis: int) -> ir.Value:
        """The step's batch or length, as a scalar."""
        return self.op("Gather", self.op("Shape", self.graph.inputs[0]), axis)

    def input(self, spec: TensorSpec) -> ir.Value:
        self.graph.inputs.append(declare(ir.Value(), spec))
        return self.graph.inputs[-1]

    def set_outputs(self, outputs: Iterable[tuple[ir.Value, TensorSpec]]) -> None:
        self.graph.outputs.clear()
        self.graph.outputs.extend(declare(value, spec) for value, spec in outputs)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """The new value takes the old one's uses and its name."""
        name, old.name = old.name, f"{old.name}_replaced_{next(self._numbers)}"
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def tidy(self) -> None:
        TopologicalSortPass()(self.model)
        RemoveUnusedNodesPass()(self.model)


def declare(value: ir.Value, spec: TensorSpec) -> ir.Value:
    value.name, value.shape = spec.name, ir.Shape(spec.shape)
    value.type = ir.TensorType(TYPES[spec.dtype])
    return value


def inputs_of(value: ir.Value) -> list[ir.Value]:
    """The operands of the node that makes a value."""
    node = value.producer()
    return [] if node is None else [x for x in node.inputs if x is not None]


def made_by(value: ir.Value, op_type: str) -> bool:
    return (node := value.producer()) is not None and node.op_type == op_type


def array_of(initializer: ir.Value) -> Any:
    assert initializer.const_value is not None
    return initializer.const_value.numpy()
