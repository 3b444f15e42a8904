"""Every GPU backend on a real GPU, with the trained demo model. `make gpu-check` runs this by name.

It can't share a process with the tests that use the simulator.
"""

import functools

import pytest

from tests.bundles import demo_bundle
from tests.gpu.models import MODELS, TOLERANCES, assert_follows_the_cpu, bundle_of
from txl_export import Sampler, build_engine, check_parity, diagnose, load
from txl_export.streams.registry import open_backend

either_attention = pytest.mark.parametrize("attention", ["native", "plugin"])


@functools.cache
def capabilities():
    return {capability.name: capability for capability in diagnose().capabilities}


def needs(*names):
    for capability in map(capabilities().get, names):
        if not capability.works:
            pytest.skip(f"{capability.problem}; {capability.remedy}")


@either_attention
@pytest.mark.parametrize("precision", TOLERANCES)
def test_an_engine_keeps_parity_in_segments_and_in_single_tokens(tmp_path, attention, precision):
    needs("backend tensorrt", f"build, {attention} attention")
    bundle = demo_bundle(precision)
    assert build_engine(bundle, tmp_path, attention=attention).engine.verified
    backend = open_backend(bundle, engine=tmp_path)
    for segment_len in (bundle.contract.max_segment_len, 1):
        report = check_parity(bundle, backend, segment_len=segment_len)
        assert report.passed, report.summary
    assert backend.can_capture


def test_auto_passes_both_kinds_and_its_engine_writes_what_the_cpu_does(tmp_path):
    needs("backend tensorrt", "build, plugin attention")
    result = build_engine(demo_bundle(), tmp_path)
    assert [trial.passed for trial in result.trials] == [True, True], result.notes
    texts = {
        "".join(model.generate("Prince Andrew", 80, Sampler(temperature=0)))
        for model in (load(demo_bundle(), engine=tmp_path), load(demo_bundle()))
    }
    assert len(texts) == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "name", ["onnxruntime-cuda", "onnxruntime-tensorrt", "eager-cuda", "fused-cuda"]
)
def test_other_backends_keep_parity(name, precision):
    needs(f"backend {name}")
    bundle = demo_bundle(precision)
    report = check_parity(bundle, open_backend(bundle, name), reference="eager")
    assert report.passed, report.summary


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_fused_cuda_follows_the_cpu_as_batches_change_and_its_pool_grows(model, precision):
    needs("backend fused-cuda")
    bundle = bundle_of(model, precision)
    assert_follows_the_cpu(open_backend(bundle, "fused-cuda"), bundle, [8, 1, 3] * 6, streams=19)


@either_attention
def test_so_does_an_engine(tmp_path, attention):
    needs("backend tensorrt", f"build, {attention} attention")
    bundle = bundle_of("plain")
    build_engine(bundle, tmp_path, attention=attention, parts="body")
    assert_follows_the_cpu(open_backend(bundle, engine=tmp_path), bundle, [8, 1, 3] * 6, streams=19)
