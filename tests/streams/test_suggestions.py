"""Suggestions agree with scoring each possibility, and commit nothing."""

import itertools

import numpy as np
import pytest

from tests.bundles import demo_bundle
from tests.streams.models import WORDS, after, text_model
from txl_export import load


@pytest.mark.parametrize("k", [1, 7, 100])
def test_next_tokens_are_the_likeliest_but_for_the_unknown_word(k):
    stream = text_model().stream()
    stream.feed("the cat", flush=False)
    found = stream.suggest(k)
    assert stream.tokens_seen == 1
    log_probs = stream.next_log_probs()
    best = [token for token in np.argsort(-log_probs) if token != 1][:k]
    assert [(each.id, each.text) for each in found] == [(token, WORDS[token]) for token in best]
    assert [each.log_prob for each in found] == pytest.approx(log_probs[best], abs=1e-5)


@pytest.mark.parametrize("cut", [0, 3, 7, 8, 9])
@pytest.mark.parametrize("k", [1, 3, 9])
def test_a_half_typed_word_is_completed_from_every_cluster(cut, k):
    model, text = text_model(), "the w1 ca"
    stream = model.stream()
    stream.feed(text[:cut], flush=False)
    log_probs = after(model, "the w1").next_log_probs()
    expected = sorted(["cat", "car", "cab", "cart"], key=lambda w: -log_probs[WORDS.index(w)])
    assert [each.text for each in stream.complete_word(text[cut:], k)] == expected[:k]
    stream.feed(f"{text[cut:]}t")
    assert (stream.tokens_seen, stream.unknown_words) == (3, 0)


def test_no_mark_is_a_word():
    stream = after(text_model(), "the")
    assert {each.text for each in stream.complete_word(k=99)} == set(WORDS[2:])
    assert stream.complete_word("zz") == []


def test_an_events_name_may_hold_a_space():
    found = text_model("events").stream().complete_word("Bar Note On")
    assert {each.text for each in found} == {"Note On_1", "Note On_2"}


def test_a_byte_model_spells_out_the_likeliest_words():
    stream = after(text_model("bytes"), "ab. ")
    words = ["a" + "".join(rest) for n in range(6) for rest in itertools.product("ab", repeat=n)]
    ends = [stream.score_candidates([word + end for word in words]) for end in " ."]
    expected = np.logaddexp(*([-losses.sum() for losses in each] for each in ends))
    best = np.argsort(-expected)[:3]
    found = stream.complete_word("a", 3)
    assert [each.text for each in found] == [words[i] for i in best]
    assert [each.log_prob for each in found] == pytest.approx(expected[best], abs=1e-4)
    stream.feed("a")
    assert [each.text for each in stream.complete_word(k=3)] == [each.text for each in found]


def test_byte_pairs_add_up_a_words_spellings():
    model = text_model("pairs")
    stream = after(model, "b.")
    spellings = [[3, 1], [5]]  # " " then "a", and " a"
    ended = [[*spelling, end] for spelling in spellings for end in (0, 3, 4, 5, 6)]
    expected = np.logaddexp.reduce([-losses.sum() for losses in stream.score_candidates(ended)])
    found = {each.text: each.log_prob for each in model.stream().complete_word("b. a", 10)}
    assert found["a"] == pytest.approx(expected, abs=1e-4)
    assert all(word.startswith("a") for word in found)


@pytest.mark.parametrize(
    ("typed", "word"),
    [
        ("He looked at Prince And", "Andrew"),
        ("He looked at Prince andr", "Andrew"),
        ("He looked at Prince ANDR", "Andrew"),
        ("Nat", "Natasha"),
        ("\u201cI don\u2019", "don\u2019t"),
        ("\u201cI don'", "don't"),
    ],
)
def test_the_demo_model_finishes_words_as_people_type_them(typed, word):
    assert load(demo_bundle(), threads=1).stream().complete_word(typed)[0].text == word


@pytest.mark.parametrize(
    ("typed", "before", "token", "word"),
    [
        ("wel", "<eos>", "well", "well"),
        ("I didn'", "I didn", "'t", "didn't"),
        ("I didn\u2019", "I didn", "'t", "didn't"),
        ("I, (wel", "I , (", "well", "well"),
        ("well-kn", "well @-@", "known", "known"),
        ("I par", "I", "Paris", "Paris"),
        ("I PAR", "I", "Paris", "Paris"),
        ("I Kno", "I", "known", "known"),
        ("I U.", "I", "U.S.", "U.S."),
    ],
)
def test_a_word_model_does_too(typed, before, token, word):
    model = text_model("prose")
    (found,), expected = model.stream().complete_word(typed), after(model, before).next_log_probs()
    assert (found.text, found.id) == (word, model.tokenizer.id_of(token))
    assert found.log_prob == pytest.approx(expected[found.id], abs=1e-5)
    assert "@-@" not in [each.text for each in model.stream().suggest(99)]
