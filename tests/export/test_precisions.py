import numpy as np
import onnx
import pytest
import torch

from tests.bundles import demo_bundle, scratch_folder, tiny_bundle
from tests.tiny import reference_nll, tiny_checkpoint
from tests.upstream import CORPORA, needs_upstream
from txl_export import InputError, UnavailableError, check_parity, export_bundle, load
from txl_export.model.reference import quantization

REDUCED = ["fp16", "bf16", "int8", "int4"]


def tensors_of(bundle, name):
    graph = onnx.load(bundle.folder / name).graph
    return graph, {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


@needs_upstream
@pytest.mark.parametrize(("precision", "rise"), [("fp16", 0.001), ("int8", 0.005), ("int4", 0.03)])
def test_the_demo_models_perplexity_hardly_rises(precision, rise):
    held_out = (CORPORA / "war-and-peace.txt").read_bytes()[-20_000:]
    exact, reduced = (load(demo_bundle(p)).score(held_out).perplexity for p in ("fp32", precision))
    assert reduced != exact
    assert reduced <= exact * (1 + rise)


@pytest.mark.parametrize("precision", REDUCED)
def test_a_reduced_precision_passes_its_own_tolerance_and_not_fp32s(precision):
    bundle, checkpoint = tiny_bundle(precision=precision)
    backend = load(bundle).backend
    report = check_parity(bundle, backend, checkpoint)
    assert report.passed
    assert report.perplexity_change != 0
    assert not check_parity(bundle, backend, checkpoint, tolerance=1e-4).passed


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_large_tables_are_quantized_and_tied(precision):
    shape = {"vocab_size": 3000, "cutoffs": (1200,), "div_val": 2}
    bundle, checkpoint = tiny_bundle(precision=precision, **shape)
    assert check_parity(bundle, load(bundle).backend, checkpoint).passed
    _, tensors = tensors_of(bundle, "model.onnx")
    tables = [tensor for tensor in tensors.values() if tensor.ndim == 2 and len(tensor) >= 1200]
    assert [table.dtype for table in tables] == [np.int8] * 2


def test_fp16_tells_distances_apart_at_a_memory_of_3800():
    checkpoint = tiny_checkpoint(mem_len=3800, clamp_len=-1, segment_len=256)
    bundle = export_bundle(checkpoint, scratch_folder(), precision="fp16").bundle
    tokens = np.random.default_rng(0).integers(50, size=4500)
    expected = reference_nll(checkpoint.model(), tokens[None], 256)[0]
    np.testing.assert_allclose(load(bundle).score(tokens).per_token, expected, atol=0.03)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_norms_and_softmaxes_stay_in_fp32(precision):
    model = onnx.load(tiny_bundle(precision=precision)[0].folder / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for kind in ("LayerNormalization", "Softmax", "LogSoftmax"):
        found = {types[node.input[0]] for node in graph.node if node.op_type == kind}
        assert found == {onnx.TensorProto.FLOAT}


def test_weights_beyond_fp16_are_refused(tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["layers.1.feed_forward.expand.weight"][0, 0] = 1e5
    with pytest.raises(InputError, match="beyond fp16's range"):
        export_bundle(checkpoint, tmp_path / "bundle", precision="fp16")


def test_bf16_says_what_a_cpu_can_do_with_it():
    bundle, _ = tiny_bundle(precision="bf16")
    assert "fp32 arithmetic" in load(bundle, "onnxruntime").backend.device
    with pytest.raises(UnavailableError, match="no bf16 products"):
        load(bundle, "onnxruntime-whole")


def test_no_pair_of_int8_products_can_saturate_16_bits():
    graph, tensors = tensors_of(demo_bundle("int8"), "body.onnx")
    matrices = [tensors[n.input[1]] for n in graph.node if n.op_type == "MatMulIntegerToFloat"]
    assert len(matrices) == 4 * 4
    assert 2 * 255 * max(np.abs(matrix.astype(int)).max() for matrix in matrices) < 2**15


def test_int4_is_never_worse_than_plain_rounding():
    matrix = torch.randn(100, 6, generator=torch.manual_seed(0))
    packed, scales = quantization.to_int4(matrix)
    nibbles = torch.stack([packed & 15, packed >> 4], 1).flatten().int()
    restored = ((nibbles + 8) % 16 - 8).view(2, 64, 6) * scales[:, None]
    blocks = torch.cat([matrix, torch.zeros(28, 6)]).view(2, 64, 6)
    step = blocks.abs().amax(1, keepdim=True) / 7
    assert (restored - blocks).norm() < ((blocks / step).round() * step - blocks).norm()
