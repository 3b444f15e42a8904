"""`fused-cuda`'s compiled kernels on the simulator, and through it the pool and head of engines."""

import itertools

import numpy as np
import pytest

from benchmarks.kernel_resources import resources_of
from tests.bundles import Rows, scratch_folder
from tests.cli.running import refusal
from tests.gpu.models import (
    MODELS,
    TOLERANCES,
    assert_follows_the_cpu,
    bundle_of,
    cases,
    checkpoint_of,
)
from tests.simulator import SimulatedGpu
from tests.tiny import reference_nll
from tests.upstream import NAMES, expected, lengths_of, needs_upstream
from txl_export import CheckError, Sampler, UnavailableError, export_bundle, load, load_checkpoint
from txl_export.backends import Distribution
from txl_export.backends.cuda import device, weights
from txl_export.backends.head import sample_batch
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.streams.registry import open_backend

RULES = [
    *(Rule(temperature) for temperature in (1.0, 0.5, 3.0, 1e-40)),
    *(Rule(top_k=k) for k in (1, 2, 1000)),
    *(Rule(top_p=p) for p in (0.2, 0.97)),
    Rule(0.7, 5),
    Rule(2.0, 40, 0.8),
    Rule(1.5, top_p=0.6),
]
QUICK = [("projected", "fp32"), ("odd", "int4"), ("hidden memory", "fp32")]


@pytest.fixture
def launched(monkeypatch):
    """Each kernel that a test launches is also checked for spills, by its cubin."""
    kernels, launch = set(), device.launch
    monkeypatch.setattr(device, "launch", lambda k, *rest: kernels.add(k) or launch(k, *rest))
    yield kernels
    assert [k.name for k in kernels if resources_of(k).spilled_bytes] == []


pytestmark = pytest.mark.usefixtures("launched")


def pool_of(model, precision="fp32"):
    return open_backend(bundle_of(model, precision), "fused-cuda").pool


def one_token(pool, count=1):
    slots = [pool.take() for _ in range(count)]
    return pool.step(slots, np.arange(count)[:, None] % 50, np.ones(count, np.int64))


@pytest.mark.parametrize(
    ("model", "precision"), cases(QUICK, itertools.product(MODELS, TOLERANCES))
)
def test_every_kind_of_model_follows_the_cpu(gpu, model, precision):
    bundle = bundle_of(model, precision)
    assert_follows_the_cpu(open_backend(bundle, "fused-cuda"), bundle)
    assert gpu.calls["cuGraphLaunch"]


_EVERY = itertools.product(("odd", "projected"), TOLERANCES, (75, 80, 90, 120))


@pytest.mark.parametrize(
    ("model", "precision", "sm"),
    cases([("odd", "int4", 86)], (case for case in _EVERY if case[1:] != ("bf16", 75))),
)
def test_a_large_batch_takes_the_wide_tiles_on_each_chip(launched, model, precision, sm):
    bundle = bundle_of(model, precision)
    with SimulatedGpu(sm, multiprocessors=1):
        assert_follows_the_cpu(open_backend(bundle, "fused-cuda"), bundle, [8, 1], streams=20)
    assert sm == 75 or {k.name for k in launched if k.rows == 64} == {"linear", "cluster_logits"}


@pytest.mark.parametrize("model", ["tails", "projected"])
def test_a_step_is_five_launches_a_layer_plus_four_and_one_wait(model):
    """Keys are split, as they are for one token on a real chip."""
    ids, pool_size = np.random.default_rng(0).integers(0, MODELS[model]["vocab_size"], (3, 19)), 3
    most, losses = 5 * 2 + 4, []
    with SimulatedGpu(multiprocessors=100) as gpu:
        streams = Rows(open_backend(bundle_of(model), "fused-cuda"), pool_size)
        for start in range(0, 18, 6):
            gpu.reset_counts()
            losses.append(
                streams.step(ids[:, start : start + 6], ids[:, start + 1 : start + 7]).nll()
            )
            assert (len(gpu.launches) <= most, gpu.waits) == (True, 1)
        assert (gpu.calls["cuGraphLaunch"], gpu.calls["cuMemAlloc"]) == (1, 0)
        for rule in Rule(), Rule(0.8, 40, 0.9):
            gpu.reset_counts()
            distributions = streams.step(ids[:, :1]).next_tokens(range(pool_size))
            sample_batch(distributions, [rule] * pool_size, [Uniforms(0)] * pool_size)
            assert (len(gpu.launches), gpu.waits, gpu.launches[-1].name) == (most, 1, "sample")
            assert max(gpu.bytes["up"], gpu.bytes["down"]) < 1000 * pool_size
    wanted = reference_nll(checkpoint_of(model).model(), ids, 6)
    np.testing.assert_allclose(np.concatenate(losses, 1), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("model", "per_layer"), cases([("hidden memory", 6)], [("agent", 7)]))
