"""`txl::RelativeAttention` without rings, as an ONNX function of standard operators.

It takes the queries a block at a time, and multiplies each block by only the distances that it
needs, so its memory grows in proportion to the length. Arithmetic is in fp32, as the kernel's is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx_ir as ir

from txl_export.bundle.operator import FOLLOWS_LENGTH, NAME, NAMESPACE, UNLIMITED, AttentionSpec
from txl_export.export.builder import GraphBuilder
from txl_export.export.symbol import BOOL, FLOAT, INT64, Symbol, Symbols, concat, where

_BLOCK = 384  # queries: fewer repack the keys more often, and more multiply by unused distances
_PARTS = 4  # of a head's block, each of which is shifted and normalised while it is in the cache
_FEW_SCORES = 2**17  # a head's block with fewer stays in the cache anyway
_MASKED = -1e30


class NodeBuilder(GraphBuilder):
    """Adds to a graph that exists already. Constants are nodes, since a function has no weights."""

    def __init__(self, graph: ir.Graph, opset: int, scope: str) -> None:
        super().__init__(opset)
        self._graph, self.scope = graph, scope

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        return self.node("Constant", [], {"value": tensor}, "", 1)[0]

    def argument(self, name: str, dtype: ir.DataType) -> Symbol:
        self._graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(dtype)))
        return Symbol(self, value, dtype)

    def result(self, symbol: Symbol) -> None:
        value = self.op("Identity", symbol.operand)
        value.type = ir.TensorType(symbol.dtype)
        self._graph.outputs.append(value)

    def reduce_max(self, x: Symbol) -> Symbol:
        """Returns the largest along the last axis, which stays."""
        return x.op("ReduceMax", [-1]) if self._opset >= 18 else x.op("ReduceMax", axes=[-1])


def portable_attention(model: ir.Model, spec: AttentionSpec, inputs: Symbols) -> Symbol:
    """Returns the operator's output, and gives the model its body if it lacks it."""
    graph, opset = inputs["query"].graph, model.opset_imports[""]
    attributes = {k: int(v) if isinstance(v, bool) else v for k, v in asdict(spec).items()}
    operands = [graph.value(inputs[name].operand) for name in spec.inputs]
    (attended,) = graph.node(NAME, operands, attributes, NAMESPACE, 1)
    ours = [function for function in model.functions.values() if function.domain == NAMESPACE]
    function = next((each for each in ours if each.doc_string == repr(spec)), None)
    if function is None:
        function = _function(spec, opset, attributes, overload=str(len(ours) or ""))
        model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, 10 if function.overload else 8)
    node = attended.producer()
    assert node is not None
    node.overload = function.overload
    return Symbol(graph, attended, inputs["query"].dtype)


