"""`fuse` finds the attention however it is spelt, and leaves alone what only looks like it."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.fuse.forks import export_fork, inputs_for
from txl_export.errors import InputError
from txl_export.fuse import fuse_model
from txl_export.fuse.graphs import open_graph

SAME = [
    {},
    {"shift": "slice", "mask": "both"},
    {"shift": "gather", "mask": "zeroed", "scale": "before"},
    {"shift": "one-hot", "mask": "added", "opset": 14},
    {"shift": "lookup", "biases": False, "opset": 20},
    {"shift": "authors", "causal": True, "memory": True},
    {"shift": "authors", "layout": "einsum", "memory": True},
    {"layout": "folded", "key_heads": 2, "memory": True},
    {"causal": True, "window": 5},
    {"static": True, "mask": "both"},
    {"half": True},
    {"layout": "heads-first"},
    {"mask": "spelt-out"},
    {"position_bias": True},
    {"clamp": 100},
]
# A window that the sample is too short to show, and a mask that no distance explains.
DENSE = [{"window": 100}, {"mask": "chunks"}]


@pytest.mark.parametrize("choices", SAME + DENSE, ids=str)
def test_a_fork_is_fused_and_gives_the_same_at_other_sizes(choices, tmp_path):
    style, model, sample = export_fork(tmp_path, **choices)
    report = fuse_model(model, sample, tmp_path / "out.onnx")
    assert (report.fused, report.skipped, report.dense_masks) == (1, [], int(choices in DENSE))
    onnx.checker.check_model(tmp_path / "out.onnx")
    assert "Softmax" not in {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}
    before = open_graph(model, 1)
    after = onnxruntime.InferenceSession(tmp_path / "out.onnx", providers=["CPUExecutionProvider"])
    for size in [(2, 9)] if style.static else [(1, 1, 7), (5, 4, 0), (2, 401, 30)]:
        inputs = inputs_for(style, *size)
        np.testing.assert_allclose(
            after.run(None, inputs)[0],
            before.run(None, inputs)[0],
            atol=2e-2 if style.half else 1e-4,
        )


@pytest.mark.parametrize(
    ("choices", "is_halved"),
    [({}, True), ({"clamp": 100}, False), ({"memory": True}, False)],
    ids=str,
)
def test_only_sinusoids_that_mirror_at_any_length_are_halved(choices, is_halved, tmp_path):
    _, model, sample = export_fork(tmp_path, **choices)
    fuse_model(model, sample, tmp_path / "out.onnx")
    names = [node.name for node in onnx.load(tmp_path / "out.onnx").graph.node]
    assert ("/position/MatMul" not in names) == is_halved


def test_an_empty_input_that_cannot_be_lengthened_is_refused(tmp_path):
    _, model, sample = export_fork(tmp_path, memory=True, static=True, remembered=0)
    graph = onnx.load(model)
    graph.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past"
    onnx.save(graph, model)
    with pytest.raises(InputError, match="memory is empty in the sample"):
        fuse_model(model, sample, tmp_path / "out.onnx")


@pytest.mark.parametrize("whole_mask", [False, True])
@pytest.mark.parametrize(("length", "remembered"), [(9, 0), (9, 1), (2, 2), (1, 2)])
def test_the_length_of_the_samples_cache_changes_nothing(length, remembered, whole_mask, tmp_path):
    style, model, sample = export_fork(tmp_path, memory=True, whole_mask=whole_mask)
    np.savez(sample, **inputs_for(style, 2, length, remembered))
    assert fuse_model(model, sample, tmp_path / "out.onnx").fused == 1
    before, after = open_graph(model, 1), open_graph(tmp_path / "out.onnx", 1)
    for inputs in inputs_for(style, 2, 20, 7), inputs_for(style, 3, 5, 0):
        np.testing.assert_allclose(after.run(None, inputs), before.run(None, inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("shift", "reason"),
    [
        ("authors", "wraps"),
        ("none", "no shift"),
        ("buckets", "learned"),
        ("far-clamp", "past 100 tokens"),
    ],
)
def test_what_only_looks_like_it_is_left_alone(shift, reason, tmp_path):
    _, model, sample = export_fork(tmp_path, shift=shift)
    report = fuse_model(model, sample, tmp_path / "out.onnx")
    assert report.fused == 0
    assert [reason in each["reason"] for each in report.skipped] == [True]
    assert not (tmp_path / "out.onnx").exists()