def test_hidden_memories_and_gates_take_more(gpu, model, per_layer):
    pool = pool_of(model)
    segment = np.zeros((1, 1, 5), np.float32) if model == "agent" else np.zeros((1, 1), np.int64)
    pool.step([pool.take()], segment, np.array([1]))
    assert len(gpu.launches) - 2 * per_layer == (4 if model == "agent" else 2)
    assert gpu.waits == 0


@needs_upstream
@pytest.mark.parametrize("name", cases(["hf-safetensors"], NAMES))
def test_it_gives_upstreams_losses(gpu, name):
    path, record = expected(name)
    checkpoint, run = load_checkpoint(path), record["runs"][-1]
    bundle = export_bundle(checkpoint, scratch_folder(), target="onnx", **lengths_of(run)).bundle
    ids, size = np.array(record["tokens"]), run["segment_len"]
    streams = Rows(open_backend(bundle, "fused-cuda"), len(ids))
    most, wanted = 5 * checkpoint.config.n_layers + 4, np.array(run["nll"])
    for start in range(0, ids.shape[1] - 1, size):
        gpu.reset_counts()
        piece = ids[:, start : start + size + 1]
        losses = streams.step(piece[:, :-1], piece[:, 1:]).nll()
        np.testing.assert_allclose(losses, wanted[:, start : start + size], atol=1e-4)
        assert (len(gpu.launches) <= most, gpu.waits) == (True, 1)


def set_biases(monkeypatch, **biases):
    def read(entry, *dtype):
        return (
            np.float32(biases[entry.name]) if entry.name in biases else weights.read(entry, *dtype)
        )

    monkeypatch.setattr("txl_export.backends.cuda.head.read", read)


def assert_samples_as_the_host(there, rules):
    """All in one launch, each with a seed of its own."""
    here = Distribution(there.first, there.clusters[1:], there._within)
    seeds = range(len(rules))
    got = sample_batch([there] * len(rules), rules, [Uniforms(seed) for seed in seeds])
    assert got == [
        here.sample(rule, Uniforms(seed)) for rule, seed in zip(rules, seeds, strict=True)
    ]
    return here, got


@pytest.mark.parametrize(
    ("model", "precision"),
    cases([("projected", "fp32"), ("odd", "fp32")], [("odd", p) for p in TOLERANCES]),
)
def test_samples_and_top_tokens_are_the_hosts(gpu, monkeypatch, model, precision):
    set_biases(monkeypatch, tails_bias=[4.0, 7.0] if model == "odd" else [1.0, 2.0])
    there = one_token(pool_of(model, precision)).next_token(0)
    here, tokens = assert_samples_as_the_host(there, RULES + RULES[:3] * 6)
    assert (
        len({np.searchsorted([ids.stop for ids in there.clusters], t, "right") for t in tokens}) > 1
    )
    for k in (1, 12, 99):
        np.testing.assert_array_equal(there.top(k)[0], here.top(k)[0])
        np.testing.assert_allclose(there.top(k)[1], here.top(k)[1], atol=1e-5)


def after_zeros(model):
    """The distribution whose logits are the head's biases."""
    head = pool_of(model).head
    return head.distribution(head.upload(np.zeros((1, 32), np.float32)))


