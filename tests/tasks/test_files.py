"""txl-export run: files as users save them, in and out."""

import csv
import functools
import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.bundles import scratch_folder, tiny_bundle
from tests.cli.running import TOKENIZER, refusal, run, word_bundle
from tests.tasks.oracles import recorded, xlnet, xlnet_bundle
from tests.tiny import AGENT, tiny_checkpoint
from txl_export import InputError, Predictor, export_bundle, load
from txl_export.tasks import compare_on_table, run_files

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
    assert [record["name"] for record in found] == [f"standard input:{n}" for n in (1, 2, 3, 4)]
    assert "nothing to read" in found.pop(2)["error"]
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
    assert list(brief) == [
        "premise",
        "hypothesis",
        "name",
        "label",
        "score",
        "probabilities",
        "truncated",
        "unknown",
    ]
    records(folder, "--field", "premise,hypothesis", "--outputs", "-o", "out.jsonl", stdin=line)
    logits = pytest.approx(case["outputs"], abs=1e-4)
    assert json.loads(Path("out.jsonl").read_text()) == brief | {"outputs": logits}


@pytest.mark.parametrize("flags", [(), ("--lines",)])
def test_the_blanks_that_end_a_text_file_are_no_tokens(flags):
    folder, case = xlnet_bundle("classifier").folder, recorded(xlnet("classifier"))["documents"][0]
    (found,) = records(folder, "--outputs", *flags, stdin=case["texts"][0] + "  \r\n")
    assert found["outputs"] == pytest.approx(case["outputs"], abs=1e-4)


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
def test_a_bad_line_is_reported_in_its_place_and_alone_replaces_nothing(line, cause):
    result = run("run", word_bundle(), stdin=f'{{"text": "w1"}}\n{line}\n{{"text": "w1"}}\n')
    before, bad, after = map(json.loads, result.stdout.splitlines())
    assert before["outputs"] == after["outputs"]
    assert "standard input:2" in bad["error"]
    assert cause in bad["error"]
    assert "1 of 3 rows failed" in result.stderr
    Path("in.jsonl").write_text(line)
    Path("out.jsonl").write_text("old")
    assert cause in refusal("run", word_bundle(), "in.jsonl", "-o", "out.jsonl")
    assert Path("out.jsonl").read_text() == "old"


@functools.cache
def classifier():
    return Predictor(load(xlnet_bundle("classifier")))


def table(path, **options):
    with open(path, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file, **options))


TEXTS = ['The cat, "naïve",\nsat.', "=Who sat?"]
QUOTED = '"The cat, ""naïve"",\nsat."'
FORMS = {
    "a.csv": f"n,text\n1,{QUOTED}\n2,=Who sat?\n",
    "pandas.csv": f",text\n0,{QUOTED}\n1,=Who sat?",
    "excel.csv": f"sep=;\nReviews;\n;\nn; Text \n1;{QUOTED}\n\n2;=Who sat?  ;;\n",
    "one-column.csv": f"text\n{QUOTED}\n=Who sat?\n",
    "a.tsv": f"n\ttext\n1\t{QUOTED}\n2\t=Who sat?\n",
    "unicode-text.txt": f"n\ttext\n1\t{QUOTED}\n2\t=Who sat?\n",
    "records.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "columns.json": json.dumps({"n": {"0": 1, "1": 2}, "text": dict(enumerate(TEXTS))}),
    "split.json": json.dumps({"columns": ["text"], "data": [[text] for text in TEXTS]}),
    "strings.json": json.dumps(TEXTS),
    "lines.json": "\n".join(json.dumps({"text": text}) for text in TEXTS),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMS)
def test_a_table_in_any_form_named_or_piped(name, encoding):
    Path(name).write_text(FORMS[name], encoding, newline="\r\n")
    run_files(classifier(), name, "out.npy")
    wanted = [result.outputs for result in classifier().run(TEXTS)]
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-5)
    if name != "excel.csv":  # only a name shows that a table starts below a title
        found = records(
            classifier().model.bundle.folder, "--outputs", stdin=Path(name).read_bytes()
        )
        np.testing.assert_allclose([row["outputs"] for row in found], wanted, atol=1e-5)


@pytest.mark.parametrize("text", ["Text, context, and more.\nWell, well, well.", "Question\nWho?"])
def test_prose_is_not_taken_for_a_table(text):
    (found,) = records(classifier().model.bundle.folder, "--outputs", stdin=text)
    np.testing.assert_allclose(found["outputs"], classifier()(text).outputs, atol=1e-5)


def test_the_same_rows_are_written_with_every_score():
    rows = f"label,text,score\nbad,{QUOTED},-3.5\n@x,=Who sat?,+1\nbad,,\nbad,a,b,c\n"
    Path("in.csv").write_text(rows, "utf-8")
    summary = run_files(classifier(), "in.csv", "out.csv")
    first, second, empty, wide = table("out.csv")
    assert (summary.rows, summary.failed) == (4, 2)
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbflabel,text,score,")
    assert [first[key] for key in ("label", "text", "score")] == ["bad", TEXTS[0], "-3.5"]
    assert [second[key] for key in ("label", "text", "score")] == ["'@x", "'=Who sat?", "'+1"]
    labels = classifier()(TEXTS[0]).labels
    assert (first["predicted_label"], first["error"]) == (labels["label"], "")
    scores = {name: float(first[f"score_{name}"]) for name in labels["probabilities"]}
    assert scores == pytest.approx(labels["probabilities"], abs=1e-5)
    assert "in.csv:5: the text is empty" in empty["error"]
    assert (wide["unread"], wide["predicted_label"]) == ("c", "")

    run_files(classifier(), "in.csv", "out.json")
    first, *_ = json.loads(Path("out.json").read_text())
    assert (first["input_label"], first["label"]) == ("bad", labels["label"])


