import json
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.bundles import demo_bundle
from tests.cli.running import TEXT, TOKENIZER, document, refusal, run
from tests.tiny import reference_nll, tiny_checkpoint
from tests.upstream import CORPORA, expected, needs_upstream
from txl_export import export_bundle
from txl_export.text.corpora import corpus_tokenizer

IDS = TOKENIZER.encode(TEXT)
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: (
        text.replace(": ", ":\t") if "{" in text else text.replace(" ", "\t")
    ).encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
}


def losses(rows):
    return reference_nll(tiny_checkpoint().model(), np.array(rows), 6)


def json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def test_text_gives_the_reference_figures(bundle, text):
    result, nll = document("score", bundle, text, "--per-token", "out.npy"), losses([IDS])[0]
    np.testing.assert_allclose(np.load("out.npy"), nll, atol=1e-4, strict=True)
    assert result["tokens"] == len(IDS) - 1
    assert result["nll"] == pytest.approx(nll.mean(), abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["nll"]))
    bits = result["nll"] / math.log(2)
    assert result["bits_per_character"] == pytest.approx(bits * len(IDS) / len(TEXT))
    assert (result["mem_len"], result["unknown"]) == (10, 0)
    shown = run("score", bundle, text).stdout
    assert f"{result['perplexity']:.6g}" in shown
    assert "segment 6, memory 10, clamp 7, same_length on" in shown


def test_standard_input_and_other_backends_agree(bundle, text):
    clean = document("score", bundle, text)
    assert document("score", bundle, stdin=TEXT) == clean
    assert document("score", bundle, "-", stdin=TEXT) == clean
    for backend in "eager", "onnxruntime-whole":
        other = document("score", bundle, text, "--backend", backend, "--segment-len", 3)
        assert (other["backend"], other["segment_len"]) == (backend, 3)
        assert other["nll"] == pytest.approx(clean["nll"], abs=1e-5)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_score_the_same_however_they_were_saved(bundle, form):
    lines = json_lines({"id": "é", "text": TEXT}, {"id": 2, "text": "the cat"})
    for content, flags in (TEXT, []), (lines, ["--jsonl"]):
        saved = SAVED_AS[form](content)
        Path("saved").write_bytes(saved)
        clean = document("score", bundle, *flags, stdin=content)
        assert document("score", bundle, "saved", *flags) == clean
        assert document("score", bundle, *flags, stdin=saved) == clean


def test_a_byte_model_scores_a_files_text_unless_it_is_asked_for_its_bytes():
    folder, text = demo_bundle().folder, "Well, Prince,\nso Natásha left.\n"
    clean = document("score", folder, stdin=text)
    for form in "crlf", "cr", "bom", "utf-16":
        saved = SAVED_AS[form](text)
        assert document("score", folder, stdin=saved) == clean
        assert document("score", folder, "--bytes", stdin=saved)["tokens"] == len(saved) - 1
    assert "not UTF-8" in refusal("score", folder, stdin=b"Well\xff")


@pytest.mark.parametrize(("corpus", "spell"), [("enwik8", ord), ("text8", {" ": "_"}.get)])
def test_a_prepared_corpus_of_characters_needs_no_flag(corpus, spell):
    text = "a cab " * 30
    tokens = [str(spell(letter) or letter) for letter in text]
    tokenizer = corpus_tokenizer(sorted(set(tokens)), corpus, size=50)
    folder = export_bundle(tiny_checkpoint(0, tokenizer), "b", target="cpu").bundle.folder
    assert document("score", folder, stdin=" ".join(tokens)) == document(
        "score", folder, stdin=text
    )


@pytest.mark.parametrize("name", ["ids.npy", "ids.NPZ", "text.txt.gz"])
def test_a_byte_model_does_not_take_an_array_or_an_archive_for_text(name):
    Path(name).write_bytes(b"\x93NUMPY")
    assert f"{name} is named as" in refusal("score", demo_bundle().folder, name)


def test_unknown_words_are_reported(bundle):
    result = run("score", bundle, "--json", stdin="the zebra cat okapi <unk>")
    assert json.loads(result.stdout)["unknown"] == 2
    assert "2 words are not in the vocabulary" in result.stderr