def test_ties_and_impossible_tokens_rank_as_on_the_host(gpu, monkeypatch):
    set_biases(monkeypatch, head_bias_0=np.tile([0.0, -np.inf, -1.0, 0.0, -1.0], 10))
    there = after_zeros("plain")
    rules = [Rule(), Rule(top_k=1), Rule(top_k=23), Rule(top_p=0.5), Rule(top_k=45)]
    here, _ = assert_samples_as_the_host(there, rules * 4)
    np.testing.assert_array_equal(there.top(44)[0], here.top(44)[0])


@pytest.mark.parametrize("rule", [Rule(), Rule(top_k=2)])
def test_a_distribution_with_a_nan_is_refused(gpu, monkeypatch, rule):
    set_biases(monkeypatch, head_bias_0=[np.nan] + [0.0] * 49)
    there = after_zeros("plain")
    with pytest.raises(CheckError, match="not finite"):
        there.sample(rule, Uniforms(0))


def test_a_tail_that_nobody_needs_is_not_read(gpu, monkeypatch):
    """Its table is freed, so reading it is a fault. One row in ten goes to the first tail."""
    set_biases(monkeypatch, tails_bias=[3.0, -20.0])
    there = after_zeros("tails")
    here = Distribution.of(there.log_probs(), there.clusters)
    for seed in range(40):  # alone, so that no neighbour's need has the tails computed
        if (wanted := here.sample(Rule(), Uniforms(seed))) >= 150:
            assert there.sample(Rule(), Uniforms(seed)) == wanted
            break
    else:
        pytest.fail("no seed reached a tail")
    table = there.head._parts.parts[-1][0].values.address
    size = gpu.memory.allocations.pop(table)
    for rule in Rule(), Rule(0.7), Rule(top_k=1):
        assert there.sample(rule, Uniforms(1)) == here.sample(rule, Uniforms(1))
    assert there.head.losses(there.vector, np.array([155])) == pytest.approx(
        -here.log_prob(155), abs=1e-5
    )
    gpu.memory.allocations[table] = size


def test_a_prediction_outlives_other_steps_and_its_own_slot(gpu):
    pool, ids, length = pool_of("plain"), np.array([[3, 4]]), np.array([2])
    steps = [pool.step([pool.take()], x, length, ids) for x in (ids, ids + 1, ids)]
    later = steps[0].next_token(0)
    np.testing.assert_array_equal(steps[0].nll(), steps[2].nll())
    assert (steps[0].nll() != steps[1].nll()).all()
    wanted = steps.pop().next_token(0).log_probs()
    steps.clear()
    pool.step([pool.take()], ids + 2, length)
    np.testing.assert_array_equal(later.log_probs(), wanted)


def test_a_restored_stream_is_sampled_beside_one_whose_last_norm_is_still_to_come(gpu):
    pool = pool_of("plain")
    prediction = one_token(pool, 70)
    live = prediction.next_token(69)
    restored = pool.head.distribution(pool.head.upload(prediction.hidden()[69]))
    assert live.vector.owners[0].n_bytes == 4 * 32  # and not all 70 rows
    wanted = Distribution(live.first).sample(Rule(), Uniforms(5))
    assert sample_batch([live, restored], [Rule()] * 2, [Uniforms(5), Uniforms(5)]) == [wanted] * 2


def test_the_scheduler_waits_once_a_token_for_all_its_streams(gpu):
    prompts = [[1, 2], [3], [4, 5], [6]]
    model = load(bundle_of("tails"), backend="fused-cuda")
    gpu.reset_counts()
    got = model.complete(prompts, max_tokens=3, sampler=Sampler(seed=1))
    assert gpu.waits == 3
    assert got == load(bundle_of("tails")).complete(prompts, max_tokens=3, sampler=Sampler(seed=1))


def test_what_it_cannot_run_is_named():
    for sm, precision, cause in (70, "fp16", "not SM 70"), (75, "bf16", "no bf16 arithmetic"):
        with SimulatedGpu(sm), pytest.raises(UnavailableError, match=cause):
            pool_of("xlnet", precision)
    assert "doctor" in refusal("parity", bundle_of().folder, "--backend", "fused-cuda", status=3)
