"""The operator's portable body, held to the formula and the cases that hold the GPU's kernel."""

from dataclasses import replace

import onnx_ir as ir
import pytest
import torch

from benchmarks.kernel_cases import assert_matches_formula, random_case
from tests.gpu.attention_cases import BIASED, OUTRIGHT
from txl_export.export import operator
from txl_export.fuse.graphs import open_graph

CASES = [BIASED, OUTRIGHT, *(c for c in map(random_case, range(70)) if not c.spec.capacity)]


@pytest.mark.parametrize("few_scores", [0, 2**30], ids=["in parts", "whole"])
@pytest.mark.parametrize("index", range(len(CASES)))
def test_it_follows_the_formula(index, few_scores, monkeypatch):
    monkeypatch.setattr(operator, "_BLOCK", 16)
    monkeypatch.setattr(operator, "_FEW_SCORES", few_scores)
    case, opset = CASES[index], (15, 17, 18, 21)[index % 4]
    spec = replace(case.spec, dtype=case.spec.dtype.replace("bfloat16", "float32"))
    # As in the graphs that it replaces, a masked key's value is still multiplied, by zero.
    operands = {
        k: x.nan_to_num(neginf=-torch.inf) for k, x in replace(case, spec=spec).operands().items()
    }
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="g"), ir_version=8)
    graph, arrays = (
        operator.NodeBuilder(model.graph, opset, ""),
        {k: x.numpy() for k, x in operands.items()},
    )
    inputs = {
        name: graph.argument(name, ir.DataType.from_numpy(x.dtype)) for name, x in arrays.items()
    }
    graph.result(operator.portable_attention(model, spec, inputs))
    (attended,) = open_graph(ir.to_proto(model).SerializeToString(), 1).run(None, arrays)
    assert_matches_formula(spec, operands, {"attended": torch.tensor(attended)})
