"""Held to transformers 4.37.2 itself, which saves its files and its results during the test."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.text.samples import encode_pieces
from tests.tiny import reference_nll
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError
from txl_export.text import hugging_face, tokenizer_from_dict
from txl_export.text.files import decode

PYTHON = Path(__file__).parents[2] / ".venv-transformers" / "bin" / "python"
TOKENIZERS = ["bert", "bert-fast", "gpt2", "gpt2-fast", "unigrams", "prepending"]

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="make test installs transformers")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    script = Path(__file__).with_name("transformers_oracle.py")
    result = subprocess.run([PYTHON, script, folder], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    expected = json.loads((folder / "expected.json").read_text())
    return {name: (folder / name, record) for name, record in expected.items()}


@pytest.mark.parametrize("name", ["adaptive", "pre-norm", "pickled"])
def test_losses_over_several_segments(saved, name):
    path, expected = saved[name]
    losses = reference_nll(load_checkpoint(path).model(), expected["ids"], 8)
    np.testing.assert_allclose(losses, expected["nll"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_whole_in_blocks_and_as_windows_saves_the_text(saved, name, monkeypatch):
    path, expected = saved[name]
    tokenizer = tokenizer_from_dict(load_checkpoint(path).tokenizer.to_dict())
    whole = encode_pieces(tokenizer, [expected["text"]])
    assert whole[0] == expected["ids"]
    monkeypatch.setattr(hugging_face, "MAX_BLOCK", 24)
    data = f"{expected['text']}\n".replace("\n", "\r\n").encode("utf-16")
    assert (
        encode_pieces(tokenizer, decode(data[i : i + 5] for i in range(0, len(data), 5))) == whole
    )


@pytest.mark.parametrize("name", TOKENIZERS)
def test_decoding_one_id_at_a_time(saved, name):
    path, expected = saved[name]
    tokenizer = load_checkpoint(path).tokenizer
    whole = tokenizer.engine.decode(expected["ids"], skip_special_tokens=False)
    assert tokenizer.decode(expected["ids"]) == whole


def test_text_after_a_prompt_that_ends_in_a_split_character(saved):
    tokenizer = load_checkpoint(saved["gpt2"][0]).tokenizer
    decoder, last = tokenizer.decoder(), int(tokenizer.encode("😀")[-1])
    decoder.feed(last)
    assert "".join(map(decoder.feed, tokenizer.encode("😀 the").tolist())) == "😀 the"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "unigrams"])
def test_a_folder_that_windows_saved_again(saved, name, encoding, tmp_path):
    path, expected = saved[name]
    for file in shutil.copytree(path, tmp_path / name).iterdir():
        if file.suffix in (".json", ".txt"):
            file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert (
        load_checkpoint(tmp_path / name).tokenizer.encode(expected["text"]).tolist()
        == expected["ids"]
    )


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        (
            "gpt2",
            "tokenizer_config.json",
            {"tokenizer_class": "CTRLTokenizer"},
            "slow CTRLTokenizer",
        ),
        (
            "unigrams",
            "tokenizer.json",
            {"model": {"type": "New", "vocab": []}},
            "library can't run",
        ),
        ("unigrams", "tokenizer.json", {"version": "1.0"}, "not a tokenizer's definition"),
    ],
)
def test_a_tokenizer_that_cannot_be_used(saved, tmp_path, name, file, content, message):
    folder = shutil.copytree(saved[name][0], tmp_path / name)
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{message}.*--ids-only"):
        load_checkpoint(folder)
    assert load_checkpoint(folder, with_tokenizer=False).tokenizer is None