@pytest.mark.parametrize("shape", [(20,), (1, 20), (11, 9)])
@pytest.mark.parametrize("dtype", ["int64", "uint8", ">i4"])
def test_ids(bundle, shape, dtype, monkeypatch):
    monkeypatch.setattr("txl_export.streams.inputs._BLOCK", 19)  # cuts rows, and joins them
    ids = np.random.default_rng(0).integers(50, size=shape)
    np.save("ids.npy", np.asfortranarray(ids.astype(dtype)))
    result = document("score", bundle, "--ids", "ids.npy", "--per-token", "out.npy")
    nll = losses(np.atleast_2d(ids)).reshape(*shape[:-1], -1)
    np.testing.assert_allclose(np.load("out.npy"), nll, atol=1e-4, strict=True)
    assert (result["tokens"], result["bits_per_character"]) == (nll.size, None)


def test_streams_cut_one_text_into_equal_runs(bundle, text):
    assert len(IDS) % 5
    run("score", bundle, text, "--streams", 5, "--per-token", "out.npy")
    nll = losses(IDS[: len(IDS) // 5 * 5].reshape(5, -1))
    np.testing.assert_allclose(np.load("out.npy"), nll, atol=1e-4, strict=True)


@pytest.mark.parametrize("flags", [[], ["--streams", 1], ["--streams", 2]])
def test_many_files_get_a_result_each(bundle, text, flags):
    Path("short").write_text("the cat")
    Path("empty").touch()
    names = ["short", "empty", text, "short"]
    result = document("score", bundle, *names, *flags, "--per-token", "out.npy")
    short, long = losses([TOKENIZER.encode("the cat")])[0], losses([IDS])[0]
    np.testing.assert_allclose(np.load("out.npy"), [*short, *long, *short], atol=1e-4)
    assert [each["name"] for each in result["documents"]] == names
    means = [each["nll"] for each in result["documents"]]
    assert means == pytest.approx([short.mean(), None, long.mean(), short.mean()], abs=1e-5)
    assert result["nll"] == pytest.approx(np.load("out.npy").mean(), abs=1e-5)


def test_json_lines(bundle, text, monkeypatch):
    monkeypatch.setattr("txl_export.text.files.BLOCK_BYTES", 7)
    first, second = (
        json_lines({"id": 7, "text": TEXT}),
        json_lines({"id": None, "ids": IDS.tolist()}),
    )
    Path("a.JSONL").write_text(f"{first}\n\ufeff{second}", encoding="utf-8")
    nll = pytest.approx(document("score", bundle, text)["nll"], abs=1e-5)
    each = document("score", bundle, "a.JSONL")["documents"]
    assert [(d["name"], d["nll"]) for d in each] == [("7", nll), ("a.JSONL:3", nll)]
    assert (
        document("score", bundle, "--field", "body", stdin=json_lines({"body": TEXT}))["nll"] == nll
    )


def test_json_is_not_taken_for_text(bundle, text):
    line, clean = json_lines({"text": TEXT}), document("score", bundle, text)
    Path("a.json").write_text(line)
    assert document("score", bundle, "a.json")["nll"] == clean["nll"]
    assert document("score", bundle, stdin=line)["nll"] == clean["nll"]
    assert "documents" not in document("score", bundle, "a.json", "--plain")
    assert "one JSON object on each line" in refusal("score", bundle, stdin=f"[\n{line}]")


def test_a_very_long_table_keeps_every_row(bundle):
    lines = json_lines(*[{"ids": [1, 2]}] * 1001)
    shown = run("score", bundle, "--jsonl", "--streams", 512, stdin=lines).stdout
    assert shown.count("standard input:") == 1001


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, 50], "id 50 is outside the vocabulary; give ids from 0 to 49"),
        ([[1, 2], [3, -1]], "id -1 is outside"),
        (np.array([1, 2**64 - 1], np.uint64), f"id {2**64 - 1} is outside"),
        ([1, 2**32 + 1], f"id {2**32 + 1} is outside"),
        ([1.0, 2.5], "float64, not integers"),
        ([True, False], "bool, not integers"),
        (["1", "2"], "strings, not integers"),
        (np.array([[1, 2], [3]], object), "numpy.save"),
        (3, "shape ()"),
        (np.zeros((0, 4), int), "shape (0, 4)"),
        ([[1], [2], [3]], "n at least 2"),
        ([[[1, 2]]], "shape (1, 1, 2)"),
    ],
)
def test_bad_ids(bundle, ids, words):
    np.save("ids.npy", ids)
    line = refusal("score", bundle, "--ids", "ids.npy", "--per-token", "out.npy")
    assert words in line
    assert "ids.npy" in line
    assert list(Path().iterdir()) == [Path("ids.npy")]


