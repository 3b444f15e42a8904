"""Embeddings, labels and ranks from a real server, beside the PyTorch reference."""

import asyncio
import functools
import threading
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from aiohttp.test_utils import TestClient, TestServer

from tests.bundles import scratch_folder
from tests.serving.harness import subwords
from tests.serving.http_server import served
from tests.tiny import XLNET, tiny_checkpoint
from txl_export import Predictor, ServerLimits, export_bundle, load
from txl_export.serving.app import Server

LABELS = ["bad", "fair", "good"]
KINDS = {
    "embed": ({"output_widths": (), "output_activations": ()}, {"pooling": "mean"}),
    "classify": ({}, {"pooling": "last", "labels": LABELS}),
    "regress": ({"output_widths": (32, 1)}, {"pooling": "last"}),
    "tag": ({}, {"pooling": "none", "labels": LABELS}),
    "answer": ({"output_widths": (32, 2)}, {"pooling": "none"}),
}
TEXTS = ["w1 w2", "w3", "w4 zebra w5 w6"]


@functools.cache
def encoder(kind):
    changes, task = KINDS[kind]
    checkpoint = tiny_checkpoint(0, subwords(), **XLNET | changes, segment_len=8, mem_len=0)
    checkpoint = replace(checkpoint, task={"kind": kind, "max_length": 8, **task})
    return export_bundle(
        checkpoint, scratch_folder(), max_segment_len=8, target="cpu"
    ).bundle, checkpoint


def reference(kind, *texts):
    ids, types = [], []
    for index, text in enumerate(texts):
        ids += subwords().encode(text).tolist()
        types += [index] * (len(ids) - len(types))
    with torch.no_grad():
        outputs, _ = encoder(kind)[1].model()(torch.tensor([ids]), None, torch.tensor([types]))
    pooled = {"mean": outputs[0].mean(0), "last": outputs[0, -1], "none": outputs[0]}
    return pooled[KINDS[kind][1]["pooling"]]


def approx(score):
    return pytest.approx(score.item(), abs=1e-4)


def in_process(kind, converse, **limits):
    async def run():
        server = Server(load(encoder(kind)[0], threads=1), "", None, None, ServerLimits(**limits))
        async with TestClient(TestServer(server.application())) as client:
            return await converse(client, server)

    return asyncio.run(run())


def post(kind, path, body, **limits):
    async def converse(client, server):
        response = await client.post(path, json=body)
        return response.status, await response.json(), response.headers

    return in_process(kind, converse, **limits)


def test_openais_client_gets_embeddings():
    expected = [reference("embed", text) for text in TEXTS]
    ids = [subwords().encode(text).tolist() for text in TEXTS]
    with served(encoder("embed")[0]) as server:
        create = functools.partial(server.client.embeddings.create, model="any")
        reply = create(input=TEXTS)
        for found in reply, create(input=TEXTS, encoding_format="float"), create(input=ids):
            np.testing.assert_allclose([d.embedding for d in found.data], expected, atol=1e-4)
        for single in TEXTS[0], ids[0]:
            (found,) = create(input=single, dimensions=32).data
            np.testing.assert_allclose(found.embedding, expected[0], atol=1e-4)
        assert (reply.usage.prompt_tokens, reply.usage.unknown_words) == (7, 1)
        assert create(input="w1 " * 9).usage.truncated == 1
        for bad in {"input": []}, {"input": ["w1", " "]}, {"input": "w1", "dimensions": 8}:
            with pytest.raises(openai.BadRequestError, match=r"give|leave"):
                create(**bad)
        assert server.call("POST", "/predict", {"inputs": "w1"})[0] == 424
        for path in "/v1/completions", "/v1/sessions", "/v1/suggest":
            assert "hidden states only" in server.call("POST", path)[1]["error"]["message"]
        assert server.metric("txl_slots") == 0


@pytest.mark.parametrize("raw", [False, True])
def test_predict_takes_a_text_a_pair_or_a_batch(raw):
    def expected(*texts):
        scores = reference("classify", *texts) if raw else reference("classify", *texts).softmax(0)
        ranked = sorted(zip(scores.tolist(), LABELS, strict=True), reverse=True)
        return [{"score": pytest.approx(score, abs=1e-4), "label": name} for score, name in ranked]

    for inputs, wanted in [
        (TEXTS[0], expected(TEXTS[0])),
        (TEXTS[:2], expected(*TEXTS[:2])),
        ([TEXTS[2:], TEXTS[:2]], [expected(TEXTS[2]), expected(*TEXTS[:2])]),
    ]:
        _, found, headers = post("classify", "/predict", {"inputs": inputs, "raw_scores": raw})
        assert found == wanted
    assert (headers["X-Unknown-Words"], headers["X-Truncated"]) == ("1", "0")