def _function(
    spec: AttentionSpec, opset: int, attributes: Mapping[str, Any], overload: str
) -> ir.Function:
    """The body has the attributes' values built in."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, doc_string=repr(spec))
    builder = NodeBuilder(graph, opset, "")
    given = {
        name: builder.argument(name, ir.DataType.from_numpy(np.dtype(dtype)))
        for name, dtype in spec.inputs.items()
    }
    builder.result(_Body(spec, given, opset).attended().to(given["query"].dtype))
    names = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    return ir.Function(NAMESPACE, NAME, overload, graph=graph, attributes=names)


def _middle(x: Symbol, sizes: Symbol) -> Symbol:
    """Slices the last axis. ONNX Runtime runs a Split on all its threads, and a Slice on one."""
    inputs = [x.graph.value(each.operand) for each in (x, sizes)]
    return Symbol(x.graph, x.graph.node("Split", inputs, {"axis": -1}, "", 3)[1], x.dtype)


def _rounded_up(dividend: Symbol, divisor: Symbol) -> Symbol:
    return (dividend + divisor - 1).op("Div", divisor)


class _Body:
    """Tensors are [batch, heads, tokens, features]. A 1 after each query's features picks up a bias
    after each key's and each distance's, so the products do the masking."""

    def __init__(self, spec: AttentionSpec, given: Symbols, opset: int) -> None:
        self.spec, self.given, self.opset, self.graph = spec, given, opset, given["query"].graph
        self.length, self.n_keys = given["query"].size(1), given["key"].size(1)
        self.count = _rounded_up(self.length, self.graph.literal(_BLOCK))
        self.is_large = self.length.op("Min", _BLOCK) * self.n_keys >= _FEW_SCORES
        parts = where(self.is_large, self.graph.literal([_PARTS]), 1)
        self.part = _rounded_up(self.length, self.count * parts)
        self.block = self.part * parts
        self.queries = self._by_head("query").op("Pad", [0] * 7 + [1], 1.0)
        self.values, keys = self._by_head("value"), self._by_head("key")
        key_bias = self.graph.literal(0, FLOAT)
        if spec.key_mask and not spec.sees_itself:
            key_bias = where(given["key_mask"].to(BOOL), key_bias, _MASKED).unsqueeze(1, 3)
        shape: list[Symbol | int] = [keys.size(0), spec.heads, self.n_keys, 1]
        self.keys = concat([keys, key_bias.op("Expand", shape)], axis=3)
        self.table = concat([given["positions"], given["position_bias"].unsqueeze(2)], 2).to(FLOAT)
        self.falling = self._by_falling_distance()

    def attended(self) -> Symbol:
        body = ir.Graph([], [], nodes=[], name="block")
        builder = NodeBuilder(body, self.opset, "block/")
        index, going = builder.argument("index", INT64), builder.argument("going", BOOL)
        for scalar in body.inputs:
            scalar.shape = ir.Shape([])
        builder.result(going)
        builder.result(self._attend_block(index))
        count = self.graph.value(self.count.op("Squeeze").operand)
        (blocks,) = self.graph.node(
            "Loop", [count, self.graph.constant(True)], {"body": body}, "", 1
        )
        by_token = Symbol(self.graph, blocks, FLOAT).transpose(1, 0, 3, 2, 4)
        attended = by_token.op("Reshape", [0, -1, self.spec.heads, self.spec.d_head])
        attended = attended.slice(1, 0, self.length)
        if not self.spec.key_mask or self.spec.sees_itself:
            return attended
        return attended * (self._keys_seen().unsqueeze(2, 3) >= 1).to(FLOAT)

    def _by_head(self, name: str) -> Symbol:
        spec, x = self.spec, self.given[name].to(FLOAT).transpose(0, 2, 1, 3)
        if name == "query" or spec.key_heads == spec.heads:
            return x
        return x.op("Gather", [h * spec.key_heads // spec.heads for h in range(spec.heads)], axis=1)

    def _by_falling_distance(self) -> Symbol:
        """Returns a row for each distance, from the last block's greatest down."""
        spec, length = self.spec, self.length
        first = self.n_keys - length + self.count * self.block - 1
        distances = first.op("Squeeze").op("Range", (length * -1 - 1).op("Squeeze"), -1)
        ahead = length - 1 if spec.ahead == FOLLOWS_LENGTH else spec.ahead
        last = self.table.size(1) - (1 + spec.token_types)
        rows = self.table.op("Gather", (distances + ahead).op("Max", 0).op("Min", last), axis=1)
        visible = distances <= spec.window
        visible = visible if spec.two_way else visible & (distances >= 0)
        if spec.two_way and spec.window >= UNLIMITED:
            return rows
        hidden = rows.graph.literal([0] * spec.d_head + [-np.inf], FLOAT)
        return where(visible.unsqueeze(1), rows, hidden)

    def _attend_block(self, index: Symbol) -> Symbol:
        def inner(outer: Symbol) -> Symbol:
            return Symbol(index.graph, outer.operand, outer.dtype)

        spec, (n, length, n_keys) = self.spec, map(inner, (self.block, self.length, self.n_keys))
        start, width = n * index, n_keys + n
        rows = (n.op("Squeeze").arange() + start).op("Min", length - 1)  # the last row may repeat
        queries, places = inner(self.queries).op("Gather", rows, axis=2), rows + n_keys - length
        needed = width.op("Squeeze").arange() + (n * self.count - start - n)
        band = inner(self.falling).op("Gather", needed, axis=1)
        scores = queries @ inner(self.keys).transpose(0, 1, 3, 2)
        if spec.token_types:
            types = inner(self.given["token_types"])
            same = types.op("Gather", places, axis=1).unsqueeze(1, 3).equals(types.unsqueeze(1, 2))
            other = queries @ inner(self.table).slice(1, -1, 2**62).transpose(0, 2, 1)
            scores = scores + same.op("Not").to(FLOAT) * other
        if spec.key_mask and spec.sees_itself:
            own = places.unsqueeze(1).equals(n_keys.op("Squeeze").arange())
            visible = inner(self.given["key_mask"]).to(BOOL).unsqueeze(1, 2) | own
            scores = scores + visible.op("Not").to(FLOAT) * _MASKED
        if spec.score_bias:
            scores = scores + inner(self.given["score_bias"]).op("Gather", rows, axis=2).to(FLOAT)
        return self._weights(scores, queries @ band.transpose(0, 2, 1)) @ self.values

    def _weights(self, scores: Symbol, by_distance: Symbol) -> Symbol:
        """Returns the softmax of a block's scores plus its shifted position scores.

        Sizes are made with `n.like`, which puts them in the outer graph, to be computed once.
        """
        n, rows, n_keys, graph = self.block, self.part, self.n_keys, scores.graph
        matrices = self.queries.size(0) * self.spec.heads
        passes = where(self.is_large, matrices * _PARTS, 1)
        # The later a part's queries are, the further left their distances lie in the block's band.
        skipped = (n - rows - passes.op("Squeeze").arange() * rows % n).unsqueeze(1)
        sizes = [skipped, n_keys.op("Expand", [passes, 1]), n - 1 - skipped]

        body = ir.Graph([], [], nodes=[], name="part")
        builder = NodeBuilder(body, self.opset, "part/")
        content, flat = builder.argument("content", FLOAT), builder.argument("flat", FLOAT)
        # Read with rows one shorter, each row of the product moves one place: the relative shift.
        shorter = _middle(flat, n.like([rows - 1, rows * (n_keys + n - 1), 1]))
        shorter = shorter.op("Reshape", n.like([0, rows, -1]))
        shifted = _middle(shorter, builder.argument("sizes", INT64))
        builder.result((content + shifted).op("Softmax", axis=-1))
        body.outputs[0].shape = ir.Shape([None] * 3)  # ONNX Runtime's Scan needs the rank

        parts = [
            scores.op("Reshape", n.like([passes, -1, rows, n_keys])),
            by_distance.op("Reshape", n.like([passes, -1, rows * (n_keys + n)])),
            concat(sizes, axis=1),
        ]
        inputs = [graph.value(each.operand) for each in parts]
        (weights,) = graph.node("Scan", inputs, {"body": body, "num_scan_inputs": 3}, "", 1)
        return Symbol(graph, weights, FLOAT).op("Reshape", scores.op("Shape", dtype=INT64))

    def _keys_seen(self) -> Symbol:
        """Returns how many keys each query sees, [batch, length]."""
        before = self.given["key_mask"].to(BOOL).to(INT64).op("CumSum", 1).op("Pad", [0, 1, 0, 0])
        places = self.length.op("Squeeze").arange() + self.n_keys - self.length
        stop = self.n_keys if self.spec.two_way else places + 1
        start = (places - self.spec.window).op("Max", 0)
        return before.op("Gather", stop, axis=1) - before.op("Gather", start, axis=1)
