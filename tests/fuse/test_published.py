"""Each of PyTorch's exporters, on the architectures that people use."""

import numpy as np
import onnx
import pytest

from tests.engine.engines import needs_rtx
from tests.fuse.models import EXPORTS, fused
from txl_export import build_engine
from txl_export.fuse.graphs import open_graph


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_every_attention_is_fused_and_padded_batches_agree(name, exporter):
    report, original, samples = fused(name, exporter)
    assert (report.fused, report.skipped, report.dense_masks) == (2, [], 0)
    before, after = open_graph(original, 1), open_graph(report.output, 1)
    assert [x.shape for x in after.get_inputs()] == [x.shape for x in before.get_inputs()]
    for sample in (dict(np.load(path)) for path in samples):
        np.testing.assert_allclose(
            after.run(None, sample)[0], before.run(None, sample)[0], atol=1e-4
        )


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_nothing_outside_the_operator_is_length_by_length(name, exporter):
    report, _, samples = fused(name, exporter)
    model = onnx.load(report.output)
    names = {name for node in model.graph.node for name in node.output} - {"output"}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    tensors = open_graph(model.SerializeToString(), 1).run(None, dict(np.load(samples[-1])))
    shapes = [tensor.shape for tensor in tensors if isinstance(tensor, np.ndarray)]
    assert [shape for shape in shapes if sum(size >= 300 for size in shape) > 1] == []


@needs_rtx
def test_an_engine_of_it_builds_with_the_plugin(tmp_path):
    report, _, _ = fused("parakeet", "script")
    assert (
        build_engine(report.output, tmp_path, sm=86).engine.manifest.plugin_layers == report.fused
    )
