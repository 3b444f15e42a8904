"""model.onnx, with every option, in runtimes other than ONNX Runtime."""

import importlib.util

import numpy as np
import pytest
import torch

from tests.bundles import scratch_folder
from tests.engine.engines import needs_rtx
from tests.install.prerequisites import missing
from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint
from txl_export import build_engine, export_bundle

KINDS = {"paper": {"cutoffs": (10, 30), "div_val": 2}, "fork": FORK, "xlnet": XLNET, "agent": AGENT}


@pytest.fixture
def openvino():
    if not importlib.util.find_spec("openvino"):
        missing("needs OpenVINO: pip install --no-deps -r requirements/openvino.txt")
    assert not importlib.util.find_spec("openvino_telemetry"), "importing OpenVINO would report it"
    return importlib.import_module("openvino")


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_openvino_matches_the_reference_in_f32(kind, openvino):
    checkpoint, random = tiny_checkpoint(**KINDS[kind]), np.random.default_rng(0)
    bundle = export_bundle(checkpoint, scratch_folder(), max_segment_len=6).bundle
    contract, model, memory = bundle.contract, checkpoint.model(), None
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(bundle.folder / "model.onnx", "CPU", settings)
    state = {spec.name: np.zeros(spec.sized(2), spec.dtype) for spec in contract.states}
    for length in [6, 1, 5] * 4:
        segment = random.integers(50, size=(2, length))
        if contract.input == "embeddings":
            segment = random.standard_normal((2, length, contract.input_width), np.float32)
        types = {"token_types": segment % 3} if contract.config.token_types else {}
        feed = {contract.input: segment, "lengths": np.full((2, 1), length), **types}
        outputs = compiled(feed | state)
        state = {name: outputs[f"new_{name}"] for name in state}
        expected, memory = model(torch.tensor(segment), memory, *map(torch.tensor, types.values()))
        if contract.output == "log_probs":
            expected = model.softmax.log_probs(expected)
        np.testing.assert_allclose(outputs[contract.output], expected, atol=1e-4)


@needs_rtx
@pytest.mark.parametrize(
    ("kind", "precision"), [("fork", "int8"), ("xlnet", "fp16"), ("agent", "fp32")]
)
def test_tensorrt_builds_the_options(kind, precision):
    checkpoint = tiny_checkpoint(**KINDS[kind], n_layers=1)
    bundle = export_bundle(checkpoint, scratch_folder(), precision=precision).bundle
    engine = build_engine(bundle, scratch_folder(), attention="native", sm=86).engine
    plan = engine.file.read_bytes()
    assert all(spec.name.encode() in plan for spec in bundle.contract.inputs)
