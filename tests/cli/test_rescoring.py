"""`score` after a context or a saved stream, and over candidates."""

import json
import tracemalloc
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from tests.cli.running import TEXT, document, refusal, run
from txl_export import load
from txl_export.cli import cli

CANDIDATES = ["w1 w2", "the cat w3 w4 w5 w6 w7 w8 w9 w10 w11 .", [5], ""]


def json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def losses_after(bundle, context, piece):
    stream = load(bundle).stream()
    stream.feed(context)
    return stream.score(piece)


def test_a_context_or_a_state_lets_the_first_token_be_scored(bundle, text):
    expected = losses_after(bundle, "the cat", TEXT)
    Path("context").write_text("the cat", encoding="utf-16")
    run("generate", bundle, "--prompt", "the cat", "--max-tokens", 0, "--save-state", "s")
    for flags in ("--context", "the cat"), ("--context-file", "context"), ("--load-state", "s"):
        result = document("score", bundle, text, text, *flags, "--per-token", "out.npy")
        np.testing.assert_allclose(np.load("out.npy"), [*expected, *expected], atol=1e-4)
        assert result["documents"][1]["total_nll"] == pytest.approx(expected.sum(), abs=1e-3)
    assert "is an input" in refusal("score", bundle, text, "--load-state", "s", "--per-token", "s")


def test_candidates_get_total_losses_and_a_winner(bundle):
    contexts = ["the cat", TEXT]
    lines = json_lines(
        *(
            {"id": i, "context": c, "candidates": CANDIDATES[: 2 + 2 * i]}
            for i, c in enumerate(contexts)
        )
    )
    flags = "score", bundle, "--jsonl", "--context", "w7"
    found = document(*flags, "--per-token", "out.npy", stdin=lines)["documents"]
    every = []
    for context, result in zip(contexts, found, strict=True):
        count = len(result["candidates"])
        expected = [losses_after(bundle, f"w7 {context}", piece) for piece in CANDIDATES[:count]]
        totals = [losses.sum() for losses in expected]
        assert [each["total_nll"] for each in result["candidates"]] == pytest.approx(
            totals, abs=1e-3
        )
        best = np.argmin(totals[:3])  # the fourth is empty
        text = CANDIDATES[best] if best < 2 else None
        assert (result["best"], result["text"]) == (best, text)
        every += expected
    np.testing.assert_allclose(np.load("out.npy"), np.concatenate(every), atol=1e-4)
    assert run(*flags, stdin=lines).stdout.count("*") == 2


def test_first_pass_scores_and_their_flags(bundle):
    record = {"candidates": ["cat", "the w1 w2"], "scores": [-3, -2.5]}
    flags = "--lm-weight", 0.1, "--length-bonus", 0.5
    (found,) = document("score", bundle, *flags, stdin=json_lines(record))["documents"]
    totals = np.array([losses_after(bundle, "\n", text).sum() for text in record["candidates"]])
    expected = record["scores"] - 0.1 * totals + [0.5, 1.5]
    assert [each["score"] for each in found["candidates"]] == pytest.approx(expected, abs=1e-4)
    assert (found["best"], found["text"]) == (1, "the w1 w2")
    assert "are for candidates" in refusal("score", bundle, *flags, stdin=TEXT)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"candidates": "the"}, ":2: candidates is 'the'; give a list"),
        ({"candidates": []}, ":2: there is nothing under 'candidates'"),
        ({"candidates": ["", " "]}, ":2: there is nothing under 'candidates'"),
        ({"candidates": ["the"], "scores": [1, 2]}, ":2: give one score for each candidate, not 2"),
        ({"candidates": ["the"], "score": [1]}, ":2: there is no key 'score'"),
        ({"context": "the", "text": "the cat"}, ":2: a 'context' needs 'candidates'"),
        ({"candidates": [None]}, "neither text nor ids"),
        ({"context": 7, "candidates": ["the"]}, "context is 7; give a string or a list"),
        ({"candidates": [[99]]}, ":2: id 99"),
        ({"prompt": "the", "candidates": ["the cat"]}, "there is no key 'prompt'"),
        ({"text": "the cat"}, ":2 mixes candidates"),
    ],
)
def test_a_bad_line_is_named_before_any_output(bundle, record, words):
    lines = json_lines({"context": "the", "candidates": ["cat"]}, record)
    assert words in refusal("score", bundle, "--jsonl", "--json", stdin=lines)


def test_a_misspelt_field_does_not_fall_back_on_ids(bundle):
    line = json_lines({"body": "the cat", "ids": [7, 8]})
    assert "no text under 'bdoy'" in refusal("score", bundle, "--field", "bdoy", stdin=line)
    mixed = line + json_lines({"id": 1, "ids": [7, 8]})
    assert len(document("score", bundle, "--field", "body", stdin=mixed)["documents"]) == 2


def test_results_do_not_pile_up_in_memory(bundle, monkeypatch):
    monkeypatch.setattr("txl_export.text.files.BLOCK_BYTES", 512)

    def peak(count):
        Path("a.jsonl").write_text(json_lines(*[{"ids": [1, 2]}] * count))
        with Path("out").open("w") as file, redirect_stdout(file):
            tracemalloc.start()
            cli(["score", str(bundle), "a.jsonl", "--json"], standalone_mode=False)
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert len(json.loads(Path("out").read_text())["documents"]) == count
        return most

    peak(10)
    assert peak(3000) - peak(500) < 40 * 2500
