"""The TensorRT backend's buffers, contexts and CUDA graphs, on a stand-in for the device."""

import gc
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.bundles import Rows, tiny_bundle
from tests.cli.running import refusal, run
from tests.engine.engines import QUANTIZED, built, copy_of, needs_rtx
from tests.engine.stand_in_tensorrt import stand_in_gpu, trt
from tests.plugin.following import ADAPTIVE, assert_follows_the_cpu
from tests.plugin.graphs import cpu_session, fresh_state
from tests.tiny import AGENT, XLNET
from txl_export import InputError, UnavailableError, check_parity
from txl_export.backends.draws import Rule, Uniforms
from txl_export.streams.registry import open_backend
from txl_export.tasks.timing import time_backends
from txl_export.tensorrt.backend import TensorRtBackend
from txl_export.tensorrt.manifest import Engine

pytestmark = needs_rtx
either_attention = pytest.mark.parametrize("attention", ["native", "plugin"])


@pytest.fixture
def device():
    with stand_in_gpu() as device:
        yield device


def backend_of(attention="native", whole=False, **options):
    bundle, result = built(attention, **options)
    return TensorRtBackend(bundle, result.engine.folder, whole=whole)


def follows(backend, lengths, **options):
    assert_follows_the_cpu(backend, tiny_bundle()[0], lengths, **options)


def counted(device, work):
    """The calls that queue or allocate anything, and the bytes up, down and within the device."""
    device.calls.clear()
    device.uploaded = device.downloaded = device.copied = 0
    work()
    waits = ("cuEvent", "cuCtx", "cuStream")
    calls = Counter(name for name in device.calls if not name.startswith(waits))
    return calls, device.uploaded, device.downloaded, device.copied


def one_token(pool, slots):
    return pool.step(slots, np.ones((len(slots), 1), np.int64), np.ones(len(slots), np.int64))


@pytest.mark.parametrize(
    ("attention", "whole"), [("native", False), ("plugin", False), ("plugin", True)]
)
def test_parity_passes_through_it(device, attention, whole):
    bundle, checkpoint = tiny_bundle()
    report = check_parity(bundle, backend_of(attention, whole), checkpoint, turnovers=2)
    assert report.passed, report.summary
    assert f"Stand-in GPU, TensorRT-RTX {trt.__version__}, {attention} attention" == report.device
    assert "cuGraphLaunch" in device.calls


@pytest.mark.parametrize(
    ("attention", "options", "atol"),
    [
        ("native", ADAPTIVE, 1e-4),
        ("plugin", {"precision": "fp16"}, 3e-2),
        ("native", {"memory": "hidden"}, 1e-4),
        ("plugin", AGENT | {"input_kind": "embeddings", "output_kind": "hidden"}, 1e-4),
        ("native", XLNET | {"output_kind": "hidden"}, 1e-4),
    ],
    ids=["adaptive", "fp16", "hidden", "agent", "xlnet"],
)
@pytest.mark.parametrize("whole", [False, True], ids=["body", "whole"])
def test_each_kind_of_model_follows_the_cpu(device, attention, options, atol, whole):
    backend = backend_of(attention, whole, **options)
    assert_follows_the_cpu(backend, tiny_bundle(**options)[0], [8, 7, 1, 8, 7], atol=atol)


@pytest.mark.parametrize(("attention", "precision"), [("native", "int4"), ("plugin", "int8")])
@pytest.mark.parametrize("whole", [False, True], ids=["body", "whole"])
def test_quantized_engines_lose_no_more_than_fp16_does(device, attention, precision, whole):
    """model.onnx has the same rounded weights, and fp32 activations."""
    options = QUANTIZED | {"precision": precision}
    backend, bundle = backend_of(attention, whole, **options), tiny_bundle(**options)[0]
    ids = np.random.default_rng(0).integers(0, QUANTIZED["vocab_size"], (2, 2, 9))
    portable, state = cpu_session(bundle, bundle.path("model.onnx").read_bytes()), Rows(backend, 2)
    memories = fresh_state(bundle.contract, 2)
    for tokens, targets in zip(ids[..., :-1], ids[..., 1:], strict=True):
        outputs = portable({"tokens": tokens, "lengths": np.full((2, 1), 8), **memories})
        memories = {name: outputs[f"new_{name}"] for name in memories}
        wanted = -np.take_along_axis(outputs["log_probs"], targets[..., None], 2)[..., 0]
        np.testing.assert_allclose(state.step(tokens, targets=targets).nll(), wanted, atol=3e-2)