def test_predict_tags_each_token():
    scores = reference("tag", TEXTS[2]).softmax(-1)
    expected = [
        {"index": i, "token": token, "label": LABELS[row.argmax()], "score": approx(row.max())}
        for i, (token, row) in enumerate(zip(["w4", "<unk>", "w5", "w6"], scores, strict=True))
    ]
    _, found, headers = post("tag", "/predict", {"inputs": [TEXTS[2:], TEXTS[1:2]]})
    assert (found[0], len(found[1]["tokens"])) == ({"tokens": expected}, 1)
    assert headers["X-Unknown-Words"] == "1"


def test_predict_answers_a_question_with_a_slice_of_its_passage():
    question, words = "w7 w8", ["w1", "zebra", "w2", "w3"]
    passage = "  ".join(words)
    starts, ends = reference("answer", passage, question).softmax(0)[: len(words)].T
    score, first, last = max((starts[i] * ends[j], i, j) for j in range(4) for i in range(j + 1))
    found = post("answer", "/predict", {"inputs": [question, passage]})[1]
    assert (found["answer"], found["score"]) == ("  ".join(words[first : last + 1]), approx(score))
    assert passage[found["start"] : found["end"]] == found["answer"]
    status, reply, _ = post("answer", "/predict", {"inputs": question})
    assert (status, "question" in reply["error"]) == (422, True)


def test_rerank_sorts_texts_by_the_sigmoid_of_one_output():
    logits = torch.cat([reference("regress", "w7", text) for text in TEXTS])
    body, order = {"query": "w7", "texts": TEXTS}, logits.argsort(descending=True).tolist()
    assert post("regress", "/rerank", body)[1] == [
        {"index": i, "score": pytest.approx(logits[i].sigmoid().item(), abs=1e-4)} for i in order
    ]
    best = post("regress", "/rerank", body | {"raw_scores": True, "return_text": True})[1][0]
    assert (best["score"], best["text"]) == (
        pytest.approx(logits.max().item(), abs=1e-4),
        TEXTS[order[0]],
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "words"),
    [
        ("/predict", {}, 422, "Validation", "'inputs' is missing"),
        ("/predict", {"inputs": []}, 400, "Empty", "nothing to read"),
        ("/predict", {"inputs": TEXTS}, 422, "Validation", "a text or a pair"),
        ("/predict", {"inputs": [["w1"], [""]]}, 422, "Validation", "input 1"),
        ("/predict", {"inputs": "w1 " * 9, "truncate": False}, 422, "Validation", "8 tokens"),
        ("/predict", {"inputs": "w1 " * 9, "truncation_direction": "Left"}, 422, "", "the right"),
        ("/predict", {"inputs": [["w1"]] * 5}, 422, "Validation", "limit of 4 inputs"),
        ("/predict", {"inputs": [["w1 " * 8]] * 3}, 422, "Validation", "limit of 20 tokens"),
        ("/rerank", {"query": "w1", "texts": ["w2"]}, 424, "Backend", "one output"),
    ],
)
def test_errors_have_text_embeddings_inferences_form(path, body, status, kind, words):
    found, reply, _ = post("classify", path, body, max_batch=2, max_queue=2, max_tokens=20)
    assert (found, reply["error_type"]) == (status, kind or "Validation")
    assert words in reply["error"]


def test_clients_share_batches_and_one_that_leaves_is_dropped(monkeypatch):
    sizes, honest, busy = [], Predictor.run_prepared, threading.Event()
    counted = lambda self, given, **more: sizes.append(len(given)) or honest(self, given, **more)  # noqa: E731
    monkeypatch.setattr(Predictor, "run_prepared", counted)

    async def converse(client, server):
        async def until(waiting, in_hand):
            while (len(server.routes._waiting), server.in_hand) != (waiting, in_hand):
                await asyncio.sleep(0.01)

        server.worker.submit(busy.wait, 30)
        send = functools.partial(client.post, "/v1/embeddings")
        sent = [asyncio.ensure_future(send(json={"input": text})) for text in TEXTS * 2]
        await asyncio.wait_for(until(6, 6), 30)
        assert (await send(json={"input": "w1"})).status == 429
        sent.pop().cancel()
        await asyncio.wait_for(until(6, 5), 30)
        busy.set()
        return [(await (await each).json())["data"][0]["embedding"] for each in sent]

    found = in_process("embed", converse, max_batch=4, max_queue=2)
    expected = [reference("embed", text) for text in (TEXTS * 2)[:5]]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert list(filter(None, sizes)) == [4, 1]
