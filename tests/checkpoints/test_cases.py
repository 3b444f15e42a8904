"""Files laid out as in public forks and bug reports give the numbers that their own code gave."""

import json

import numpy as np
import pytest

from tests.tiny import reference_nll
from tests.upstream import SHARED
from txl_export.checkpoints import load_checkpoint

CASES = SHARED / "cases"
NAMES = [
    "byte-pairs-in-folder",
    "character-vocabulary",
    "optimizer-slots",
    "own-tokens",
    "pickled-huggingface-module",
    "prefixed-keys",
    "remi",
    "resaved-tokenizer",
    "settings-beside-weights",
    "tokenizer-json",
    "two-wrappers",
    "vocabulary-one-short",
    "wordpiece",
]


@pytest.mark.skipif(not CASES.is_dir(), reason="the users' files are absent; set TXL_TEST_DATA")
@pytest.mark.parametrize("name", NAMES)
def test_losses_and_ids_match(name):
    case = json.loads((CASES / name / "case.json").read_text("utf-8"))
    source, *flags = case["export"]
    lengths = {
        f[2:].replace("-", "_"): int(n) for f, n in zip(flags[::2], flags[1::2], strict=True)
    }
    checkpoint = load_checkpoint(CASES / name / source)
    model = checkpoint.with_config(checkpoint.config.with_lengths(**lengths)).model()
    losses = reference_nll(model, [case["ids"]], lengths["segment_len"])
    np.testing.assert_allclose(losses[0], case["nll"], rtol=0, atol=1e-4)
    if "text" in case:
        ids = checkpoint.tokenizer.encode(case["text"]).tolist()
        assert case["ids"] in (ids, ids[:-1])
