"""The Python form on a real tritonserver, through the real client."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from examples.triton_client import RemoteStream, request_inputs
from tests.bundles import scratch_folder
from tests.serving.harness import assert_same_losses, random_text, running, text_bundle
from txl_export import Controls, Sampler, load, package_repository

MODELS = {
    "txl": ("bytes", {}),
    "words": ("words", {}),
    "streaming": ("bytes", {"streaming": True}),
    "capped": ("bytes", {"max_streams": 2}),
    "brief": ("bytes", {"max_streams": 1, "idle_seconds": 1}),
}
BAD_INPUTS = [
    ({"ids": [1, 50]}, "outside the vocabulary"),
    ({"ids": [-1]}, "outside the vocabulary"),
    ({"ids": np.zeros(131_073, int)}, "over the limit of 131,072 tokens"),
    ({"text": "fine until ~"}, "byte 0x7e"),
    ({"text": "a", "ids": [1]}, "both text and ids"),
    ({"text": "a", "max_tokens": -1}, "max_tokens"),
    ({"text": "a", "max_tokens": 1, "temperature": float("nan")}, "temperature"),
    ({"text": "a", "max_tokens": 1, "top_p": 2}, "top-p"),
    ({"text": "a", "max_tokens": 1, "seed": 0.5}, "seed"),
    ({"text": "a", "max_tokens": 1, "stop": [""]}, "stop string"),
    ({"text": "a", "max_token": 1}, "no key 'max_token'"),
    ({"text": ["a", "b"]}, "unexpected shape"),
]


@pytest.fixture(scope="module")
def client():
    repository = scratch_folder()
    for name, (kind, options) in MODELS.items():
        packaged = scratch_folder()
        package_repository(text_bundle(kind), packaged, name=name, threads=1, **options)
        (packaged / name).rename(repository / name)
    with running(repository) as address, InferenceServerClient(address) as connection:
        yield connection


@pytest.fixture(scope="module")
def local():
    return load(text_bundle(), threads=1)


def at_once(work, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_interleaved_streams_of_different_lengths_match_local_results(client, local):
    def converse(index):
        text = random_text(index, 40 + 23 * index)
        ids = local.bundle.tokenizer.encode(text)
        cuts = [0, *sorted(np.random.default_rng(index).integers(0, len(ids), 12)), len(ids)]
        kind, whole = ("text", text) if index % 2 else ("ids", ids)
        stream = RemoteStream(client)
        losses = [stream.send(**{kind: whole[a:b]}).nll for a, b in itertools.pairwise(cuts)]
        sampling = {"temperature": 0.3 * (index % 4), "top_k": index % 3 * 10, "seed": index}
        reply = stream.send(max_tokens=5 + 3 * index, top_p=0.9, **sampling)
        return text, np.concatenate(losses), sampling, reply, stream.send(text="ab", end=True).nll

    for index, (text, losses, sampling, reply, after) in enumerate(at_once(converse, 12)):
        stream = local.stream()
        assert_same_losses(losses, stream.score(text))
        expected = list(stream.generate_ids(5 + 3 * index, Sampler(top_p=0.9, **sampling)))
        assert reply.ids == expected
        assert reply.text == local.bundle.tokenizer.decode(expected)
        assert_same_losses(after, stream.score("ab"))


def test_a_short_request_does_not_wait_for_a_long_one(client):
    long, short, ended = RemoteStream(client), RemoteStream(client), threading.Event()
    inputs = request_inputs("a", (), {"max_tokens": 65_536})
    call = client.async_infer(
        "txl", inputs, lambda result, error: ended.set(), sequence_id=long.id, sequence_start=True
    )
    for _ in range(5):
        assert len(short.send(text="a", max_tokens=1).ids) == 1
    assert not ended.is_set()
    call.cancel()


def test_streamed_replies_add_up_to_the_whole_one(client, local):
    options = {"max_tokens": 30, "seed": 2, "banned": ["a"], "frequency_penalty": 0.5}
    whole = RemoteStream(client).send(text="abc", end=True, **options)
    stream = RemoteStream(client, "streaming")
    parts = list(stream.send_streamed(text="abc", **options))
    assert [part.ids for part in parts] == [[token] for token in whole.ids]
    controls = Controls(banned=["a"], frequency_penalty=0.5)
    expected = "".join(local.generate("abc", 30, Sampler(seed=2), controls=controls))
    assert "".join(part.text for part in parts) == whole.text == expected
    assert_same_losses(np.concatenate([part.nll for part in parts]), whole.nll)
    with pytest.raises(InferenceServerException, match="outside the vocabulary"):
        list(stream.send_streamed(ids=[99]))
    (after,) = stream.send_streamed(text="de", end=True)
    assert_same_losses(after.nll, local.stream().score(f"abc{expected}de")[-2:])


def test_generation_ends_at_a_stop_string(client, local):
    whole = "".join(local.generate("abc", 40, Sampler(seed=1)))
    stop = whole[20:23]
    reply = RemoteStream(client).send(text="abc", max_tokens=40, seed=1, stop=[stop], end=True)
    assert reply.text == whole[: whole.index(stop)]
    assert len(reply.ids) == whole.index(stop) + 3


def test_a_word_that_is_cut_between_requests_stays_one_word(client):
    stream, twin = RemoteStream(client, "words"), load(text_bundle("words")).stream()
    losses = [stream.send(text=piece, flush=False).nll for piece in ("w1 ca", "", "fé w", "2\nw3")]
    with pytest.raises(InferenceServerException, match="not UTF-8"):
        stream.send(text=b"\xc3")
    reply = stream.send(max_tokens=8, temperature=0, end=True)
    assert_same_losses(np.concatenate([*losses, reply.nll]), twin.score([4, 2, 5, 0, 6]))
    assert reply.text == "".join(twin.generate(8, Sampler(0)))
    reply = RemoteStream(client, "words").send(text="w1 zebra w2", end=True)
    assert (len(reply.nll), reply.unknown_words) == (2, 1)


def test_bad_requests_fail_alone_and_leave_every_state_intact(client, local):
    def converse(index):
        stream, losses = RemoteStream(client), []
        for turn, (inputs, message) in enumerate(BAD_INPUTS):
            losses.append(stream.send(text=random_text([index, turn], 5)).nll)
            if (index + turn) % 2:
                with pytest.raises(InferenceServerException, match=message) as caught:
                    stream.send(**inputs)
                assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
        return np.concatenate([*losses, stream.send(text="end", end=True).nll])

    for index, losses in enumerate(at_once(converse, 8)):
        text = "".join(random_text([index, turn], 5) for turn in range(len(BAD_INPUTS)))
        assert_same_losses(losses, local.stream().score(text + "end"))


def test_a_stream_that_never_started_or_has_ended_gets_an_error(client):
    stream = RemoteStream(client)
    with pytest.raises(InferenceServerException, match="outside the vocabulary"):
        stream.send(ids=[99])
    stream._started = True
    # After a refused start, the server knows the sequence, and only the model doesn't.
    with pytest.raises(InferenceServerException, match="is unknown"):
        stream.send(ids=[1])
    stream.id = "never seen"
    with pytest.raises(InferenceServerException, match="START flag"):
        stream.send(ids=[1])

    stream = RemoteStream(client)
    stream.send(text="abc", end=True)
    with pytest.raises(InferenceServerException, match=r"START flag|is unknown"):
        stream.send(text="abc")


def test_streams_over_the_cap_are_refused_until_one_ends(client, local):
    first, second = RemoteStream(client, "capped"), RemoteStream(client, "capped")
    losses = first.send(text="abc").nll
    second.send(text="abc")
    for _ in range(100):  # each keeps a slot of the sequence batcher
        late = RemoteStream(client, "capped", timeout=20)
        with pytest.raises(InferenceServerException, match="maximum of 2 sessions") as caught:
            late.send(text="abc")
    assert caught.value.status() == "StatusCode.UNAVAILABLE"
    second.close()
    assert_same_losses(late.send(text="abc").nll, losses)
    assert_same_losses(first.send(text="def").nll, local.stream().score("abcdef")[2:])


def test_an_idle_stream_is_freed_and_never_starts_afresh(client):
    idle, waiting = RemoteStream(client, "brief"), RemoteStream(client, "brief")
    idle.send(text="abc")
    admitted = None
    for _ in range(300):  # the cap is 1, so another gets in only once the first is gone
        with suppress(InferenceServerException):
            admitted = waiting.send(text="abc", end=True)
            break
        time.sleep(0.1)
    assert admitted is not None
    with pytest.raises(InferenceServerException, match=r"START flag|is unknown"):
        idle.send(text="abc")
