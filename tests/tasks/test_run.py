"""txl-export run, against the reference model."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.bundles import scratch_folder, tiny_bundle
from tests.cli.running import TOKENIZER, refusal, run, word_bundle
from tests.tasks.oracles import recorded, xlnet, xlnet_bundle
from tests.tiny import AGENT, tiny_checkpoint
from txl_export import Predictor, export_bundle, load

LINES = ["The cat w1 w2 .", "w3", "the w3 w4 w5 w6 w7 cat w8 . w9 w10 w11 the w12 w13 w14 w15 ."]
POOLINGS = {
    "last": lambda x: x[-1],
    "first": lambda x: x[0],
    "mean": lambda x: x.mean(axis=0),
    "max": lambda x: x.max(axis=0),
    "none": lambda x: x,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def vector_bundle():
    return export_bundle(tiny_checkpoint(**AGENT), scratch_folder()).bundle.folder


def reference(checkpoint, inputs):
    model, memory, parts = checkpoint.model(), None, []
    for segment in torch.as_tensor(inputs)[None].split(checkpoint.config.segment_len, dim=1):
        values, memory = model(segment, memory)
        parts.append(values[0].numpy())
    return np.concatenate(parts)


def records(*arguments, **options):
    return [json.loads(line) for line in run("run", *arguments, **options).stdout.splitlines()]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_line_gets_its_embedding_in_order(pooling):
    text = "\n".join([*LINES[:2], "  ", LINES[2]])
    found = records(word_bundle(), "--lines", "--pooling", pooling, "--batch", 2, stdin=text)
    assert [record["name"] for record in found] == [f"standard input:{n}" for n in (1, 2, 4)]
    for record, line in zip(found, LINES, strict=True):
        states = reference(tiny_checkpoint(0, TOKENIZER), TOKENIZER.encode(line))
        np.testing.assert_allclose(record["outputs"], POOLINGS[pooling](states), atol=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_of_a_document_gives_the_same(encoding):
    ids = TOKENIZER.encode(LINES[2])
    lines = [{"text": LINES[2], "id": 7, "ids": [1]}, {"input_ids": ids.tolist()}]
    files = {"a.txt": LINES[2], "b.jsonl": "\n".join(map(json.dumps, lines))}
    for name, text in files.items():
        Path(name).write_text(text + "\n", encoding, newline="\r\n")
    np.save("c.npy", ids.astype(np.int16))
    found = records(word_bundle(), *files, "c.npy")
    found += records(word_bundle(), "--field", "body", stdin=json.dumps({"body": LINES[2]}))
    assert [r["name"] for r in found] == ["a.txt", "7", "b.jsonl:2", "c.npy", "standard input:1"]
    np.testing.assert_allclose([r["outputs"] for r in found], [found[0]["outputs"]] * 5, atol=1e-5)


def test_vectors_go_from_one_array_to_another():
    vectors = np.random.default_rng(0).standard_normal((11, 13, 5), np.float32)
    np.save("in.npy", np.asfortranarray(vectors, np.float64))
    assert records(vector_bundle(), "in.npy", "-o", "out.npy") == []
    wanted = [reference(tiny_checkpoint(**AGENT), row) for row in vectors]
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-4)


def test_labels_come_with_outputs_when_asked():
    folder, case = xlnet_bundle("classifier").folder, recorded(xlnet("classifier"))["documents"][4]
    line = json.dumps(dict(zip(("premise", "hypothesis"), case["texts"], strict=True)))
    (brief,) = records(folder, "--field", "premise,hypothesis", stdin=line)
    assert list(brief) == ["name", "label", "score"]
    records(folder, "--field", "premise,hypothesis", "--outputs", "-o", "out.jsonl", stdin=line)
    logits = pytest.approx(case["segments"][-1], abs=1e-4)
    assert json.loads(Path("out.jsonl").read_text()) == brief | {"outputs": logits}


@pytest.mark.parametrize("flags", [(), ("--lines",)])
def test_the_blanks_that_end_a_text_file_are_no_tokens(flags):
    folder, case = xlnet_bundle("classifier").folder, recorded(xlnet("classifier"))["documents"][0]
    (found,) = records(folder, "--outputs", *flags, stdin=case["texts"][0] + "  \r\n")
    assert found["outputs"] == pytest.approx(case["segments"][-1], abs=1e-4)


def test_an_arrays_padding_is_not_read():
    folder, padded = xlnet_bundle("classifier").folder, recorded(xlnet("classifier"))["padded"]
    np.save("padded.npy", padded["input_ids"])
    rows = zip(np.array(padded["input_ids"]), np.array(padded["attention_mask"]), strict=True)
    wanted = [r.outputs for r in Predictor(load(folder)).run(ids[mask == 1] for ids, mask in rows)]
    records(folder, "padded.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-5)


def test_an_endless_source_is_read_only_a_little_ahead():
    counter, model = itertools.count(), load(tiny_bundle()[0])
    results = Predictor(model).run(([1, 2, 3] for _ in counter), batch=2)
    assert len(list(itertools.islice(results, 40))) == 40
    assert next(counter) == 64
    assert len(model.backend.pool) == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"body": "w1"}', "name the text's key with --field"),
        ('{"text": null}', "'text' is None; give a string"),
        ('{"question": "w1"}', "'context' is None"),
        ('{"text": "w1", "text_pair": "w2"}', "can't join a pair"),
        ('{"input_ids": []}', "nothing to read"),
        ('{"input_ids": [1, 99999]}', "id 99999 is outside"),
        ('{"input_ids": [1], "token_type_ids": [1]}', "has no token types"),
        ('{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}', "has a gap"),
        ('{"input_ids": [1, 2], "attention_mask": [1, "a"]}', "give 2 zeros and ones"),
        ('{"input_ids": [1', "not valid JSON"),
    ],
)
def test_a_bad_line_is_named_and_the_old_output_stays(line, cause):
    Path("in.jsonl").write_text(f'{{"text": "w1"}}\n{line}\n')
    Path("out.jsonl").write_text("old")
    error = refusal("run", word_bundle(), "in.jsonl", "-o", "out.jsonl")
    assert "in.jsonl:2" in error
    assert cause in error
    assert Path("out.jsonl").read_text() == "old"


def test_other_mistakes_are_named():
    np.save("cube.npy", np.zeros((2, 2, 2), int))
    np.save("huge.npy", np.full((2, 5), 3e38))
    assert "overflow" in refusal("run", vector_bundle(), "huge.npy")
    ragged = ("--lines", "--pooling", "none", "-o", "out.npy")
    assert "make no array" in refusal("run", word_bundle(), *ragged, stdin="\n".join(LINES))
    assert "no documents" in refusal("run", word_bundle(), "--lines", stdin="\n")
    assert "give [length] or [rows, length]" in refusal("run", word_bundle(), "cube.npy")
    assert "whose last axis is 5" in refusal("run", vector_bundle(), "cube.npy")
    assert "reads vectors, not text" in refusal("run", vector_bundle(), stdin="w1")
    assert "which is an input" in refusal("run", word_bundle(), "cube.npy", "-o", "cube.npy")
    assert not Path("out.npy").exists()
