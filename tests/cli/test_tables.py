"""`parity` and `bench` say how a precision changes a classifier's answers."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.cli.running import document, refusal, run
from tests.tasks.oracles import xlnet_bundle
from txl_export import Predictor, load


def test_both_report_agreement_and_accuracy(bundle):
    texts = list(
        map(
            " ".join,
            itertools.permutations(["The", "cat", "sat", "on", "mat", "Who", "dog", "ran"], 3),
        )
    )[::3]
    exact, rough = xlnet_bundle("classifier"), xlnet_bundle("classifier", precision="int4")
    truth, rounded = (
        [r.labels["label"] for r in Predictor(load(b)).run(texts)] for b in (exact, rough)
    )
    rows = (f"{text},{label}\n" for text, label in zip(texts, truth, strict=True))
    Path("in.csv").write_text("review,stars\n" + "".join(rows))
    columns, same = ("--column", "review", "--label", "stars"), np.equal(truth, rounded).mean()
    assert same < 1
    table = document("parity", rough.folder, "in.csv", *columns)["table"]
    assert [table[k] for k in ("agreement", "accuracy", "reference_accuracy")] == pytest.approx(
        [same, same, 1]
    )
    quick = "--backend", "fused", "--segment-len", 4, "--steps", 1, "--no-eager", "--no-cold-start"
    flags = "bench", exact.folder, "--precision", "fp32,int4", "--text", "in.csv", *columns, *quick
    assert [row["accuracy"] for row in document(*flags)["results"]] == pytest.approx([1, same])
    assert f"{same:.2%} with fp32" in run("parity", rough.folder, "in.csv", *columns).stdout
    assert "for a table" in refusal("parity", bundle, *columns)
