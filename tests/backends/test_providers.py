"""ONNX Runtime's GPU providers and eager on CUDA."""

import numpy as np
import pytest

from tests.bundles import Rows, tiny_bundle
from tests.cli.running import refusal
from txl_export import InputError, check_parity
from txl_export.backends.cuda.device import find_gpu
from txl_export.backends.ort import whole
from txl_export.backends.ort.session import CPU, open_session
from txl_export.streams.registry import open_backend

PROVIDERS = {"onnxruntime-cuda": "CUDA", "onnxruntime-tensorrt": "Tensorrt"}


@pytest.fixture(autouse=True)
def _keep_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.mark.skipif(find_gpu() is not None, reason="this machine has a GPU")
@pytest.mark.parametrize(("name", "cause"), [*PROVIDERS.items(), ("eager-cuda", "no CUDA device")])
def test_a_gpu_backend_never_runs_on_the_cpu_instead(name, cause, monkeypatch):
    bundle, checkpoint = tiny_bundle()
    for module in "streams.registry", "parity.check":
        monkeypatch.setattr(f"txl_export.{module}.load_source", lambda *_: checkpoint)
    assert cause in refusal("parity", bundle.folder, "--backend", name, status=3)


def test_a_quantized_bundle_is_refused():
    folder = tiny_bundle(precision="int8")[0].folder
    assert "on the CPU" in refusal("parity", folder, "--backend", "onnxruntime-cuda", status=3)


@pytest.fixture
def asked(monkeypatch):
    """Host memory plays the device. This lists the providers that each session asked for."""
    providers_asked = []

    def open_on_the_cpu(graph, threads, providers):
        providers_asked.extend([providers] if providers != [CPU] else [])  # export's own check
        return open_session(graph, threads)

    monkeypatch.setattr(whole, "_GPU", "cpu")
    monkeypatch.setattr(whole, "open_session", open_on_the_cpu)
    return providers_asked


@pytest.mark.parametrize(("name", "provider"), PROVIDERS.items())
@pytest.mark.parametrize(
    "export",
    [
        {},
        {"precision": "fp16"},
        {"memory": "hidden"},
        {"input_kind": "embeddings", "output_kind": "hidden"},
    ],
    ids=str,
)
def test_the_bindings_keep_parity(asked, name, provider, export):
    bundle, checkpoint = tiny_bundle(**export)
    report = check_parity(bundle, open_backend(bundle, name, threads=1), checkpoint)
    assert report.passed, report.summary
    assert [providers[0][0] for providers in asked] == [f"{provider}ExecutionProvider"]


@pytest.mark.parametrize("name", PROVIDERS)
def test_streams_that_join_leave_fork_and_move_match_the_cpu_backend(asked, name):
    bundle, rng = tiny_bundle()[0], np.random.default_rng(0)
    pools = [open_backend(bundle, kind, threads=1).pool for kind in (name, "onnxruntime")]
    streams = [[pool.take() for pool in pools] for _ in range(6)]
    for step in range(60):
        source, replaced = rng.integers(6, size=2)
        pairs = list(zip(pools, streams[source], strict=True))
        if step % 5 == 0:
            streams[replaced] = [pool.fork(slot) for pool, slot in pairs]
        elif step % 7 == 0:
            streams[replaced] = [pool.take(pool.memory(slot)) for pool, slot in pairs]
        batch = rng.permutation(6)[: rng.integers(1, 2 + min(step // 4, 5))]
        ids, targets = rng.integers(50, size=(2, len(batch), 3))
        lengths = rng.integers(1, 4, len(batch))
        ours, theirs = (
            pool.step([streams[i][side] for i in batch], ids, lengths, targets)
            for side, pool in enumerate(pools)
        )
        np.testing.assert_allclose(ours.nll(), theirs.nll(), atol=1e-4)
        np.testing.assert_allclose(
            *(p.next_token(0).log_probs() for p in (ours, theirs)), atol=1e-4
        )


def test_the_tensorrt_provider_gets_shapes_and_a_cache_for_each_bundle(asked, tmp_path):
    def options(**export):
        asked.clear()
        backend = open_backend(tiny_bundle(**export)[0], "onnxruntime-tensorrt", threads=1)
        return backend, asked[0][0][1]

    backend, given = options()
    for bound, tokens in {"min": "1x1", "opt": "1x6", "max": "64x8"}.items():
        shapes = dict(shape.split(":") for shape in given[f"trt_profile_{bound}_shapes"].split(","))
        assert list(shapes) == [value.name for value in backend.session.get_inputs()]
        assert shapes["tokens"] == tokens
    assert given["trt_engine_cache_path"].startswith(str(tmp_path))
    assert given["trt_engine_cache_path"] != options(precision="fp16")[1]["trt_engine_cache_path"]
    with pytest.raises(InputError, match="up to 64 streams"):
        Rows(backend, 65).step(np.zeros((65, 1), np.int64))
