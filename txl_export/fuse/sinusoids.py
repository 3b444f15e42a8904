"""Halves the projection of a table of sinusoids that runs in both directions.

The rows for the distances d and -d have the same cosines and opposite sines, so two products of
half the width give both. Every row of the batch gets the same result, which is computed once.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from txl_export.export.operator import NodeBuilder
from txl_export.export.symbol import INT64, Symbol, concat, where
from txl_export.fuse.graphs import (
    Array,
    Region,
    Trace,
    constant_of,
    depends_on_data,
    inputs_of,
    made_by,
    sources,
)
from txl_export.fuse.masks import unreached_lengths
from txl_export.fuse.scores import Scores


def halved_projections(
    model: ir.Model, graph: NodeBuilder, scores: Scores, traces: Sequence[Trace]
) -> dict[ir.Value, ir.Value]:
    """Returns a replacement for each product of sinusoids and weights behind the position table."""
    replacements = {}
    producers = (x.producer() for x in sources([scores.position.table.value]))
    for node in (each for each in producers if each is not None and each.op_type == "MatMul"):
        table, weights = inputs_of(node)
        if (matrix := constant_of(weights)) is None or matrix.ndim != 2:
            continue
        # Past the lengths that ran, a clamp or a stored table could break the symmetry.
        is_computed = any(made_by(x, ["Sin"]) for x in sources([table]))
        is_clamped = unreached_lengths([table], (), scores.content)
        if not is_computed or is_clamped or depends_on_data([table]):
            continue
        region = Region(model, [table], (), traces[0])
        tables = [np.atleast_2d(region(trace, {})[0]) for trace in traces]
        stacks = [each.reshape(-1, *each.shape[-2:]) for each in tables]
        signs = np.where(stacks[-1][0, 0] == stacks[-1][0, -1], 1, -1)
        is_mirrored = all((each[0, ::-1] * signs == each).all() for each in stacks)
        if is_mirrored and len({len(each[0]) for each in stacks}) > 1 and len(set(signs)) == 2:
            dtype = ir.DataType.from_numpy(matrix.dtype)
            operands = Symbol(graph, table, dtype), Symbol(graph, weights, dtype)
            replacements[node.outputs[0]] = graph.value(_halved(*operands, signs).operand)
    return replacements


def _halved(table: Symbol, weights: Symbol, signs: Array) -> Symbol:
    leading = table.op("Shape", dtype=INT64, end=-1)
    count = leading.slice(0, -1, 2**62)
    half = (count + 1).op("Div", 2)
    rows = table.reshape(-1, len(signs)).slice(0, 0, half)
    cosines, sines = (
        rows.op("Gather", columns, axis=1) @ weights.op("Gather", columns, axis=0)
        for columns in (np.flatnonzero(signs == sign).tolist() for sign in (1, -1))
    )
    row = count.op("Squeeze").arange()
    index = where(row < half, row, count + half - 1 - row).op("Expand", leading)
    return concat([cosines + sines, cosines - sines], 0).op("Gather", index, axis=0)
