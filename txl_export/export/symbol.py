"""Tensors of a graph under construction, with operators, so that the graph reads as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir

from txl_export.bundle.weights import Weight

if TYPE_CHECKING:
    from txl_export.export.builder import GraphBuilder

BOOL, FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64

Operand: TypeAlias = ir.Value | Weight
# A number takes the type of the symbol that it meets. A list is int64, as axes and shapes are.
Like: TypeAlias = "Symbol | float | Sequence[Symbol | int]"


@dataclass(frozen=True, eq=False)
class Symbol:
    graph: GraphBuilder
    operand: Operand
    dtype: ir.DataType  # for a quantized weight, the type that it stands for

    def op(
        self, op_type: str, *others: Like, dtype: ir.DataType | None = None, **attributes: Any
    ) -> Symbol:
        """A node with this as its first input. The result has the same type, unless one is given."""
        inputs = [self, *map(self.like, others)]
        dtype = dtype or self.dtype
        return Symbol(self.graph, self.graph.lower(op_type, inputs, dtype, attributes), dtype)

    def like(self, other: Like) -> Symbol:
        if isinstance(other, Symbol):
            return other
        if not isinstance(other, Sequence):
            return Symbol(self.graph, self.graph.constant(other, self.dtype.numpy()), self.dtype)
        if not any(isinstance(size, Symbol) for size in other):
            return Symbol(self.graph, self.graph.constant(other, np.int64), INT64)
        return concat([x if isinstance(x, Symbol) else self.like([x]) for x in other], axis=0)

    def to(self, dtype: ir.DataType) -> Symbol:
        return self if dtype == self.dtype else self.op("Cast", dtype=dtype, to=int(dtype))

    def size(self, axis: int) -> Symbol:
        """As a vector of one element, which is how it goes into a shape."""
        return self.op("Shape", dtype=INT64, start=axis, end=axis + 1)

    def arange(self) -> Symbol:
        """From 0 up to this scalar."""
        return self.like(0).op("Range", self, 1)

    def reshape(self, *shape: Symbol | int) -> Symbol:
        return self.op("Reshape", shape, allowzero=1)

    def transpose(self, *axes: int) -> Symbol:
        return self.op("Transpose", perm=list(axes))

    def unsqueeze(self, *axes: int) -> Symbol:
        return self.op("Unsqueeze", axes)

    def slice(self, axis: int, start: Symbol | int, stop: Symbol | int) -> Symbol:
        return self.op("Slice", [start], [stop], [axis], [1])

    def chunk(self, count: int, axis: int) -> list[Symbol]:
        node = self.graph.value(self.op("Split", axis=axis, num_outputs=count).operand).producer()
        assert node is not None
        return [Symbol(self.graph, value, self.dtype) for value in node.outputs]

    def __add__(self, other: Like) -> Symbol:
        return self.op("Add", other)

    def __sub__(self, other: Like) -> Symbol:
        return self.op("Sub", other)

    def __mul__(self, other: Like) -> Symbol:
        return self.op("Mul", other)

    def __mod__(self, other: Like) -> Symbol:
        return self.op("Mod", other, fmod=0)

    def __matmul__(self, other: Symbol) -> Symbol:
        return self.op("MatMul", other)

    def __and__(self, other: Symbol) -> Symbol:
        return self.op("And", other)

    def __or__(self, other: Symbol) -> Symbol:
        return self.op("Or", other)

    def equals(self, other: Like) -> Symbol:
        return self.op("Equal", other, dtype=BOOL)

    def __lt__(self, other: Like) -> Symbol:
        return self.op("Less", other, dtype=BOOL)

    def __le__(self, other: Like) -> Symbol:
        return self.op("LessOrEqual", other, dtype=BOOL)

    def __ge__(self, other: Like) -> Symbol:
        return self.op("GreaterOrEqual", other, dtype=BOOL)


Symbols: TypeAlias = dict[str, Symbol]


def where(condition: Symbol, chosen: Symbol, otherwise: Like) -> Symbol:
    return condition.op("Where", chosen, chosen.like(otherwise), dtype=chosen.dtype)


def concat(parts: Sequence[Symbol], axis: int) -> Symbol:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]