@either_attention
def test_more_streams_than_a_batch_take_several_passes_in_a_pool_that_grows(device, attention):
    follows(backend_of(attention), [8, 1, 1, 3, 1, 5], streams=19)
    assert {profile for profile, _, length in device.enqueued if length == 1} == {1}
    assert {profile for profile, _, length in device.enqueued if length > 1} == {0}


@either_attention
@pytest.mark.parametrize("batch", [1, 3])
def test_a_steady_token_is_one_graph_and_under_1_kb_each_way_for_each_row(device, attention, batch):
    pool, uniforms = backend_of(attention).pool, Uniforms(0)
    slots = [pool.take() for _ in range(batch)]

    def generate():
        for distribution in one_token(pool, slots).next_tokens(range(batch)):
            distribution.sample(Rule(0.8, top_p=0.9), uniforms)

    generate()
    calls, uploaded, downloaded, _ = counted(device, generate)
    assert calls["cuGraphLaunch"] == 1
    assert calls["cuLaunchKernel"] == 2 + 2 * batch  # logits and their sum, then each row's draw
    assert all(name.startswith(("cuGraphLaunch", "cuLaunchKernel", "cuMemcpy")) for name in calls)
    assert max(uploaded, downloaded) < 1000 * batch


@either_attention
def test_candidates_are_scored_together_and_leave_the_stream_as_it_was(device, attention):
    pools = backend_of(attention).pool, open_backend(tiny_bundle()[0], "onnxruntime").pool
    ids, targets = np.random.default_rng(0).integers(0, 50, (2, 10, 8))
    slots = [pool.take() for pool in pools]
    for pool, slot in zip(pools * 2, slots * 2, strict=True):
        pool.step([slot], ids[:1], np.array([8]))
    before = pools[0].memory(slots[0]).tensors
    device.enqueued.clear()
    got, wanted = (
        p.peek(s, ids, np.arange(10) % 9, targets) for p, s in zip(pools, slots, strict=True)
    )
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(pools[0].memory(slots[0]).tensors, before)
    assert {batch for _, batch, _ in device.enqueued} == {8, 2}
    assert len(pools[0]) == 1


def test_reading_computes_no_head_and_a_tail_runs_only_when_it_is_needed(device):
    pool = backend_of(**ADAPTIVE).pool
    slots, ids, length = [pool.take()], np.arange(8)[None], np.array([8])

    def launches(work):
        device.launches.clear()
        work()
        return [kernel.name for kernel, _ in device.launches if kernel.name != "remember"]

    assert launches(lambda: pool.step(slots, ids, length).next_token_later(0)) == []
    assert device.downloaded == 0
    for targets, clusters in [(ids, 1), (ids + 5, 2), (ids * 8, 3)]:
        assert launches(pool.step(slots, ids, length, targets).nll).count("summarize") == clusters


@either_attention
def test_a_change_of_batch_stays_on_the_device_and_keeps_the_graphs(device, attention):
    backend = backend_of(attention)
    pool, state_bytes = backend.pool, backend.pool.state_bytes - 8
    slots = [pool.take() for _ in range(6)]
    one_token(pool, slots[:4])
    steady = counted(device, lambda: one_token(pool, slots[3::-1]))
    changed = counted(device, lambda: one_token(pool, [slots[5], *slots[:3]]))
    assert changed[1:3] == steady[1:3] == (steady[1], 0)
    assert changed[0].keys() == {"cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoDAsync"}
    # Native attention wants its rows side by side, so one stream leaves and one comes.
    assert changed[3] - steady[3] == 2 * state_bytes * (attention == "native")
    assert counted(device, lambda: pool.fork(slots[0]))[1:] == (0, 0, state_bytes)


def test_tensorrt_itself_needs_no_runtime_config(device, monkeypatch, tmp_path):
    monkeypatch.setattr("txl_export.tensorrt.loaded.load_library", lambda name: trt)
    monkeypatch.delattr(trt, "DynamicShapesKernelSpecializationStrategy")
    bundle, result = built()
    engine = copy_of(result.engine, tmp_path, library="tensorrt")
    follows(open_backend(bundle, engine=engine.folder), [8] * 4)
    assert "cuGraphLaunch" in device.calls


