"""Files that format version 1 stored. They are never written again: every release must open them."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.tiny import reference_nll
from txl_export import Bundle, InputError, check_parity, export_bundle, load, load_checkpoint
from txl_export.bundle.weights import Weights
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


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_an_engine_is_refused_with_the_command_that_rebuilds_it(release):
    with pytest.raises(InputError, match="earlier release; build it again: txl-export build"):
        engine.Engine(V1.with_name(release) / "engine.json")


def test_the_weights_are_found_by_name(tmp_path):
    old, new = Bundle(V1 / "bundle"), export_bundle(V1 / "checkpoint", tmp_path).bundle
    assert Weights.of(old).shared.keys() == Weights.of(new).shared.keys()
    for name, weight in Weights.of(new).shared.items():
        np.testing.assert_array_equal(Weights.of(old).shared[name].data.read(), weight.data.read())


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
