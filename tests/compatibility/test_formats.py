"""Files that format version 1 stored. They are never written again: every release must open them."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.tiny import reference_nll
from txl_export import Bundle, check_parity, export_bundle, load, load_checkpoint
from txl_export.tensorrt import manifest as engine

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())
BEFORE, AFTER = EXPECTED["text_before_saving"], EXPECTED["text_after_saving"]


@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime-whole"])
@pytest.mark.parametrize("reference", ["recorded", "eager"])
def test_the_bundle(backend, reference):
    Bundle(V1 / "bundle").verify()
    model = load(V1 / "bundle", backend)
    np.testing.assert_allclose(model.score(BEFORE + AFTER).per_token, EXPECTED["nll"], atol=1e-4)
    checkpoint = V1 / "checkpoint" if reference == "eager" else None
    assert check_parity(model.bundle, model.backend, checkpoint, reference=reference).passed


def test_the_engines_manifest():
    """The plan beside it is TensorRT's own format, so it isn't kept."""
    manifest, _ = engine._read(V1 / "engine.json")
    assert (manifest.graph_id, manifest.attention) == (Bundle(V1 / "bundle").graph_id, "native")


def test_the_checkpoint():
    checkpoint = load_checkpoint(V1 / "checkpoint")
    ids = checkpoint.tokenizer.encode(BEFORE + AFTER)
    np.testing.assert_allclose(
        reference_nll(checkpoint.model(), ids[None], 4)[0], EXPECTED["nll"], atol=1e-4
    )


@pytest.mark.parametrize("exported_again", [False, True])
def test_the_saved_state(exported_again, tmp_path):
    bundle = export_bundle(V1 / "checkpoint", tmp_path).bundle if exported_again else V1 / "bundle"
    stream = load(bundle).restore(V1 / "stream.state")
    seen = stream.tokens_seen
    assert seen > 10
    np.testing.assert_allclose(
        stream.score(AFTER, flush=True), EXPECTED["nll"][seen - 1 :], atol=1e-4
    )
