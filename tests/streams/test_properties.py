"""A stream's results depend on its own tokens and on nothing else."""

import functools
import itertools
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import demo_bundle, scratch_folder, tiny_bundle
from tests.cli.running import word_bundle
from tests.tiny import reference_nll
from txl_export import InputError, Memory, Sampler, load

ids = st.lists(st.integers(0, 49), max_size=20)
histories = st.lists(ids, min_size=1, max_size=6)
FORMS = {
    "kv": {},
    "hidden": {"memory": "hidden"},
    "adaptive": {"pre_norm": True, "cutoffs": (10, 30), "div_val": 2, "zero_start": True},
    "cut-dependent": {"same_length": False},
    "int8": {"precision": "int8"},
    "fp16": {"precision": "fp16"},
    "bf16": {"precision": "bf16"},
}


@functools.cache
def model_of(form):
    return load(tiny_bundle(**FORMS[form])[0], threads=1)


def scores(stream, pieces):
    return np.concatenate([stream.score(piece) for piece in pieces])


@pytest.mark.parametrize("form", ["kv", "hidden", "adaptive"])
@given(pieces=histories)
def test_with_same_length_cuts_do_not_matter(form, pieces):
    pieces = [[1, 2], *pieces]
    whole = [list(itertools.chain(*pieces))]
    expected = reference_nll(tiny_bundle(**FORMS[form])[1].model(), whole, 5)[0]
    np.testing.assert_allclose(scores(model_of(form).stream(), pieces), expected, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@given(rounds=st.lists(st.dictionaries(st.integers(0, 3), ids), max_size=7))
def test_neighbours_that_join_and_leave_do_not_matter(form, rounds):
    model = model_of(form)
    together, alone = ([model.stream() for _ in range(4)] for _ in range(2))
    for pieces in rounds:
        results = model.step([together[i] for i in pieces], list(pieces.values()), "nll")
        for (i, piece), losses in zip(pieces.items(), results, strict=True):
            np.testing.assert_allclose(losses, alone[i].score(piece), atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@given(before=histories, after=histories)
def test_a_save_and_restore_does_not_matter(form, before, after):
    model, path = model_of(form), scratch_folder() / "state"
    stream = model.stream()
    scores(stream, before)
    stream.save(path)
    restored = model.restore(path)
    assert restored.tokens_seen == stream.tokens_seen
    np.testing.assert_array_equal(restored.memory().tensors, stream.memory().tensors)
    np.testing.assert_allclose(scores(restored, after), scores(stream, after), atol=1e-4)


@given(before=histories, left=histories, right=histories)
def test_forks_are_independent(before, left, right):
    model = model_of("kv")
    stream, straight = model.stream(), model.stream()
    scores(stream, before), scores(straight, before)
    twin = stream.fork()
    scores(stream, left)
    np.testing.assert_allclose(scores(twin, right), scores(straight, right), atol=1e-5)


@pytest.mark.parametrize("setting", [{"pre_norm": True}, {"norm_eps": 1e-3}], ids=str)
def test_the_same_weights_under_other_settings_refuse_a_state(setting, tmp_path):
    model_of("kv").stream().save(tmp_path / "state")
    with pytest.raises(InputError, match="different model"):
        load(tiny_bundle(**setting)[0]).restore(tmp_path / "state")


@pytest.mark.parametrize(
    ("seen", "count", "shape"),
    [
        (30, 4, (2, 20, 16)),
        (30, 4, (2, 9, 16)),
        (3, 4, (2, 10, 16)),
        (30, 2, (10, 32)),
        (-1, 4, (2, 0, 16)),
    ],
)
def test_a_memory_that_does_not_fit_is_refused(seen, count, shape):
    with pytest.raises(InputError, match="give"):
        model_of("kv").stream(memory=Memory(seen, [np.zeros(shape, np.float32)] * count))


def test_a_reset_stream_is_a_fresh_one():
    stream = model_of("kv").stream()
    first = stream.score(range(30))
    stream.reset()
    assert stream.tokens_seen == 0
    np.testing.assert_array_equal(stream.score(range(30)), first)


@pytest.mark.parametrize("other", ["hidden", "adaptive", "cut-dependent", "int8"])
def test_another_model_refuses_a_state(other, tmp_path):
    model_of("kv").stream().save(tmp_path / "state")
    with pytest.raises(InputError, match="different model"):
        model_of(other).restore(tmp_path / "state")


@pytest.mark.parametrize("bad", [[50], [-1], [1.5], [[1]], "text"])
def test_one_bad_piece_changes_no_stream(bad):
    model = model_of("kv")
    streams = [model.stream(), model.stream()]
    with pytest.raises(InputError):
        model.step(streams, [[1, 2, 3], bad])
    assert [stream.tokens_seen for stream in streams] == [0, 0]


@given(documents=st.lists(ids, max_size=7), batch=st.integers(1, 4))
def test_batched_documents_score_as_they_do_alone(documents, batch):
    model = model_of("cut-dependent")
    for document, score in zip(
        documents, model.score_documents(documents, batch=batch), strict=True
    ):
        np.testing.assert_allclose(score.per_token, model.stream().score(document), atol=1e-4)


def test_threads_share_a_model_and_streams_that_once_shared_a_batch():
    model = model_of("adaptive")
    tokens = np.random.default_rng(0).integers(50, size=(6, 120))
    streams = [model.stream() for _ in tokens]
    model.step(streams, tokens[:, :3])
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(scores, streams, tokens[:, 3:].reshape(6, -1, 3)))
    for row, losses in zip(tokens, results, strict=True):
        np.testing.assert_allclose(losses, model.score(row).per_token[2:], atol=1e-4)


def test_calls_on_one_stream_take_turns():
    model, piece = model_of("kv"), list(range(20))
    first, second, alone = (model.stream() for _ in range(3))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.step, [[first, second], [second, first]] * 10, [[piece] * 2] * 20))
    alone.feed(piece * 20)
    for stream in first, second:
        assert stream.tokens_seen == 400
        np.testing.assert_allclose(stream.next_log_probs(), alone.next_log_probs(), atol=1e-4)


