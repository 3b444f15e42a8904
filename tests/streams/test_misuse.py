"""What Python lets a user pass either does what it looks like, or is refused by name."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.streams.models import after, text_model
from txl_export import CheckError, InputError, Memory, Stream


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
@pytest.mark.parametrize(
    "use",
    [
        lambda stream: stream.score([1, 2, 3]),
        lambda stream: stream.hidden_states([1]),
        lambda stream: (stream.feed([1]), stream.score_candidates([[1, 2]])),
        lambda stream: (stream.feed([1]), stream.next_log_probs()),
        lambda stream: (stream.feed([1]), stream.suggest()),
        lambda stream: (stream.feed([1]), stream.complete_word("ca")),
    ],
)
def test_a_memory_that_overflowed_gives_an_error_and_never_nan(backend, use):
    model = text_model("words", backend)
    spoilt = [np.full_like(tensor, np.nan) for tensor in after(model, [1, 2]).memory().tensors]
    with pytest.raises(CheckError, match="not finite"):
        use(model.stream(memory=Memory(2, spoilt)))


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_every_kind_of_bytes_is_text(kind):
    model = text_model("bytes")
    expected = model.stream().score(b"ab. a")
    np.testing.assert_array_equal(model.stream().score(kind(b"ab. a")), expected)
    np.testing.assert_allclose(model.score(kind(b"ab. a")).per_token, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ({"a": "the cat"}, "a dict"),
        ({"the cat"}, "type set"),
        (bytearray(2), "one text"),
        (None, "NoneType"),
    ],
)
def test_a_list_is_needed_where_order_matters(documents, words):
    model = text_model()
    for use in model.score_documents, lambda d: model.complete(d, 1), lambda d: model.step([], d):
        with pytest.raises(InputError, match=words):
            use(documents)


def test_a_path_is_not_text():
    model = text_model()
    for use in model.score, model.stream().feed, model.score_documents:
        with pytest.raises(InputError, match=r"a\.txt is a path"):
            use(Path("a.txt"))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, Stream.fork])
def test_a_copy_shares_nothing(duplicate):
    stream = after(text_model(), [1, 2, 3])
    expected, twin = stream.next_log_probs(), duplicate(stream)
    twin.next_token().cluster(0)[:] = 0
    twin.next_log_probs()[:] = 0
    twin.memory().tensors[0][:] = 0
    np.testing.assert_array_equal(twin.memory().tensors, stream.memory().tensors)
    twin.feed([4])
    assert (stream.tokens_seen, twin.tokens_seen) == (3, 4)
    np.testing.assert_array_equal(stream.next_log_probs(), expected)


def test_a_model_steps_only_its_own_streams():
    with pytest.raises(InputError, match="different model"):
        text_model("bytes").step([text_model().stream()], [[1]])


def test_a_text_is_complete_unless_it_is_said_not_to_be():
    model = text_model()
    assert len(model.stream().hidden_states("cat")) == 1
    assert len(model.step([model.stream()], ["the cat w1"], "nll")[0]) == 2
    assert len(model.step([model.stream()], ["the cat w1"], "nll", flush=False)[0]) == 1
    assert len(model.stream().score("the cat w1", flush=False)) == 1


def test_pickling_says_what_to_do_instead():
    with pytest.raises(InputError, match="load it in each process"):
        pickle.dumps(text_model())
    with pytest.raises(InputError, match=r"Stream\.save"):
        pickle.dumps(text_model().stream())


def test_a_text_over_a_limit_is_not_tokenised_to_its_end():
    model, text = text_model(), "the cat " * 100_000
    assert 100 < len(model.encode(text, most=100).inputs) < 10_000
    assert model.encode(text, most=200_000).inputs.tolist() == [2, 3] * 100_000