def test_a_stray_quotation_mark_takes_no_other_row_with_it():
    texts = ['"The cat sat', "Who sat?", '"No" cat', 'The mat"', "No"]
    Path("in.tsv").write_text("text\tn\n" + "".join(f"{text}\t1\n" for text in texts))
    run_files(classifier(), "in.tsv", "out.tsv")
    assert [(r["text"], r["error"]) for r in table("out.tsv", delimiter="\t")] == [
        (t, "") for t in texts
    ]


def test_blank_lines_keep_their_rows_in_an_array():
    records(word_bundle(), "--lines", "-o", "out.npy", stdin="\nw1\n\nw2\n\n")
    assert np.isnan(np.load("out.npy")).all(axis=1).tolist() == [True, False, True, False, True]


def test_a_result_counts_unknown_words_and_says_when_it_was_cut():
    result = run("run", word_bundle(), "--max-length", 3, stdin="w1 zebra w2 w3")
    assert json.loads(result.stdout).items() >= {"truncated": True, "unknown": 1}.items()
    assert "1 of 1 rows were cut to 3 tokens" in result.stderr


def test_no_result_depends_on_the_segment_length():
    bundle, ids = tiny_bundle(same_length=False)[0], list(range(30))
    short, long = (Predictor(load(bundle, segment_len=n))(ids).outputs for n in (2, 8))
    np.testing.assert_array_equal(short, long)


def test_a_long_table_takes_no_more_memory_than_a_short_one():
    peaks = []
    for count in (400, 1_600):
        Path("in.csv").write_text("text,note\n" + f"No,{'x' * 2_000}\n" * count)
        tracemalloc.start()
        assert run_files(classifier(), "in.csv", "out.csv").rows == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000  # the extra rows hold 2.4 MB


def test_a_precision_is_compared_with_fp32_on_a_table():
    words = ["The", "cat", "sat", "on", "mat", "Who", "dog", "ran"]
    texts = [" ".join(three) for three in itertools.permutations(words, 3)][::3]
    rough = load(xlnet_bundle("classifier", precision="int4"))
    exact, rounded = (
        [r.labels["label"] for r in p.run(texts)] for p in (classifier(), Predictor(rough))
    )
    truth = ["bad" if i % 2 else exact[i] for i in range(len(texts))]
    cells = (
        f"{text},{0 if label == 'bad' else label}\n"
        for text, label in zip(texts, truth, strict=True)
    )
    Path("in.csv").write_text("text,label\n,bad\n" + "".join(cells), "utf-8")
    found = compare_on_table(rough, classifier().model, "in.csv")
    assert (found.rows, found.failed, found.labelled) == (len(texts) + 1, 1, len(texts))
    assert found.changed == np.not_equal(exact, rounded).sum() > 0
    assert found.agreement == pytest.approx(np.equal(exact, rounded).mean())
    assert found.accuracy == pytest.approx(np.equal(truth, rounded).mean())
    assert found.reference_accuracy == pytest.approx(np.equal(truth, exact).mean())
    assert found.largest_error > 0.01
    Path("in.csv").write_text("text,label\nNo,awful\n")
    with pytest.raises(InputError, match=r"in\.csv:2 has the label 'awful'"):
        compare_on_table(rough, classifier().model, "in.csv")


def test_other_mistakes_are_named():
    np.save("cube.npy", np.zeros((2, 2, 2), int))
    np.save("huge.npy", np.full((2, 5), 3e38))
    assert "overflow" in refusal("run", vector_bundle(), "huge.npy")
    ragged = ("--lines", "--pooling", "none", "-o", "out.npy")
    assert "make no array" in refusal("run", word_bundle(), *ragged, stdin="\n".join(LINES))
    assert "no documents" in refusal("run", word_bundle(), "--lines", stdin="")
    assert "give [length] or [rows, length]" in refusal("run", word_bundle(), "cube.npy")
    assert "whose last axis is 5" in refusal("run", vector_bundle(), "cube.npy")
    assert "reads vectors, not text" in refusal("run", vector_bundle(), stdin="w1")
    assert "which is an input" in refusal("run", word_bundle(), "cube.npy", "-o", "cube.npy")
    assert not Path("out.npy").exists()
    Path("in.csv").write_text(rows := "review,stars\nw1,5\n")
    assert "no column 'body' among ['review', 'stars']" in refusal(
        "run", word_bundle(), "in.csv", "--field", "body"
    )
    assert "no column 'text' among ['review'" in refusal("run", word_bundle(), stdin=rows)
    assert "can't write .xlsx" in refusal("run", word_bundle(), "-o", "a.xlsx", stdin="w1")
