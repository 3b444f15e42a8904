"""OpenAI's protocol and sessions, through the real client."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.bundles import demo_bundle, tiny_bundle
from tests.cli.running import document
from tests.serving.harness import WORDS, assert_same_losses, random_text, subwords, text_bundle
from tests.serving.http_server import served
from tests.tiny import tiny_checkpoint
from txl_export import Controls, Sampler, export_bundle, load
from txl_export.text import WordTokenizer

PROMPT = "w1 café zebra w2\nw3 w4 w5 w6 w7"
ENDLESS = 10**8

# The client now prefers chat.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with served(text_bundle("words"), "--name", "tiny", "--max-tokens", 10**9) as running:
        yield running


@pytest.fixture(scope="module")
def local():
    return load(text_bundle("words"), threads=1)


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    assert server.call("GET", "/health")[0] == 200


@pytest.mark.parametrize("stop", [None, "w1", ["2 w", "<eos>"]])
def test_a_seed_gives_one_text_whole_streamed_and_from_generate(server, local, stop):
    options = {"max_tokens": 60, "seed": 7, "temperature": 0.9, "top_p": 0.95, "stop": stop}
    whole = server.complete(PROMPT, **options)
    *parts, last = server.complete(
        PROMPT, stream=True, stream_options={"include_usage": True}, **options
    )
    stops = [stop] if isinstance(stop, str) else stop or []
    flags = ["--max-tokens=60", "--seed=7", "--temperature=0.9", "--top-p=0.95"]
    flags += [f"--stop={text}" for text in stops]
    command = document("generate", local.bundle.folder, "--prompt", PROMPT, *flags)
    (choice,) = whole.choices
    assert choice.text == "".join(part.choices[0].text for part in parts) == command["text"]
    reasons = [part.choices[0].finish_reason for part in parts]
    assert reasons == [None] * (len(parts) - 1) + ["stop" if stop else "length"]
    assert choice.finish_reason == reasons[-1]
    assert last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (10, command["tokens"])
    assert whole.usage.unknown_words == command["unknown"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_prompts_of_text_or_ids_times_n(server, local, stream):
    reply, texts = server.complete(["w1", [4, 5]], n=3, seed=5, stream=stream), [""] * 6
    for choice in (c for part in (reply if stream else [reply]) for c in part.choices):
        texts[choice.index] += choice.text
    alone = [(p, Sampler(seed=5 + j)) for p in ("w1", [4, 5]) for j in range(3)]
    assert texts == ["".join(local.generate(prompt, 16, sampler)) for prompt, sampler in alone]


def test_controls(server, local):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.1}
    found = server.complete(
        PROMPT, seed=1, top_k=9, logit_bias={"5": 3}, banned=["<unk>", 7], **penalties
    )
    controls = Controls(bias={5: 3}, banned=[1, 7], **penalties)
    expected = local.generate(PROMPT, 16, Sampler(top_k=9, seed=1), controls=controls)
    assert found.choices[0].text == "".join(expected)


@pytest.mark.parametrize("top", [0, 3])
def test_echo_with_log_probabilities(server, local, top):
    options = {"max_tokens": 9, "echo": True, "logprobs": top, "seed": 0}
    (choice,) = server.complete(PROMPT, **options).choices
    found, ids = choice.logprobs, [WORDS.index(word) for word in choice.logprobs.tokens]
    assert choice.text == PROMPT + "".join(local.generate(PROMPT, 9, Sampler(seed=0)))
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert_same_losses(-np.array(found.token_logprobs[1:]), local.stream().score(ids))
    stream = local.stream()
    for before, token, listed in zip(ids, ids[1:], found.top_logprobs[1:], strict=False):
        stream.feed([before])
        assert set(listed) == {
            WORDS[t] for t in [*np.argsort(-stream.next_log_probs())[:top], token]
        }
    cut = zip(found.text_offset, [*found.text_offset[1:], None], strict=True)
    assert [choice.text[a:b] for a, b in cut][:6] == ["w1", " café", " zebra", " w2", "\n", "w3"]
    parts = [part.choices[0].logprobs for part in server.complete(PROMPT, stream=True, **options)]
    assert [at for part in parts for at in part.text_offset] == found.text_offset
    (scored,) = server.complete(ids, **options | {"max_tokens": 0}).choices
    assert_same_losses(scored.logprobs.token_logprobs[1:], found.token_logprobs[1:])


def test_a_session_carries_on_as_one_stream(server, local):
    session, stream = server.call("POST", "/v1/sessions")[1]["id"], local.stream()
    assert len(session) >= 32
    for turn, prompt in enumerate([PROMPT, "", " w9 w8", [3, 4]]):
        reply = server.complete(prompt, session=session, seed=turn, stream=turn % 2 == 1)
        text = "".join(part.choices[0].text for part in (reply if turn % 2 else [reply]))
        stream.feed(prompt)
        assert text == "".join(stream.generate(16, Sampler(seed=turn)))
    (choice,) = server.complete(
        "w1 w2", session=session, max_tokens=0, echo=True, logprobs=1
    ).choices
    assert_same_losses(-np.array(choice.logprobs.token_logprobs), stream.score("w1 w2"))
    assert server.call("GET", f"/v1/sessions/{session}")[1]["tokens_seen"] == stream.tokens_seen
    assert server.call("DELETE", f"/v1/sessions/{session}")[0] == 200
    with pytest.raises(openai.NotFoundError, match="session is unknown"):
        server.complete("w1", session=session)
    server.wait_for("txl_slots", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work_and_its_session_is_as_before(server, local, stream):
    session = server.call("POST", "/v1/sessions")[1]["id"]
    server.complete(PROMPT, session=session, max_tokens=0)
    with server.begin(prompt="w5", session=session, max_tokens=ENDLESS, stream=stream):
        server.wait_for("txl_running", 1)
        with pytest.raises(openai.ConflictError):
            server.complete("w1", session=session)
        assert server.complete("w1", max_tokens=1).usage.completion_tokens == 1
    server.wait_for("txl_slots", 1)
    with pytest.raises(openai.BadRequestError):
        server.complete("w1", session=session, banned=list(range(50)))
    found = server.complete(session=session, seed=3).choices[0].text
    assert found == "".join(local.generate(PROMPT, 16, Sampler(seed=3)))
    server.call("DELETE", f"/v1/sessions/{session}")


BAD = [
    (b"{", "not valid JSON"),
    (b"[]", "not a JSON object"),
    (b"\xff", "not valid JSON"),
    ({"prompt": [99]}, "outside the vocabulary"),
    ({"prompt": 1}, "a string or a list"),
    ({"prompt": [1.5]}, "not integers"),
    ({"prompt": ["w1", None]}, "neither"),
    ({"prompt": "\ud83d"}, "Unicode"),
    *(
        ({"prompt": "w1"} | options, words)
        for options, words in [
            ({"max_token": 1}, "max_token"),
            ({"max_tokens": -1}, "max_tokens"),
            ({"n": "2"}, "n is"),
            ({"max_tokens": 10**30}, "over the limit"),
            ({"temperature": float("nan")}, "temperature"),
            ({"temperature": 10**400}, "temperature"),
            ({"top_p": 2}, "top-p"),
            ({"stop": [1]}, "stop"),
            ({"stop": ["a"] * 65}, "at most 64"),
            ({"logprobs": 6}, "logprobs"),
            ({"best_of": 2}, "best_of"),
            ({"suffix": "a"}, "suffix"),
            ({"logit_bias": {"w1": 1}}, "no id"),
            ({"\ud83d": 1}, "no key"),
            ({"logit_bias": {"50": 1}}, "id is 50"),
            ({"banned": ["zebra"]}, "not one token"),
            ({"session": "a", "n": 2}, "one stream"),
            ({"prompt": ["w1"] * 2, "n": 128}, "times n"),
        ]
    ),
]


@pytest.mark.parametrize(("body", "words"), BAD, ids=lambda value: ascii(value)[:40])
def test_a_bad_request_is_refused_by_name(server, body, words):
    status, reply = server.call("POST", "/v1/completions", body)
    assert status == 400
    assert words in reply["error"]["message"]


def test_a_failure_after_the_status_is_an_event(server):
    with pytest.raises(openai.APIError, match="every token is banned"):
        list(server.complete("w1", stream=True, banned=list(range(50))))


def test_bad_and_dropped_requests_change_no_other_text(server, local):
    def work(index):
        if index % 4 == 0:
            server.call("POST", "/v1/completions", BAD[index // 4 % len(BAD)][0])
        elif index % 4 == 1:
            server.begin(prompt=[3] * 500, max_tokens=ENDLESS, stream=index % 8 == 1).close()
        else:
            return server.complete([3] * index, seed=index).choices[0].text
        return None

    with ThreadPoolExecutor(8) as pool:
        texts = {i: text for i, text in enumerate(pool.map(work, range(120))) if text is not None}
    assert texts == {i: "".join(local.generate([3] * i, 16, Sampler(seed=i))) for i in texts}
    assert len(texts) == 60
    server.wait_for("txl_slots", 0)


def test_a_byte_model_and_one_with_no_vocabulary():
    text, model = random_text(0, 30), load(demo_bundle(), threads=1)
    with served(demo_bundle()) as server:
        (choice,) = server.complete(text, seed=0, echo=True, logprobs=1).choices
        session = server.call("POST", "/v1/sessions")[1]["id"]
        halves = [
            server.complete(session=session, max_tokens=1, logit_bias={byte: 100}).choices[0].text
            for byte in "é".encode()
        ]
    assert halves == ["", "é"]
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.text == text + "".join(model.generate(text, 16, Sampler(seed=0)))
    with served(tiny_bundle()[0]) as server:
        (choice,) = server.complete([1, 2], seed=0, echo=True, logprobs=1).choices
        with pytest.raises(openai.BadRequestError, match="no vocabulary"):
            server.complete("a")
        with pytest.raises(openai.BadRequestError, match="give a prompt"):
            server.complete("")
    assert choice.token_ids == load(tiny_bundle()[0]).complete([[1, 2]], 16, Sampler(seed=0))[0].ids


def test_the_tokenizers_routes(server):
    ids = server.call("POST", "/tokenize", {"prompt": "w1 café\nw2"})[1]["tokens"]
    assert ids == [4, 2, 0, 5]
    assert server.call("POST", "/detokenize", {"tokens": ids})[1]["prompt"] == "w1 café\nw2"
    assert server.call("POST", "/detokenize", {"tokens": [50]})[0] == 400
    assert server.call("GET", "/tokenizer_info")[1] == {"bos_token": "<eos>", "eos_token": "<eos>"}


def test_what_openai_allows(server, local):
    greedy = "".join(local.generate([0], 16, Sampler(0)))
    for prompt in "", None, [], [""]:
        assert server.complete(prompt, top_p=0, stop="", suffix=None).choices[0].text == greedy


def test_a_client_that_leaves_at_once_moves_no_session_and_leaves_no_work(server):
    sessions = [server.call("POST", "/v1/sessions")[1]["id"] for _ in range(20)]

    def leave(index):
        for turn in range(9):
            body = {"prompt": [3] * 1000, "session": sessions[index], "max_tokens": ENDLESS}
            with server.begin(**body):
                time.sleep((index + turn) % 6 / 500)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(leave, range(20)))
    server.wait_for("txl_slots", 0)
    for session in sessions:
        assert server.complete(session=session, max_tokens=0).usage.total_tokens == 0
        assert server.call("GET", f"/v1/sessions/{session}")[1]["tokens_seen"] == 0
        server.call("DELETE", f"/v1/sessions/{session}")


def test_rescoring_and_suggestions(server, local):
    session, stream = server.call("POST", "/v1/sessions")[1]["id"], local.stream()
    server.complete("w1", session=session, max_tokens=0)
    stream.feed("w1 w2")
    body = {"candidates": ["w3", "café zebra", ""], "scores": [-9, 0, 0], "lm_weight": 0.5}
    expected = stream.rescore(**body).to_dict()
    for start in {"context": "w1 w2"}, {"context": "w2", "session": session}:
        found = server.call("POST", "/v1/rescore", body | start)[1]
        assert (found["best"], found["text"]) == (expected["best"], expected["text"])
        scores = [[each["score"] for each in r["candidates"]] for r in (found, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    found = server.call("POST", "/v1/suggest", {"prompt": "w2", "session": session, "k": 3})[1]
    assert [each["id"] for each in found["suggestions"]] == [s.id for s in stream.suggest(3)]
    found = server.call("POST", "/v1/suggest", {"prompt": "zebra CA", "complete": True})[1]
    assert ([each["text"] for each in found["suggestions"]], found["unknown"]) == (["café"], 1)
    assert server.call("GET", f"/v1/sessions/{session}")[1]["tokens_seen"] == 1
    server.call("DELETE", f"/v1/sessions/{session}")
    for bad in {}, {"candidates": [None]}, {"candidates": ["w1"], "scores": ["a"]}, {"k": 1}:
        assert server.call("POST", "/v1/rescore", bad)[0] == 400
    server.wait_for("txl_slots", 0)


@pytest.mark.parametrize("backend", ["fused", "onnxruntime"])
def test_a_bundle_may_be_replaced_while_it_is_served(backend, tmp_path):
    def export(seed):
        checkpoint = tiny_checkpoint(seed, WordTokenizer(WORDS[:: 1 - 2 * seed]), cutoffs=(10, 30))
        return export_bundle(checkpoint, tmp_path, max_segment_len=8, force=True).bundle

    bundle = export(0)
    expected = load(bundle).complete(["w1"], 40, Sampler(seed=0))[0].text
    with served(bundle, "--backend", backend) as server:
        export(1)
        assert server.complete("w1", max_tokens=40, seed=0).choices[0].text == expected


@pytest.mark.parametrize(
    ("marks", "expected"), [({}, ["<s>", "</s>"]), ({"end": "w9", "start": "w8"}, ["w8", "w9"])]
)
def test_a_subword_tokenizer_reports_its_start_and_end(marks, expected, tmp_path):
    checkpoint = tiny_checkpoint(0, subwords(**marks))
    with served(export_bundle(checkpoint, tmp_path, target="cpu").bundle) as server:
        assert list(server.call("GET", "/tokenizer_info")[1].values()) == expected
        (choice,) = server.complete("", echo=True, logprobs=0).choices
    assert choice.logprobs.tokens[0] == expected[0]