@given(cuts=st.lists(st.integers(0, 40), max_size=5))
def test_text_can_be_cut_anywhere(cuts):
    model, text = (
        load(demo_bundle(), threads=1),
        "Natásha said: «bien»,\r\nand left the room.".encode(),
    )
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(text)])]
    np.testing.assert_allclose(
        scores(model.stream(), pieces), model.score(text).per_token, atol=1e-4
    )


@pytest.mark.parametrize("raw", [None, False, True])
@given(cuts=st.lists(st.integers(0, 36), max_size=5))
def test_each_unknown_word_counts_once_however_text_is_cut(raw, cuts):
    stream, text = (
        load(word_bundle(), threads=1).stream(raw=raw),
        "the zebra cat\nokapi w1 the cat gnu",
    )
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(text)]):
        stream.feed(text[start:stop], flush=False)
    stream.feed([1])
    assert stream.unknown_words == 3


def test_generation_goes_on_alike_after_a_restore(tmp_path):
    model = model_of("adaptive")
    stream = model.stream()
    stream.feed(range(25))
    stream.save(tmp_path / "state")
    runs = [
        list(s.generate_ids(40, Sampler(seed=3)))
        for s in (stream, model.restore(tmp_path / "state"))
    ]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) > 1


@pytest.mark.parametrize("backend", ["fused", "onnxruntime", "eager"])
@pytest.mark.parametrize("length", [0, 4, 15, 400], ids=["token", "segment", "piece", "long"])
def test_an_interrupted_call_leaves_a_stream_before_it_or_after_it(backend, length):
    """Python looks for Ctrl-C as a function starts and after a call, so this raises at those."""
    model = load(word_bundle(), backend, threads=1)
    start, piece = model.stream(), [3 + i % 40 for i in range(length)]
    start.feed(range(30))

    def call(stream, stop_at):
        events = itertools.count()

        def interrupt(frame, event, argument):
            code = frame.f_code
            counts = event in ("call", "c_return") and "txl_export" in code.co_filename
            if counts and code.co_name != "<genexpr>" and next(events) == stop_at:
                callers = (caller.f_code.co_name for caller, _ in traceback.walk_stack(frame))
                if "__del__" not in callers:  # where Python would only print it
                    raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            tokens = stream.generate_ids(1, Sampler(0))
            sys.setprofile(interrupt)
            try:
                stream.score(piece) if piece else next(tokens)
            finally:
                sys.setprofile(None)
        return next(events)

    done = start.fork()
    count, outcomes = call(done, -1), set()
    expected = {each.tokens_seen: each.score([5, 6, 7]) for each in (start.fork(), done)}
    for stop_at in np.linspace(0, count - 1, min(count, 12 if length > 99 else 60), dtype=int):
        call(stream := start.fork(), stop_at)
        outcomes.add(seen := stream.tokens_seen)
        np.testing.assert_allclose(stream.score([5, 6, 7]), expected[seen], atol=1e-5)
    assert outcomes == expected.keys()
