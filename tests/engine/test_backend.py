"""The TensorRT backend's buffers, contexts and CUDA graphs, for real engines on the simulator."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.bundles import Rows
from tests.cli.running import refusal, run
from tests.engine.engines import built, copy_of, needs_rtx
from tests.engine.runtime import gpu_with_tensorrt, trt
from tests.gpu.models import (
    MODELS,
    TOLERANCES,
    assert_follows_the_cpu,
    bundle_of,
    cases,
    checkpoint_of,
)
from txl_export import InputError, UnavailableError, check_parity
from txl_export.backends.head import sample_batch
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.streams.registry import open_backend
from txl_export.tasks.timing import time_backends
from txl_export.tensorrt.backend import TensorRtBackend
from txl_export.tensorrt.manifest import Engine

pytestmark = needs_rtx
either_attention = pytest.mark.parametrize("attention", ["native", "plugin"])

QUICK = [
    ("native", "plain", "fp32"),
    ("plugin", "plain", "fp32"),
    ("native", "odd", "int4"),
    ("plugin", "xlnet without memory", "fp32"),
]
_KINDS = [
    (a, m) for a in ("native", "plugin") for m in MODELS if a == "native" or "hidden" not in m
]
_PRECISIONS = dict.fromkeys(("odd", "projected", "xlnet"), TOLERANCES)
_PRECISIONS["hidden memory"] = "fp32", "fp16", "bf16"  # `build` refuses the others
EVERY = [(a, m, p) for a, m in _KINDS for p in _PRECISIONS.get(m, ["fp32"])]
EVERY.append(("native", "xlnet with hidden memory", "bf16"))


@pytest.fixture
def gpu():
    with gpu_with_tensorrt() as gpu:
        yield gpu


def backend_of(attention="native", whole=False):
    bundle, result = built(attention)
    return TensorRtBackend(bundle, result.engine.folder, whole=whole)


def follows(backend, lengths, **options):
    assert_follows_the_cpu(backend, bundle_of(), lengths, **options)


def counted(gpu, work):
    """The calls that queue or allocate anything, and the bytes up, down and within the device."""
    gpu.reset_counts()
    work()
    calls = {name: n for name, n in gpu.calls.items() if not name.startswith(("cuEvent", "cuCtx"))}
    return calls, *(gpu.bytes[way] for way in ("up", "down", "within"))


def one_token(pool, slots):
    return pool.step(slots, np.ones((len(slots), 1), np.int64), np.ones(len(slots), np.int64))


def test_parity_passes_through_it(gpu):
    report = check_parity(bundle_of(), backend_of("plugin"), checkpoint_of("plain"), turnovers=2)
    assert report.passed, report.summary
    assert report.device == f"Simulated GPU, TensorRT-RTX {trt.__version__}, plugin attention"
    assert gpu.calls["cuGraphLaunch"]


@pytest.mark.parametrize(("attention", "model", "precision"), cases(QUICK, EVERY))
@pytest.mark.parametrize("whole", [False, True], ids=["body", "whole"])
def test_each_kind_of_engine_follows_the_cpu(gpu, attention, model, precision, whole):
    bundle, result = built(attention, model, precision)
    manifest, n_layers = result.engine.manifest, bundle.contract.config.n_layers
    assert (manifest.precision, manifest.plugin_layers) == (
        precision,
        n_layers * (attention == "plugin"),
    )
    assert_follows_the_cpu(TensorRtBackend(bundle, result.engine.folder, whole=whole), bundle)
    assert any(launch.name == "relative_attention" for launch in gpu.launches) == (
        attention == "plugin"
    )


@either_attention
def test_more_streams_than_a_batch_take_several_passes_in_a_pool_that_grows(gpu, attention):
    follows(backend_of(attention), [8, 1, 3], streams=19)
    if attention == "native":  # it has a profile for one token
        assert {(profile, length == 1) for profile, _, length in gpu.enqueued} == {
            (0, False),
            (1, True),
        }


@either_attention
def test_a_steady_token_is_one_graph_one_wait_and_under_1_kb_each_way_for_each_row(gpu, attention):
    pool = backend_of(attention).pool
    slots = [pool.take() for _ in range(3)]

    def generate():
        distributions = one_token(pool, slots).next_tokens(range(3))
        sample_batch(distributions, [Rule(0.8, top_p=0.9)] * 3, [Uniforms(0)] * 3)

    generate()
    calls, uploaded, downloaded, _ = counted(gpu, generate)
    queued = {name: n for name, n in calls.items() if not name.startswith("cuMemcpy")}
    assert queued == {"cuGraphLaunch": 1, "cuLaunchKernel": 2, "cuStreamSynchronize": 1}
    assert max(uploaded, downloaded) < 1000 * 3


@either_attention
def test_candidates_are_scored_together_and_leave_the_stream_as_it_was(gpu, attention):
    pools = backend_of(attention).pool, open_backend(bundle_of(), "onnxruntime").pool
    ids, targets = np.random.default_rng(0).integers(0, 50, (2, 10, 8))
    slots = [pool.take() for pool in pools]
    for pool, slot in zip(pools * 2, slots * 2, strict=True):
        pool.step([slot], ids[:1], np.array([8]))
    before = pools[0].memory(slots[0]).tensors
    gpu.enqueued.clear()
    got, wanted = (
        p.peek(s, ids, np.arange(10) % 9, targets) for p, s in zip(pools, slots, strict=True)
    )
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(pools[0].memory(slots[0]).tensors, before)
    assert {batch for _, batch, _ in gpu.enqueued} == {8, 2}
    assert len(pools[0]) == 1


def test_reading_computes_no_head_and_never_waits(gpu):
    pool = backend_of().pool
    pool.step([pool.take()], np.arange(8)[None], np.array([8])).next_token(0)
    assert ([launch.name for launch in gpu.launches], gpu.waits) == (["remember"], 0)


@either_attention
def test_a_change_of_batch_stays_on_the_device_and_keeps_the_graphs(gpu, attention):
    backend = backend_of(attention)
    pool, state_bytes = backend.pool, backend.pool.state_bytes - 8
    slots = [pool.take() for _ in range(6)]
    one_token(pool, slots[:4])
    steady = counted(gpu, lambda: one_token(pool, slots[3::-1]))
    changed = counted(gpu, lambda: one_token(pool, [slots[5], *slots[:3]]))
    assert changed[1:3] == steady[1:3] == (steady[1], 0)
    assert changed[0].keys() == {"cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoDAsync"}
    # Native attention wants its rows side by side, so one stream leaves and one comes.
    assert changed[3] - steady[3] == 2 * state_bytes * (attention == "native")
    assert counted(gpu, lambda: pool.fork(slots[0]))[1:] == (0, 0, state_bytes)


def test_tensorrt_itself_needs_no_runtime_config(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("txl_export.tensorrt.backend.load_library", lambda name: trt)
    monkeypatch.delattr(trt, "DynamicShapesKernelSpecializationStrategy")
    bundle, result = built()
    engine = copy_of(result.engine, tmp_path, library="tensorrt")
    follows(open_backend(bundle, engine=engine.folder), [8] * 3)
    assert gpu.calls["cuGraphLaunch"]


def test_a_capture_that_fails_is_reported_and_loses_no_step(gpu):
    backend = backend_of()
    gpu.error, gpu.only_in_capture = "operation not permitted when capturing", True
    follows(backend, [8] * 3)
    assert backend.device.endswith("without CUDA graphs (capture failed)")
    assert not gpu.calls["cuGraphLaunch"]


def test_threads_share_a_backend(gpu):
    backend = backend_of("plugin")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: follows(backend, [8, 1], seed=seed), range(3)))


def test_a_backend_frees_what_it_allocated(gpu):
    pool = backend_of().pool
    follows(SimpleNamespace(pool=pool, gives_hidden=True), [8, 1])
    pool.fork(pool.take())
    del pool
    gc.collect()
    assert not gpu.memory.allocations
    assert gpu.calls["cuGraphExecDestroy"] == gpu.calls["cuGraphInstantiateWithFlags"] == 2


def test_a_prediction_in_a_reference_cycle_gives_its_memory_back_intact(gpu):
    pool = backend_of().pool
    cycle = [one_token(pool, [pool.take()])]
    cycle.append(cycle)
    wanted = cycle[0].hidden()
    del cycle
    gc.collect()
    np.testing.assert_array_equal(one_token(pool, [pool.take()]).hidden(), wanted)


def test_a_folder_with_no_body_runs_its_whole_engine(gpu, tmp_path):
    bundle, result = built()
    copy_of(result.engine, tmp_path, body=False)
    backend = open_backend(bundle, engine=tmp_path)
    follows(backend, [8, 1])
    assert not backend.gives_hidden


def test_a_library_in_an_engines_folder_is_never_loaded_to_run_it(gpu, tmp_path, monkeypatch):
    bundle, result = built("plugin")
    (tmp_path / "libtxl_plugin.so").write_text("anyone's program")
    copy_of(result.engine, tmp_path, plugin_library=True, needs_python=False)
    monkeypatch.setattr(trt.IPluginRegistry, "load_library", lambda *_: pytest.fail("it was"))
    follows(open_backend(bundle, engine=tmp_path), [8])


def test_timings_come_with_and_without_transfers(gpu):
    for task in ("score", "sample"):
        (timing,) = time_backends([backend_of()], batch=2, segment_len=1, steps=2, task=task)
        assert timing.device_p50_ms == pytest.approx(0.25)


def test_score_gives_the_cpus_losses(gpu, tmp_path):
    bundle, result = built("plugin")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 50, (3, 20)))
    command = "score", bundle.folder, "--ids", tmp_path / "ids.npy", "--json"
    got, wanted = run(*command, "--engine", result.engine.folder), run(*command)
    assert json.loads(got.stdout)["nll"] == pytest.approx(
        json.loads(wanted.stdout)["nll"], abs=1e-5
    )
    assert gpu.enqueued


def test_a_full_pool_a_full_device_and_a_failed_step_are_explained_and_lose_nothing(gpu, tmp_path):
    bundle, result = built("plugin")
    copy_of(result.engine, tmp_path, max_streams=12)
    backend = open_backend(bundle, engine=tmp_path)
    state = Rows(backend, 9)
    state.step([[1]] * 9)
    before = state.memory(8).tensors
    gpu.failures["cuMemAlloc"] = "OUT_OF_MEMORY"
    with pytest.raises(UnavailableError, match="use fewer streams"):
        Rows(backend)
    gpu.failures.clear()
    with pytest.raises(InputError, match=r"holds up to 12 streams; .* --max-streams"):
        Rows(backend, 4)
    gpu.error = "illegal address"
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
        ({}, {"sm": 89}, "built for SM 86, and Simulated GPU is SM 89"),
        ({"sm": None}, {"sm": 87}, "built for SM 80, 86, 89, 120, 121, and Simulated GPU is SM 87"),
        ({}, {"cuda_version": (11, 8)}, "newer than the driver's CUDA 11.8"),
    ],
)
def test_an_engine_for_another_machine_is_named(tmp_path, changes, machine, cause):
    bundle, result = built()
    copy_of(result.engine, tmp_path, **changes)
    with gpu_with_tensorrt(**machine):
        assert cause in refusal("parity", bundle.folder, "--engine", tmp_path, status=3)


def test_a_plan_that_tensorrt_rejects_gives_its_reason(gpu, tmp_path):
    bundle, result = built()
    copy_of(result.engine, tmp_path)
    (tmp_path / "body.engine").write_bytes(b"from elsewhere")
    Engine.seal(tmp_path, result.engine.manifest)
    line = refusal("parity", bundle.folder, "--engine", tmp_path, status=3)
    assert "(Serialization assertion failed); build it again" in line
