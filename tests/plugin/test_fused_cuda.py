"""`fused-cuda` in Triton's interpreter, and through it the pool and head that engines share."""

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton is not installed")

import torch

from tests.bundles import tiny_bundle
from tests.cli.running import refusal
from tests.plugin.following import ADAPTIVE, assert_follows_the_cpu
from tests.plugin.torch_stand_in import torch_stand_in
from tests.tiny import AGENT, FORK, XLNET
from txl_export import CheckError, InputError, UnavailableError
from txl_export.backends import Distribution
from txl_export.backends.cuda.distribution import DeviceDistribution
from txl_export.backends.cuda.kernels import routines
from txl_export.backends.draws import Rule, Uniforms
from txl_export.streams.registry import open_backend

VECTORS = {"input_kind": "embeddings", "output_kind": "hidden"}
RULES = [
    Rule(), Rule(0.5), Rule(3.0), Rule(1e-40), Rule(top_k=1), Rule(0.7, 5), Rule(2.0, 40, 0.8),
    Rule(top_k=1000), Rule(top_p=0.2), Rule(top_p=0.97), Rule(1.5, top_p=0.6),
]  # fmt: skip


@pytest.fixture
def graphs():
    with torch_stand_in() as graphs:
        yield graphs


@pytest.fixture
def small_blocks(monkeypatch):
    """So that tiny clusters take several blocks, as real ones do."""
    monkeypatch.setattr(routines, "BLOCK", 16)
    for routine in routines.SCANS:
        monkeypatch.setitem(routine.constants, "BLOCK", 16)


def first_step(**options):
    backend = open_backend(tiny_bundle(**options)[0], "fused-cuda")
    return backend.pool.step([backend.pool.take()], np.array([[3]]), np.array([1]))


@pytest.mark.parametrize(
    ("options", "atol"),
    [(ADAPTIVE, 1e-4), ({**FORK, "precision": "fp16"}, 3e-2), (AGENT | VECTORS, 1e-4)],
    ids=["adaptive", "fork-fp16", "agent"],
)
def test_it_follows_the_cpu_from_its_graphs(graphs, options, atol):
    bundle, _ = tiny_bundle(**options)
    assert_follows_the_cpu(open_backend(bundle, "fused-cuda"), bundle, [8, 7, 1, 8, 7], atol=atol)
    assert graphs.replays >= 2


def test_samples_and_top_tokens_are_the_hosts_and_use_the_same_uniforms(graphs, small_blocks):
    there = first_step(**ADAPTIVE).next_token(0)
    here = Distribution.of(there.log_probs(), there.clusters, np.array([*there.totals.values()]))
    clusters = set()
    for seed, rule in enumerate(RULES + RULES[:3] * 4):
        uniforms = Uniforms(seed), Uniforms(seed)
        got, wanted = (d.sample(rule, u) for d, u in zip((there, here), uniforms, strict=True))
        assert (got, uniforms[0].take()) == (wanted, uniforms[1].take()), rule
        clusters |= {i for i, ids in enumerate(there.clusters) if got in ids}
    assert clusters == {0, 1, 2}
    for k in (1, 12, 99):
        np.testing.assert_array_equal(there.top(k)[0], here.top(k)[0])
        np.testing.assert_allclose(there.top(k)[1], here.top(k)[1], atol=1e-6)


def distribution_of(head, logits):
    logits = np.asarray(logits, np.float32)
    span = head.device.allocate(logits.nbytes)
    head.device.upload(span, logits)
    total = np.logaddexp.reduce(logits, keepdims=True)
    return DeviceDistribution(head, span, 0, span, total), Distribution(logits - total)


def test_ties_and_impossible_tokens_rank_as_on_the_host(graphs, small_blocks):
    logits = np.tile([0.0, -np.inf, -1.0, 0.0, -1.0], 10)
    there, here = distribution_of(first_step()._head, logits)
    for seed, rule in enumerate(
        [Rule(), Rule(top_k=1), Rule(top_k=23), Rule(top_p=0.5), Rule(top_k=45)]
    ):
        assert there.sample(rule, Uniforms(seed)) == here.sample(rule, Uniforms(seed)), rule
    np.testing.assert_array_equal(there.top(44)[0], here.top(44)[0])


@pytest.mark.parametrize("rule", [Rule(), Rule(top_k=2)])
def test_a_distribution_with_a_nan_is_refused(graphs, rule):
    there, _ = distribution_of(first_step()._head, [np.nan] + [0.0] * 49)
    with pytest.raises(CheckError, match="not finite"):
        there.sample(rule, Uniforms(0))


def test_a_prediction_outlives_other_steps_and_its_own_slot(graphs):
    pool = open_backend(tiny_bundle()[0], "fused-cuda").pool
    ids, length = np.array([[3, 4]]), np.array([2])
    steps = [pool.step([pool.take()], x, length, ids) for x in (ids, ids + 1, ids)]
    later = steps[0].next_token_later(0)
    np.testing.assert_array_equal(steps[0].nll(), steps[2].nll())
    assert (steps[0].nll() != steps[1].nll()).all()
    wanted = steps.pop().next_token(0).log_probs()
    steps.clear()
    pool.step([pool.take()], ids + 2, length)
    np.testing.assert_array_equal(later().log_probs(), wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "int8"}, "no int8 products"),
        ({"memory": "hidden"}, "--memory hidden"),
        (XLNET | {"output_kind": "hidden"}, "is bidirectional"),
        (XLNET | {"output_kind": "hidden", "bidirectional": False}, "token types"),
    ],
)
def test_what_it_cannot_run_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        open_backend(tiny_bundle(**options)[0], "fused-cuda")


def test_an_old_chip_or_none_is_named():
    bundle, _ = tiny_bundle()
    with torch_stand_in(sm=75), pytest.raises(UnavailableError, match="not SM 75"):
        open_backend(bundle, "fused-cuda")
    if not torch.cuda.is_available():
        assert "NVIDIA GPU" in refusal("parity", bundle.folder, "--backend", "fused-cuda", status=3)
