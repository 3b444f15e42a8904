"""Finds each softmax that lies between matrix products, by the graph's structure alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from txl_export.fuse.graphs import (
    SHAPE_OPS,
    NotFusable,
    ancestors,
    constant_of,
    depends_on_data,
    inputs_of,
    made_by,
    sources,
)

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Max", "Clip")
_COPIES = ("Identity", "Cast")
ELEMENTWISE = (*_ARITHMETIC, *_COPIES, "Where", "Dropout", "IsNaN")
_RESHAPES = (*_COPIES, "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand")
_GATHERS = ("Gather", "GatherND", "GatherElements")
_PASSES = {*ELEMENTWISE, *_RESHAPES, *_GATHERS, "Slice", "Pad", "Concat", "Split", "Tile", "Trilu"}
PRODUCTS = ("MatMul", "Einsum")
_MOST_SOURCES = 200  # of a mask, among which its keys' own mask is looked for


@dataclass(frozen=True, eq=False)
class Site:
    softmax: ir.Node
    scores: ir.Value
    key_axis: int
    products: list[tuple[ir.Value, ir.Value]]  # the operands of each term of the scores
    path: set[ir.Value]  # from those products to the weights
    masks: list[ir.Value]  # what else meets the path element by element
    indices: list[ir.Value]  # what else rearranges it
    values: ir.Value
    attended: ir.Value

    @property
    def operands(self) -> list[ir.Value]:
        return [operand for product in self.products for operand in product]

    @property
    def per_token(self) -> list[ir.Value]:
        """The tensors that could be the keys' mask or the tokens' types, nearest first."""
        near = sources([*self.masks, *self.indices])[:_MOST_SOURCES]
        return [value for value in near if depends_on_data([value])]


def find_site(softmax: ir.Node) -> Site | None:
    """Returns None for any other node, ordinary attention's softmax included."""
    if (found := _softmax_of(softmax)) is None:
        return None
    (scores, key_axis), weights = found, [softmax.outputs[0]]
    readers: dict[ir.Node, None] = {}
    for value in weights:
        for node in value.consumers():
            if node.op_type in _PASSES:
                weights += [output for output in node.outputs if output not in weights]
            elif node.op_type not in SHAPE_OPS:
                readers[node] = None
    mixers = [node for node in readers if node.op_type in PRODUCTS and len(node.inputs) == 2]
    if not mixers:
        return None
    behind = ancestors([scores], lambda x: made_by(x, _PASSES) or _selects(x))
    terms = [x for x in behind if made_by(x, PRODUCTS) and not _selects(x)]
    if len(terms) == 1 and any(map(_is_learned, behind)):
        raise NotFusable("its distances select learned biases, which no query multiplies")
    if len(terms) < 2:
        return None
    if len(readers) > 1 or any(value.is_graph_output() for value in weights):
        raise NotFusable("its attention weights are used elsewhere too, so they have to be kept")
    if len(terms) > 3 or any(len(_inputs(term)) != 2 for term in terms):
        raise NotFusable("its scores have other terms than content, distance and token type")
    path, inside = list(terms), {*behind, *weights}
    for value in path:
        path += [x for n in value.consumers() for x in n.outputs if x in inside and x not in path]
    others: dict[bool, list[ir.Value]] = {True: [], False: []}
    for value in path[len(terms) :]:
        others[made_by(value, ELEMENTWISE)] += [x for x in _inputs(value) if x not in path]
    masks, indices = others[True], others[False]
    products = [(_ungathered(a, indices), _ungathered(b, indices)) for a, b in map(_inputs, terms)]
    (values,) = (x for x in inputs_of(mixers[0]) if x not in weights)
    attended = mixers[0].outputs[0]
    return Site(softmax, scores, key_axis, products, set(path), masks, indices, values, attended)


def _softmax_of(node: ir.Node) -> tuple[ir.Value, int] | None:
    """Returns its scores and axis, if it is a softmax, or the division that ends a spelt-out one."""
    inputs = inputs_of(node)
    if node.op_type == "Softmax":
        scores, axis = inputs[0], node.attributes.get_int("axis", -1)
    elif (
        node.op_type == "Div" and made_by(inputs[0], ["Exp"]) and made_by(inputs[1], ["ReduceSum"])
    ):
        if (axes := constant_of(_inputs(inputs[1])[-1])) is None or axes.size != 1:
            return None
        scores, axis = _inputs(inputs[0])[0], axes.item()
    else:
        return None
    if made_by(scores, ["Sub"]) and made_by(_inputs(scores)[1], ["ReduceMax"]):
        scores = _inputs(scores)[0]  # taking the largest off changes no weight
    return scores, axis


def _inputs(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [] if node is None else inputs_of(node)


def _selects(value: ir.Value) -> bool:
    """A product with a one-hot matrix only rearranges its other operand."""
    return made_by(value, PRODUCTS) and any(map(_is_one_hot, _inputs(value)))


def _is_one_hot(value: ir.Value) -> bool:
    while made_by(value, _RESHAPES) and not _is_integer(value):
        value = _inputs(value)[0]
    if (array := constant_of(value)) is not None:
        return np.array_equal(np.unique(array), [0, 1])
    return made_by(value, ["OneHot"]) or _is_integer(value)


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()


def _is_learned(value: ir.Value) -> bool:
    array = constant_of(value)
    return array is not None and array.dtype.kind == "f" and len(np.unique(array)) > 2


def _ungathered(operand: ir.Value, indices: list[ir.Value]) -> ir.Value:
    """Returns the table, if the operand looks a row of it up for each pair of query and key."""
    value = operand
    while made_by(value, _RESHAPES):
        value = _inputs(value)[0]
    if made_by(value, _GATHERS):
        table, index = _inputs(value)
        is_by_pair = len(index.shape or ()) >= 2 + made_by(value, ["GatherND"])
        if is_by_pair and not depends_on_data([index]):
            indices.append(index)
            return table
    return operand
