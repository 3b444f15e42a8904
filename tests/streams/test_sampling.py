"""Sampling is exact, and computes only the clusters that it needs."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import demo_bundle, tiny_bundle
from txl_export import CheckError, InputError, Sampler, load
from txl_export.backends import Distribution

TAILS = [range(4, 7), range(7, 13)]


def adaptive(head, seed=0, spread=1.5):
    """A lazy distribution over 13 ids, its probabilities, and the tails that it has computed."""
    random, computed = np.random.default_rng(seed), []
    within = [np.exp(spread * random.standard_normal(len(ids))) for ids in TAILS]
    within, head = [w / w.sum() for w in within], np.array(head) / np.sum(head)

    def tail(index):
        computed.append(index)
        return np.log(within[index - 1]).astype(np.float32)

    def make():
        return Distribution(np.log(head).astype(np.float32), TAILS, tail)

    return make, np.concatenate([head[:4], head[4] * within[0], head[5] * within[1]]), computed


def by_definition(probabilities, temperature=1.0, top_k=0, top_p=1.0):
    order = np.argsort(-probabilities)[: top_k or None]
    weights = probabilities[order] ** (1 / temperature)
    weights /= weights.sum()
    kept = weights.cumsum() - weights < top_p
    result = np.zeros_like(probabilities)
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.5},
        {"top_k": 5},
        {"top_p": 0.8},
        {"temperature": 1.7, "top_p": 0.6},
        {"temperature": 0.7, "top_k": 6, "top_p": 0.9},
    ],
    ids=str,
)
def test_frequencies_follow_the_definition(settings):
    make, probabilities, _ = adaptive([3, 1, 2, 0.5, 4, 5])
    sampler, draws = Sampler(seed=0, **settings), 5000
    counts = np.bincount([sampler.sample(make()) for _ in range(draws)], minlength=13)
    expected = draws * by_definition(probabilities, **settings)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@given(
    head=st.lists(st.integers(1, 100), min_size=6, max_size=6, unique=True), seed=st.integers(0, 99)
)
def test_greedy_finds_the_likeliest_token_in_any_cluster(head, seed):
    make, probabilities, _ = adaptive(head, seed, spread=3)
    for sampler in Sampler(temperature=0), Sampler(top_p=0):
        assert sampler.sample(make()) == probabilities.argmax()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.9}])
def test_a_tail_that_cannot_win_is_skipped(settings):
    make, _, computed = adaptive([40, 30, 20, 8, 1, 1])
    assert Sampler(seed=0, **settings).sample(make()) < 4
    assert not computed


def test_plain_sampling_computes_only_the_tail_that_it_draws_from():
    make, _, computed = adaptive([1, 1, 1, 1, 2, 2])
    sampler = Sampler(seed=0)
    tokens = [sampler.sample(make()) for _ in range(200)]
    assert computed == [1 + (token >= 7) for token in tokens if token >= 4]


def test_prefill_and_scoring_run_only_the_clusters_that_they_need(monkeypatch):
    bundle, _ = tiny_bundle(pre_norm=True, cutoffs=(10, 30), div_val=2, zero_start=True)
    model = load(bundle, "onnxruntime")
    head = model.backend.pool.head
    calls, honest = [], head.cluster
    monkeypatch.setattr(head, "cluster", lambda i, x: calls.append((i, len(x))) or honest(i, x))
    stream = model.stream()
    stream.feed(range(50))
    assert not calls
    stream.score([1, 2, 45, 3])
    assert calls == [(0, 1), (0, 4), (2, 1)]
    assert np.exp(stream.next_log_probs()).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("settings", [{}, {"top_k": 2}])
def test_a_nan_is_an_error_and_never_a_token(settings):
    with pytest.raises(CheckError, match="not finite"):
        Sampler(**settings).sample(Distribution(np.array([-1, np.nan, -1], np.float32)))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": -1},
        {"top_p": -0.1},
        {"seed": 0.5},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match="give"):
        Sampler(**settings)


def test_a_long_generation_holds_no_more_memory():
    pieces = load(demo_bundle(), threads=1).generate("It was " * 50, 10**9, Sampler(seed=0))

    def held_after(count):
        for _ in range(count):
            next(pieces)
        gc.collect()
        sys._clear_type_cache()  # it holds a few thousand names, and fills slowly
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(200), held_after(1000)
    finally:
        tracemalloc.stop()
    assert late - early < 4000
