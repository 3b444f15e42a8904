"""Engines, ONNX Runtime's providers and eager PyTorch on a GPU, with the trained demo model."""

import functools

import pytest

from tests.bundles import demo_bundle, tiny_bundle
from tests.gpu import needs
from tests.plugin.following import ADAPTIVE, assert_follows_the_cpu
from txl_export import Sampler, build_engine, check_parity, diagnose, load
from txl_export.streams.registry import open_backend

pytestmark = pytest.mark.gpu

ATTENTIONS = ["native", pytest.param("plugin", marks=needs.kernel)]


@needs.driver
@needs.builder
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_an_engine_keeps_parity_in_segments_and_in_single_tokens(tmp_path, attention, precision):
    bundle = demo_bundle(precision)
    assert build_engine(bundle, tmp_path, attention=attention).engine.verified
    backend = open_backend(bundle, engine=tmp_path)
    for segment_len in (bundle.contract.max_segment_len, 1):
        report = check_parity(bundle, backend, segment_len=segment_len)
        assert report.passed, report.summary
    assert backend.can_capture


@needs.driver
@needs.builder
@needs.kernel
def test_auto_passes_both_kinds_and_its_engine_writes_what_the_cpu_does(tmp_path):
    result = build_engine(demo_bundle(), tmp_path)
    assert [trial.passed for trial in result.trials] == [True, True], result.notes
    texts = {
        "".join(model.generate("Prince Andrew", 80, Sampler(temperature=0)))
        for model in (load(demo_bundle(), engine=tmp_path), load(demo_bundle()))
    }
    assert len(texts) == 1


@needs.driver
@needs.builder
@needs.tensorrt
@needs.kernel
def test_an_ahead_of_time_engine_passes_without_the_python_plugin(tmp_path):
    if not hasattr(pytest.importorskip("tensorrt"), "QuickPluginCreationRequest"):
        pytest.skip("needs TensorRT 10.9 or later")
    bundle = demo_bundle("fp16")
    manifest = build_engine(bundle, tmp_path, attention="plugin", aot=True).engine.manifest
    assert (manifest.verified, manifest.needs_python) == (True, False)
    assert manifest.plugin_layers == bundle.contract.config.n_layers


@functools.cache
def capabilities():
    return {capability.name: capability for capability in diagnose().capabilities}


@needs.driver
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "name", ["onnxruntime-cuda", "onnxruntime-tensorrt", "eager-cuda", "fused-cuda"]
)
def test_other_backends_keep_parity(name, precision):
    if not (capability := capabilities()[f"backend {name}"]).works:
        pytest.skip(f"{capability.problem}; {capability.remedy}")
    bundle = demo_bundle(precision)
    report = check_parity(bundle, open_backend(bundle, name), reference="eager")
    assert report.passed, report.summary


@needs.driver
@needs.builder
@needs.kernel
@pytest.mark.parametrize("attention", ["native", "plugin"])
def test_an_engines_pool_follows_the_cpu_as_batches_change_and_it_grows(tmp_path, attention):
    bundle, _ = tiny_bundle(**ADAPTIVE)
    build_engine(bundle, tmp_path, attention=attention, parts="body")
    assert_follows_the_cpu(open_backend(bundle, engine=tmp_path), bundle, [8, 1, 3] * 6, streams=19)
