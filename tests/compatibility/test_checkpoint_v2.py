"""A checkpoint of format version 2, as it was first written. Never edit its files."""

import json
from pathlib import Path

import numpy as np

from tests.tiny import reference_nll
from txl_export import load_checkpoint

FOLDER = Path(__file__).with_name("v2_checkpoint")


def test_it_opens_whole():
    expected = json.loads((FOLDER / "expected.json").read_text())
    checkpoint = load_checkpoint(FOLDER / "checkpoint")
    assert checkpoint.config.options() == expected["options"]
    assert checkpoint.task == expected["task"]
    ids = checkpoint.tokenizer.encode(expected["text"])
    np.testing.assert_allclose(
        reference_nll(checkpoint.model(), ids[None], 2)[0], expected["nll"], atol=1e-5
    )
