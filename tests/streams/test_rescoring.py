"""Candidates get the losses of a fork, and the stream stays as it was."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams.models import after, text_model
from txl_export import InputError
from txl_export.backends.pool import Pool

ids = st.lists(st.integers(0, 49), max_size=20)


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
@pytest.mark.parametrize("same_length", [True, False])
@given(context=ids, candidates=st.lists(ids, max_size=6))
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


def test_text_is_whole_and_a_held_word_stays_held():
    model = text_model()
    stream = model.stream()
    stream.feed("the ca")
    cat, car = stream.score_candidates(["t w1", "r"])
    np.testing.assert_allclose(cat, model.stream().score([2, 3, 7]), atol=1e-4)
    np.testing.assert_allclose(car, stream.score("r", flush=True), atol=1e-4)
    assert stream.unknown_words == 0


@pytest.mark.parametrize("bad", ["the cat", {"a": "the"}, [[50]], 3])
def test_bad_candidates(bad):
    with pytest.raises(InputError, match=r"give|put"):
        after(text_model(), "the").score_candidates(bad)
