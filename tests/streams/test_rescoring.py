"""Candidates get the losses of a fork, and the stream stays as it was."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams.models import after, text_model
from txl_export import InputError, score_files
from txl_export.backends.pool import Pool

ids = st.lists(st.integers(0, 49), max_size=20)


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
@pytest.mark.parametrize("same_length", [True, False])
@given(context=ids.filter(len), candidates=st.lists(ids, max_size=6))
def test_the_losses_are_those_of_a_fork(backend, same_length, context, candidates):
    stream = after(text_model("words", backend, same_length=same_length), context)
    before = stream.memory()
    found = stream.score_candidates(candidates)
    for candidate, losses in zip(candidates, found, strict=True):
        np.testing.assert_allclose(losses, stream.fork().score(candidate), atol=1e-4, strict=True)
    assert stream.tokens_seen == len(context)
    np.testing.assert_array_equal(stream.memory().tensors, before.tensors)


def test_many_candidates_take_no_slot(monkeypatch):
    stream = after(text_model(backend="fused"), range(30))
    candidates = np.random.default_rng(0).integers(50, size=(200, 9))
    expected = [stream.fork().score(candidate) for candidate in candidates]
    monkeypatch.delattr(Pool, "_new_slot")
    np.testing.assert_allclose(stream.score_candidates(candidates), expected, atol=1e-4)


def test_a_word_that_was_held_back_joins_each_candidate():
    model = text_model()
    stream = model.stream()
    stream.feed("the ca", flush=False)
    cat, car = stream.score_candidates(["t w1", "r"])
    np.testing.assert_allclose(cat, model.stream().score([2, 3, 7]), atol=1e-4)
    np.testing.assert_allclose(car, stream.score("r"), atol=1e-4)
    assert stream.unknown_words == 0


@pytest.mark.parametrize("bad", ["the cat", {"a": "the"}, [[50]], 3])
def test_bad_candidates(bad):
    with pytest.raises(InputError, match=r"give|put"):
        after(text_model(), "the").score_candidates(bad)


def test_an_unknown_word_costs_what_one_rare_word_does():
    stream = after(text_model(), "the cat")
    (unknown,), (any_unknown,) = stream.score_candidates([" zebra", [1]])
    assert unknown == pytest.approx(any_unknown + np.log(10**6))


def test_files_may_be_given_by_their_paths(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"context": "the", "candidates": ["zebra", "cat"]}')
    ((name, ranking),) = score_files(text_model().stream(), [path])
    assert (name, ranking.text) == (f"{path}:1", "cat")


def test_what_was_not_scored_cannot_win():
    stream = after(text_model(), "the cat")
    assert np.argmin([own.sum() for own in stream.score_candidates(["", " ", "w1 w2"])]) == 2
    ranking = stream.rescore(["", [], "w1 w2"], [9, 9, 0])
    assert (ranking.best, ranking.text, ranking.scores[:2]) == (2, "w1 w2", [-np.inf] * 2)
    with pytest.raises(InputError, match="no candidate has anything"):
        stream.rescore([""])


def test_without_a_context_candidates_start_a_line():
    fresh, started = text_model().stream(), after(text_model(), [0])
    assert fresh.rescore(["cat", "car w1"]) == started.rescore(["cat", "car w1"])
    assert fresh.tokens_seen == 0
    with pytest.raises(InputError, match="give a prompt"):
        text_model("events").stream().score_candidates(["Bar"])


def test_first_pass_scores_a_weight_and_a_bonus_combine():
    stream, candidates, first = after(text_model(), "the"), ["cat", "w1, w2 w3"], [-9.0, -4.5]
    totals = np.array([losses.sum() for losses in stream.score_candidates(candidates)])
    ranking = stream.rescore(candidates, np.array(first), lm_weight=0.3, length_bonus=2)
    assert ranking.scores == pytest.approx(first - 0.3 * totals + [2, 6], abs=1e-4)
    assert (stream.rescore(candidates).text, ranking.text) == tuple(candidates)
    for bad in {"scores": [1]}, {"scores": [1, np.nan]}, {"lm_weight": -1}, {"scores": "12"}:
        with pytest.raises(InputError, match=r"give|put"):
            stream.rescore(candidates, **bad)
