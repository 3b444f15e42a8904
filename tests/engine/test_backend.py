"""The TensorRT backend's buffers, contexts and CUDA graphs, on a stand-in for the device."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.bundles import tiny_bundle
from tests.cli.running import refusal, run
from tests.engine.engines import built, copy_of, needs_rtx
from tests.engine.stand_in_tensorrt import stand_in_gpu, trt
from txl_export import InputError, UnavailableError, check_parity
from txl_export.backends import open_backend
from txl_export.bench import time_backends
from txl_export.bundle.engine import Engine

pytestmark = needs_rtx
either_attention = pytest.mark.parametrize("attention", ["native", "plugin"])


@pytest.fixture
def device():
    with stand_in_gpu() as device:
        yield device


def backend_of(attention="native", **options):
    bundle, result = built(attention, **options)
    return open_backend(bundle, engine=result.engine.folder)


def assert_follows_the_cpu(backend, lengths, seed=0):
    """Three ragged rows, one of which often sits a step out."""
    random = np.random.default_rng(seed)
    states = backend.fresh(3), open_backend(tiny_bundle()[0], threads=1).fresh(3)
    for length in lengths:
        ids, targets = random.integers(0, 50, (2, 3, length))
        valid = [length, random.integers(length + 1), random.integers(2)]
        got, wanted = (state.step(ids, valid, targets) for state in states)
        for read in (
            lambda prediction: prediction.nll(),
            lambda prediction: prediction.log_probs(0, slice(None, None, -2)),
            lambda prediction: prediction.next_token(0).log_probs(),
        ):
            np.testing.assert_allclose(read(got), read(wanted), rtol=0, atol=1e-4)
    for row in range(3):
        got, wanted = (state.memory(row) for state in states)
        assert got.seen == wanted.seen
        np.testing.assert_allclose(got.tensors, wanted.tensors, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("native", {}),
        ("plugin", {}),
        ("plugin", {"precision": "fp16"}),
        ("native", {"memory": "hidden"}),
        ("native", {"input_kind": "embeddings", "output_kind": "hidden"}),
    ],
    ids=str,
)
def test_parity_passes_through_it(device, attention, options):
    bundle, checkpoint = tiny_bundle(**options)
    report = check_parity(bundle, backend_of(attention, **options), checkpoint, turnovers=6)
    assert report.passed, report.summary
    assert f"Stand-in GPU, TensorRT-RTX {trt.__version__}, {attention} attention" == report.device
    assert "cuGraphLaunch" in device.calls


@either_attention
def test_graphs_stay_right_as_lengths_come_and_go(device, attention):
    runs = [(8, 7), (1, 6), (8, 3), (3, 1), (2, 5), (4, 5), (5, 5), (6, 5), (8, 6), (1, 2)]
    assert_follows_the_cpu(backend_of(attention), [n for n, times in runs for _ in range(times)])
    assert device.calls.count("cuGraphInstantiate") > 4
    assert "cuGraphLaunch" in device.calls
    assert {profile for profile, _, length in device.enqueued if length == 1} == {1}
    assert {profile for profile, _, length in device.enqueued if length > 1} == {0}


@either_attention
def test_a_steady_step_is_two_small_copies_and_one_graph(device, attention):
    state, ids = backend_of(attention).fresh(2), np.ones((2, 8), np.int64)
    for _ in range(4):
        state.step(ids)
    device.calls.clear()
    device.uploaded = device.downloaded = 0
    state.step(ids, targets=ids).nll()
    work = [name for name in device.calls if not name.startswith(("cuEvent", "cuCtx", "cuStream"))]
    assert work == ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync"]
    assert (device.uploaded, device.downloaded) == (3 * 256 + 2 * 8 * 8, 256 + 2 * 8 * 4)


def test_tensorrt_itself_needs_no_runtime_config(device, monkeypatch, tmp_path):
    monkeypatch.setattr("txl_export.backends.tensorrt.loaded.load_library", lambda name: trt)
    monkeypatch.delattr(trt, "DynamicShapesKernelSpecializationStrategy")
    bundle, result = built()
    engine = copy_of(result.engine, tmp_path, library="tensorrt")
    assert_follows_the_cpu(open_backend(bundle, engine=engine.folder), [8] * 6)
    assert "cuGraphLaunch" in device.calls


def test_a_capture_that_fails_is_reported_and_loses_no_step(device):
    backend = backend_of()
    device.error, device.only_in_capture = "operation not permitted when capturing", True
    assert_follows_the_cpu(backend, [8] * 6)
    assert backend.device.endswith("without CUDA graphs (capture failed)")
    assert "cuGraphLaunch" not in device.calls


def test_threads_share_a_backend(device):
    backend = backend_of("plugin")
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda seed: assert_follows_the_cpu(backend, [8, 1, 1, 1, 1], seed), range(3))
        )


def test_a_state_frees_what_it_allocated(device):
    backend = backend_of()
    before = set(device.allocations), set(device.pinned)
    assert_follows_the_cpu(backend, [8] * 5)
    assert (set(device.allocations), set(device.pinned)) == before
    assert device.calls.count("cuGraphExecDestroy") == device.calls.count("cuGraphInstantiate") == 2


def test_timings_come_with_and_without_transfers(device):
    for task in ("score", "sample"):
        (timing,) = time_backends([backend_of()], batch=2, segment_len=1, steps=2, task=task)
        assert timing.device_p50_ms == pytest.approx(0.25)


def test_score_gives_the_cpus_losses(device, tmp_path):
    bundle, result = built("plugin")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 50, (3, 70)))
    command = "score", bundle.folder, "--ids", tmp_path / "ids.npy", "--json"
    got, wanted = run(*command, "--engine", result.engine.folder), run(*command)
    assert json.loads(got.stdout)["nll"] == pytest.approx(
        json.loads(wanted.stdout)["nll"], abs=1e-5
    )
    assert device.enqueued


def test_too_many_streams_a_full_device_and_a_failed_step_are_explained(device):
    backend = backend_of()
    with pytest.raises(InputError, match="build it with --max-batch 9"):
        backend.fresh(9)
    state, device.error = backend.fresh(), "illegal address"
    with pytest.raises(UnavailableError, match=r"couldn't run the step \(illegal address\)"):
        state.step([[1]])
    device.failures["cuMemAlloc"] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(UnavailableError, match="use fewer streams"):
        backend.fresh()


@pytest.mark.parametrize(
    ("changes", "machine", "cause"),
    [
        (
            {"library_version": "1.0.0.21"},
            {},
            "built by TensorRT-RTX 1.0.0.21, and this machine has",
        ),
        ({}, {"sm": 89}, "built for SM 86, and Stand-in GPU is SM 89"),
        ({"sm": None}, {"sm": 75}, "built for SM 80 or later, and Stand-in GPU is SM 75"),
        ({}, {"cuda_version": 11080}, "newer than the driver's CUDA 11.8"),
    ],
)
def test_an_engine_for_another_machine_is_named(tmp_path, changes, machine, cause):
    bundle, result = built()
    copy_of(result.engine, tmp_path, **changes)
    with stand_in_gpu(**machine):
        assert cause in refusal("parity", bundle.folder, "--engine", tmp_path, status=3)


def test_a_plan_that_tensorrt_rejects_gives_its_reason(device, tmp_path):
    bundle, result = built()
    (tmp_path / "model.engine").write_bytes(b"from elsewhere")
    Engine.seal(tmp_path, result.engine.manifest)
    line = refusal("parity", bundle.folder, "--engine", tmp_path, status=3)
    assert "(Serialization assertion failed); build it again" in line
