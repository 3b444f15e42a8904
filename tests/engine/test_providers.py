"""ONNX Runtime's GPU providers and eager on CUDA."""

import pytest

from tests.bundles import tiny_bundle
from tests.cli.running import refusal
from txl_export import check_parity
from txl_export.backends import open_backend
from txl_export.backends.ort import gpu as ort_gpu
from txl_export.backends.ort.session import open_session
from txl_export.plugin.cuda import find_gpu

PROVIDERS = {"onnxruntime-cuda": "CUDA", "onnxruntime-tensorrt": "Tensorrt"}


@pytest.fixture(autouse=True)
def _keep_the_environment(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.mark.skipif(find_gpu() is not None, reason="this machine has a GPU")
@pytest.mark.parametrize(("name", "cause"), [*PROVIDERS.items(), ("eager-cuda", "no CUDA device")])
def test_a_gpu_backend_never_runs_on_the_cpu_instead(name, cause, monkeypatch):
    bundle, checkpoint = tiny_bundle()
    monkeypatch.setattr("txl_export.backends.registry.load_source", lambda *_: checkpoint)
    assert cause in refusal("parity", bundle.folder, "--backend", name, status=3)


def test_a_quantized_bundle_is_refused():
    folder = tiny_bundle(precision="int8")[0].folder
    assert "on the CPU" in refusal("parity", folder, "--backend", "onnxruntime-cuda", status=3)


@pytest.mark.parametrize(("name", "provider"), PROVIDERS.items())
def test_the_bindings_keep_parity_with_host_memory_as_the_device(name, provider, monkeypatch):
    asked = []

    def open_on_the_cpu(graph, threads, providers):
        asked.append(providers[0][0])
        return open_session(graph, threads)

    monkeypatch.setattr(ort_gpu, "_DEVICE", "cpu")
    monkeypatch.setattr(ort_gpu, "open_session", open_on_the_cpu)
    bundle, checkpoint = tiny_bundle()
    report = check_parity(bundle, open_backend(bundle, name, threads=1), checkpoint)
    assert report.passed, report.summary
    assert asked == [f"{provider}ExecutionProvider", "CUDAExecutionProvider"]