def test_an_id_file_cut_short_anywhere(bundle):
    np.save("ids.npy", np.arange(9))
    data = Path("ids.npy").read_bytes()
    for size in 0, 4, 9, 60, 128, len(data) - 1:
        Path("ids.npy").write_bytes(data[:size])
        assert "not a complete .npy file" in refusal("score", bundle, "--ids", "ids.npy")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "the', "a.jsonl:2 is not valid JSON"),
        (b'[{"text": "the"}]', "one JSON object on each line"),
        (b'{"Body": "the"}', "its keys are ['Body']); name the key with --field"),
        (b'{"text": null}', "a.jsonl:2: there is null under 'text'"),
        (b'{"id": "x", "ids": [1, 99]}', "a.jsonl:2: id 99"),
        (b'{"ids": [1, 2.5]}', "not integers"),
        (b'{"ids": [1, true]}', "include True"),
        (b'{"ids": [1, 99999999999999999999]}', "include 99999999999999999999"),
        (b'{"ids": [[1, 2], [3, 4]]}', "give [n]"),
        (b'{"ids": [1, [2]]}', "rectangular"),
        (b'{"text": "caf\xe9"}', "line 2 of a.jsonl is not UTF-8"),
        (b'{"text": "\\ud83d"}', "a.jsonl:2"),
    ],
)
def test_a_bad_json_line_is_named(bundle, line, words):
    Path("a.jsonl").write_bytes(b'{"text": "the cat"}\n' + line + b"\n")
    assert words in refusal("score", bundle, "a.jsonl")


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        ("", "", "standard input has 0 tokens"),
        ("--jsonl", "", "no document has the 2 tokens"),
        ("", b"the\ncaf\xe9\n", "line 2"),
        ("a.csv", "", "a.csv is a table"),
        ("text.txt --streams 20", "", "fewer --streams"),
        ("text.txt --streams 0", "", "--streams is 0"),
        ("text.txt nowhere.txt", "", "Error: can't read nowhere.txt"),
        (".", "", "Error: can't read .: Is a directory"),
        ("- -", "the cat", "once"),
        ("text.txt --ids a.npy", "", "not both"),
        ("--ids a.npy --raw", "", "not --ids"),
        ("text.txt --segment-len 9", "", "--max-segment-len 9"),
        ("text.txt --backend onnx", "", "onnxruntime-whole, "),
        ("text.txt --per-token ./text.txt", "", "which is an input"),
        ("text.txt --per-token .", "", "is a folder"),
    ],
)
def test_bad_requests(bundle, text, arguments, stdin, words):
    assert words in refusal("score", bundle, *arguments.split(), stdin=stdin)
    assert Path(text).read_text() == TEXT


def test_losses_are_not_half_written_to_a_pipe(bundle, text):
    reading, writing = os.pipe()
    assert "pipe" in refusal("score", bundle, text, "--per-token", f"/dev/fd/{writing}")
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read() == b""


@needs_upstream
def test_the_authors_perplexity_and_prose_from_the_same_model():
    lengths = "--mem-len", 160, "--clamp-len", 100, "--same-length"
    run("export", expected("authors-pt-wikitext")[0], "-o", "b", "--for", "cpu", *lengths)
    corpus = CORPORA / "wikitext-2-test.txt"
    result = document("score", "b", corpus, "--streams", 10, "--segment-len", 64)
    assert round(result["perplexity"], 3) == 341.602
    record = {"context": "The city was destroyed by the", "candidates": [" strom", " storm", ""]}
    assert document("score", "b", stdin=json_lines(record))["documents"][0]["text"] == " storm"
    record["candidates"] = [" erthquake", " earthquake"]
    assert document("score", "b", stdin=json_lines(record))["documents"][0]["best"] == 1
    text = document("generate", "b", "--prompt", "Good, but well-known.", "--seed", 0)["text"]
    assert not re.search(r"<unk>|@| [.,]", text)
