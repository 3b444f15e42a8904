"""Files as format 3 first stored them. They are never written again: every release must open them.

The language model is that of format 2's files. The embedding is what sentence-transformers gave.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from txl_export import Bundle, Predictor, check_parity, export_bundle, load

V3 = Path(__file__).with_name("v3")
TEXT = json.loads((V3.with_name("v2") / "expected.json").read_text())["bundle"]
SENTENCE = json.loads((V3 / "expected.json").read_text())["sentence"]
BACKENDS = ["fused", "onnxruntime", "onnxruntime-whole"]


@pytest.fixture(params=["stored", "exported again"])
def bundle_of(request, tmp_path):
    if request.param == "stored":
        return lambda prefix: Bundle(V3 / f"{prefix}bundle")
    return lambda prefix: export_bundle(V3 / f"{prefix}checkpoint", tmp_path).bundle


def test_the_files_have_the_version_that_they_stand_for():
    paths = [*V3.glob("*/manifest.json"), *V3.glob("*/config.json")]
    assert [json.loads(path.read_text())["version"] for path in paths] == [3] * 4


def test_a_language_model_and_its_saved_stream(bundle_of):
    (bundle := bundle_of("")).verify()
    assert check_parity(bundle, reference="recorded").passed
    for backend in BACKENDS:
        stream = load(bundle, backend).restore(V3 / "stream.state")
        losses = stream.score(TEXT["text_after_saving"])
        np.testing.assert_allclose(losses, TEXT["nll"][TEXT["tokens_seen"] - 1 :], atol=1e-4)


def test_a_model_whose_head_runs_on_the_host(bundle_of):
    (bundle := bundle_of("sentence_")).verify()
    for backend in BACKENDS:
        result = Predictor(load(bundle, backend))(SENTENCE["document"][0])
        np.testing.assert_allclose(result.outputs, SENTENCE["outputs"], atol=1e-4)
