"""Checkpoints that each upstream implementation saved give the numbers that it computed."""

import numpy as np
import pytest

from tests.tiny import reference_nll
from tests.upstream import CHECKPOINTS, CORPORA, NAMES, expected, lengths_of, needs_upstream
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

pytestmark = needs_upstream

FAMILIES = {
    "authors-pt": "authors-pytorch",
    "authors-tf": "authors-tensorflow",
    "hf": "huggingface",
    "nvidia": "nvidia",
}


@pytest.mark.parametrize("name", NAMES)
def test_every_run_matches(name):
    path, record = expected(name)
    checkpoint = load_checkpoint(path)
    assert [checkpoint.family] == [v for k, v in FAMILIES.items() if name.startswith(k)]
    assert record["runs"]
    for run in record["runs"]:
        model = checkpoint.with_config(checkpoint.config.with_lengths(**lengths_of(run))).model()
        losses = reference_nll(model, record["tokens"], run["segment_len"])
        np.testing.assert_allclose(losses, run["nll"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_folder_leads_to_the_same_weights(name):
    by_file, by_folder = load_checkpoint(expected(name)[0]), load_checkpoint(CHECKPOINTS / name)
    assert by_folder.fingerprint() == by_file.fingerprint()


@pytest.mark.parametrize("name", NAMES)
def test_a_config_can_be_given_back_as_overrides(name):
    first = load_checkpoint(expected(name)[0])
    again = load_checkpoint(first.source, overrides=first.config.to_dict())
    assert (again.config, again.fingerprint()) == (first.config, first.fingerprint())


@pytest.mark.parametrize("name", ["hf-safetensors", "hf-bin-prenorm"])
def test_hugging_face_encodings(name):
    path, record = expected(name)
    tokenizer = load_checkpoint(path).tokenizer
    assert record["encodings"]
    for example in record["encodings"]:
        assert tokenizer.encode(example["text"], end_line=False).tolist() == example["ids"]


def test_wikitext_has_its_published_number_of_tokens():
    tokenizer = load_checkpoint(expected("authors-pt-wikitext")[0]).tokenizer
    assert len(tokenizer.encode((CORPORA / "wikitext-2-test.txt").read_bytes())) == 245_569


def test_the_byte_model_drops_newlines():
    tokenizer = load_checkpoint(expected("authors-pt-bytes")[0]).tokenizer
    text = (CORPORA / "war-and-peace.txt").read_bytes()[:5000]
    assert tokenizer.decode(tokenizer.encode(text)) == text.replace(b"\n", b"").decode()


def test_absolute_attention_is_refused():
    with pytest.raises(InputError, match="attn_type is 2"):
        load_checkpoint(CHECKPOINTS / "authors-pt-absolute")