def test_a_capture_that_fails_is_reported_and_loses_no_step(device):
    backend = backend_of()
    device.error, device.only_in_capture = "operation not permitted when capturing", True
    follows(backend, [8] * 4)
    assert backend.device.endswith("without CUDA graphs (capture failed)")
    assert "cuGraphLaunch" not in device.calls


def test_threads_share_a_backend(device):
    backend = backend_of("plugin")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: follows(backend, [8, 1, 1], seed=seed), range(3)))


def test_a_backend_frees_what_it_allocated(device):
    pool = backend_of().pool
    follows(SimpleNamespace(pool=pool, gives_hidden=True), [8, 1])
    pool.fork(pool.take())
    del pool
    gc.collect()
    device.cuStreamSynchronize(None)  # work that was still queued would touch freed memory
    assert not device.allocations
    assert not device.pinned
    assert device.calls.count("cuGraphExecDestroy") == device.calls.count("cuGraphInstantiate") == 2


def test_a_prediction_in_a_reference_cycle_gives_its_memory_back_intact(device):
    pool = backend_of().pool
    cycle = [one_token(pool, [pool.take()])]
    cycle.append(cycle)
    wanted = cycle[0].hidden()
    del cycle
    gc.collect()
    np.testing.assert_array_equal(one_token(pool, [pool.take()]).hidden(), wanted)


def test_a_folder_of_the_first_format_runs_its_whole_engine(device, tmp_path):
    bundle, result = built()
    copy_of(result.engine, tmp_path, body=None)
    assert json.loads((tmp_path / "engine.json").read_text())["version"] == 1
    backend = open_backend(bundle, engine=tmp_path)
    follows(backend, [8, 1])
    assert not backend.gives_hidden


def test_timings_come_with_and_without_transfers(device):
    for task in ("score", "sample"):
        (timing,) = time_backends([backend_of()], batch=2, segment_len=1, steps=2, task=task)
        assert timing.device_p50_ms == pytest.approx(0.25)


def test_score_gives_the_cpus_losses(device, tmp_path):
    bundle, result = built("plugin")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 50, (3, 20)))
    command = "score", bundle.folder, "--ids", tmp_path / "ids.npy", "--json"
    got, wanted = run(*command, "--engine", result.engine.folder), run(*command)
    assert json.loads(got.stdout)["nll"] == pytest.approx(
        json.loads(wanted.stdout)["nll"], abs=1e-5
    )
    assert device.enqueued


def test_a_full_pool_a_full_device_and_a_failed_step_are_explained_and_lose_nothing(
    device, tmp_path
):
    bundle, result = built("plugin")
    copy_of(result.engine, tmp_path, body=replace(result.engine.manifest.body, max_streams=12))
    backend = open_backend(bundle, engine=tmp_path)
    state = Rows(backend, 9)
    state.step([[1]] * 9)
    before = state.memory(8).tensors
    device.failures["cuMemAlloc"] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(UnavailableError, match="use fewer streams"):
        Rows(backend)
    device.failures.clear()
    with pytest.raises(InputError, match=r"holds up to 12 streams; .* max_streams"):
        Rows(backend, 4)
    device.error = "illegal address"
    with pytest.raises(UnavailableError, match=r"couldn't run the step \(illegal address\)"):
        state.step([[1, 2]] * 9)
    np.testing.assert_array_equal(state.memory(8).tensors, before)


@pytest.mark.parametrize(
    ("changes", "machine", "cause"),
    [
        (
            {"library_version": "1.0.0.21"},
            {},
            "built by TensorRT-RTX 1.0.0.21, and this machine has",
        ),
        ({}, {"sm": 89}, "built for SM 86, and Stand-in GPU is SM 89"),
        ({"sm": None}, {"sm": 87}, "built for SM 80, 86, 89, 120, 121, and Stand-in GPU is SM 87"),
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
    copy_of(result.engine, tmp_path)
    (tmp_path / "body.engine").write_bytes(b"from elsewhere")
    Engine.seal(tmp_path, result.engine.manifest)
    line = refusal("parity", bundle.folder, "--engine", tmp_path, status=3)
    assert "(Serialization assertion failed); build it again" in line
