"""Controls, finish reasons, batches and beams, each against its definition."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import demo_bundle
from tests.streams.models import WORDS, after, text_model
from txl_export import Completion, Controls, InputError, Sampler, load
from txl_export.streams.generation import Generation
from txl_export.streams.sampling import Steering

PROMPT = [2, 3, 40, 2]
STEERED = [
    Controls(repetition_penalty=1.7),
    Controls(presence_penalty=1.5, frequency_penalty=0.4),
    Controls(banned=["<unk>", *range(10, 30)], bias={"cart": 6.5, "the": -1}),
    Controls(banned=range(10), repetition_penalty=0.8, frequency_penalty=-0.1),
]


def by_definition(controls, log_probs, read, generated):
    scores = log_probs.astype(float)
    scores[list(set(read))] *= controls.repetition_penalty
    for token, count in Counter(generated).items():
        scores[token] -= controls.presence_penalty + controls.frequency_penalty * count
    for word, value in controls.bias.items():
        scores[WORDS.index(word)] += value
    scores[[WORDS.index(t) if isinstance(t, str) else t for t in controls.banned]] = -np.inf
    return scores - np.logaddexp.reduce(scores)


@pytest.mark.parametrize("controls", STEERED)
def test_steered_greedy_text_follows_the_definition(controls):
    stream, expected = after(text_model(), PROMPT), []
    found = list(stream.fork().generate_ids(25, Sampler(0), controls=controls))
    for _ in range(25):
        scores = by_definition(controls, stream.next_log_probs(), PROMPT + expected, expected)
        expected.append(int(scores.argmax()))
        stream.feed(expected[-1:])
    assert found == expected
    assert found != list(after(text_model(), PROMPT).generate_ids(25, Sampler(0)))


@pytest.mark.parametrize("controls", STEERED)
@pytest.mark.parametrize("temperature", [1, 2])
def test_steered_samples_follow_the_definition(controls, temperature):
    model, generated, draws = text_model(), [4, 4, 33], 1500
    plain = after(model, PROMPT).next_token()
    steered = Steering(model.bundle, controls).apply(plain, PROMPT, Counter(generated), generated)
    expected = by_definition(controls, plain.log_probs(), PROMPT, generated)
    np.testing.assert_allclose(steered.log_probs(), expected, atol=1e-4)
    sampler, weights = Sampler(temperature, seed=0), np.exp(expected / temperature)
    counts = np.bincount([sampler.sample(steered) for _ in range(draws)], minlength=50)
    means = draws * weights / weights.sum()
    assert (np.abs(counts - means) <= 4 * np.sqrt(means) + 2 * (means > 0)).all()


def test_the_repetition_penalty_survives_a_save(tmp_path):
    model = text_model()
    stream = after(model, list(range(0, 50, 2)))
    stream.save(tmp_path / "state")
    first, second = (
        list(each.generate_ids(20, Sampler(0), controls=Controls(repetition_penalty=5)))
        for each in (stream, model.restore(tmp_path / "state"))
    )
    assert first == second


def test_a_processor_sees_what_was_generated_and_decides_what_follows():
    def count_up(ids, log_probs):
        log_probs[np.arange(50) != (ids[-1] + 1 if ids else 20)] = -np.inf
        return log_probs

    stream = after(text_model(), PROMPT)
    assert list(stream.generate_ids(4, controls=Controls(processors=[count_up]))) == [
        20,
        21,
        22,
        23,
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"banned": "<unk>"},
        {"banned": ["zebra"]},
        {"banned": [50]},
        {"banned": range(50)},
        {"bias": [1]},
        {"bias": {1: float("nan")}},
        {"repetition_penalty": 0},
        {"log_probs": -1},
        {"presence_penalty": None},
        {"processors": [1]},
        {"processors": [lambda ids, x: None]},
        {"processors": [lambda ids, x: x * np.nan]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_bad_controls_are_refused_and_read_nothing(settings):
    stream = after(text_model(), PROMPT)
    with pytest.raises(InputError, match="; "):
        list(stream.generate(3, controls=Controls(**settings)))
    assert len(stream.score([1])) == 1
    assert stream.tokens_seen == len(PROMPT) + 1


@pytest.mark.parametrize(("stop", "tokens"), [("<eos>", []), (None, ["<eos>"]), ((), [0])])
def test_a_stop_token_ends_the_text_and_is_not_shown(stop, tokens):
    model, bias = text_model(), {"<eos>": 2}
    (whole,) = model.complete([PROMPT], 200, Sampler(seed=1), controls=Controls(bias=bias))
    controls = Controls(bias=bias, stop_tokens=tokens)
    (stopped,) = model.complete([PROMPT], 200, Sampler(seed=1), stop, controls=controls)
    assert (whole.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.ids == whole.ids[: whole.ids.index(0) + 1]
    assert stopped.text == whole.text.partition("\n")[0]


def test_log_probabilities_are_the_models_own():
    stream = after(text_model(), PROMPT)
    controls = Controls(log_probs=3, repetition_penalty=2)
    done = Completion(list(stream.fork().generate_tokens(9, Sampler(0.5), controls=controls)))
    for token in done.tokens:
        log_probs = stream.next_log_probs()
        assert token.log_prob == pytest.approx(log_probs[token.id], abs=1e-5)
        assert [each for each, _ in token.top] == np.argsort(-log_probs)[:3].tolist()
        written = WORDS[token.id].replace("<eos>", "\n")
        assert done.text[token.offset :].lstrip(" ").startswith(written)
        stream.feed([token.id])


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_a_batch_gives_each_prompt_what_it_gets_alone(batch):
    model, controls = text_model(same_length=False), Controls(frequency_penalty=0.3)
    prompts = ["the cat", list(range(33)), "w1", "the w2 " * 7, [5]]
    found = model.complete(prompts, 20, Sampler(seed=4), "w3", controls=controls, batch=batch)
    alone = [
        "".join(model.generate(p, 20, Sampler(seed=4), "w3", controls=controls)) for p in prompts
    ]
    assert [each.text for each in found] == alone


def test_equal_prompts_differ_without_a_seed():
    first, second = text_model().complete(["the", "the"], 30, Sampler())
    assert first.ids != second.ids


def test_one_beam_is_greedy():
    stream = after(text_model(), PROMPT)
    (found,) = stream.beam_search(12, 1, controls=STEERED[1])
    assert found.text == "".join(stream.generate(12, Sampler(0), controls=STEERED[1]))


@pytest.mark.parametrize("length_penalty", [0, 1])
@pytest.mark.parametrize("stop", [None, ".", "ab"])
def test_a_wide_beam_finds_what_trying_everything_does(stop, length_penalty):
    model = text_model("bytes")
    stream = after(model, "ab a")
    texts = {"".join(letters) for letters in itertools.product("ab .", repeat=4)}
    texts = sorted({"".join(text.partition(stop)[:2]) for text in texts} if stop else texts)
    totals = [-float(losses.sum()) for losses in stream.score_candidates(texts)]
    ranked = sorted(
        zip(texts, totals, strict=True), key=lambda p: -p[1] / len(p[0]) ** length_penalty
    )
    slots = len(model.backend.pool)
    found = stream.beam_search(4, 256, stop, length_penalty=length_penalty)
    for each, (text, total) in zip(found[:5], ranked, strict=False):
        assert each.text == text.removesuffix(stop or "")
        assert each.log_prob == pytest.approx(total, abs=1e-4)
        assert each.finish_reason == ("stop" if stop and stop in text else "length")
    assert len(found) == len(texts)
    assert (stream.tokens_seen, len(model.backend.pool)) == (4, slots)


@pytest.mark.parametrize("sampler", [{"temperature": 0}, {"seed": 0}, {"seed": 0, "top_p": 0.1}])
def test_text_never_has_the_unknown_word(sampler):
    model = text_model()
    others = Controls(bias=dict.fromkeys(set(range(50)) - {1}, -6))
    assert 1 in after(model, "the").generate_ids(9, Sampler(**sampler), controls=others)
    texts = [
        "".join(model.generate("the", 9, Sampler(**sampler), controls=others)),
        model.complete(["the"], 9, Sampler(**sampler), controls=others)[0].text,
        after(model, "the").beam_search(9, controls=others)[0].text,
    ]
    assert texts[0] == texts[1]
    assert "<unk>" not in "".join(texts)
    tokenised = model.complete(["the"], 9, Sampler(**sampler), controls=others, raw=False)
    assert "<unk>" in tokenised[0].text


def test_a_completion_counts_its_prompts_unknown_words():
    good, bad = text_model().complete(["the cat, w1", "zebra, okapi"], 1)
    assert [(c.prompt_tokens, c.unknown) for c in (good, bad)] == [(4, 0), (3, 2)]


def test_an_empty_prompt_starts_a_line():
    model, expected = text_model(), text_model().complete([[0]], 9, Sampler(seed=1))[0].text
    assert model.complete([""], 9, Sampler(seed=1))[0].text == expected
    assert "".join(model.stream().generate(9, Sampler(seed=1))) == expected
    with pytest.raises(InputError, match=r"prompt 1: .* give a prompt"):
        text_model("events").complete(["Bar", ""], 1)


def test_a_character_may_span_two_calls():
    stream, wanted = load(demo_bundle(), threads=1).stream(), "é😀!".encode()
    texts = ["".join(stream.generate(1, controls=Controls(bias={b: 99}))) for b in wanted]
    assert texts == ["", "é", "", "", "", "😀", "!"]


@given(
    text=st.text("abé", max_size=20),
    stops=st.lists(st.text("abé", min_size=1, max_size=3), max_size=2),
)
def test_no_stop_string_is_ever_shown(text, stops):
    generation = Generation(demo_bundle(), len(text.encode()), stop=stops).start([], None)
    shown = "".join(generation.accept(byte).text for byte in text.encode() if generation.left)
    read = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stops)), text)
    end = min((read.find(stop) for stop in stops if stop in read), default=len(read))
    assert shown == read[:end]
