import json

import pytest
import torch

from tests.checkpoints.writers import (
    ADAPTIVE,
    AUTHORS,
    NVIDIA,
    SHAPES,
    assert_same,
    authors_state,
    nvidia_state,
    upstream_config,
    write_nvidia,
)
from tests.text.samples import MERGES, PAIR_SYMBOLS
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint_best.pt"


@pytest.mark.parametrize("shape", SHAPES)
def test_the_current_layout(path, shape):
    original = tiny_checkpoint(**NVIDIA, **SHAPES[shape])
    loaded = load_checkpoint(write_nvidia(path, original).parent)
    assert_same(loaded, original)
    assert (loaded.family, loaded.lengths) == ("nvidia", "training")
    assert loaded.tokenizer.encode("The cat").tolist() == [3, 4, 0]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_layout_before_2020_has_the_narrower_window(path, shape):
    original = tiny_checkpoint(**AUTHORS, **SHAPES[shape])
    loaded = load_checkpoint(write_nvidia(path, original, state=authors_state))
    assert_same(loaded, original)
    assert loaded.family == "nvidia"


def test_a_bare_state_dict_keeps_the_conventions(path):
    original = tiny_checkpoint(**NVIDIA, **ADAPTIVE)
    torch.save(nvidia_state(original), path)
    recorded = upstream_config(original.config)
    lengths = {key: recorded[key] for key in ("tgt_len", "mem_len", "clamp_len", "same_length")}
    assert_same(load_checkpoint(path, overrides=lengths), original)


def test_the_arguments_name_the_corpus(path):
    write_nvidia(path, tiny_checkpoint(**NVIDIA), dataset="ptb")
    assert load_checkpoint(path).tokenizer.encode("The cat").tolist() == [2, 4, 0]


def test_byte_pairs_from_the_checkpoint_or_from_gpt2s_files(path, tmp_path):
    gpt2 = {
        "encoder": {symbol: i for i, symbol in enumerate(PAIR_SYMBOLS)},
        "bpe_ranks": {pair: rank for rank, pair in enumerate(MERGES)},
        "added_tokens_encoder": {f"madeupword{i}": i for i in range(len(PAIR_SYMBOLS), 264)},
    }
    write_nvidia(path, tiny_checkpoint(**NVIDIA, vocab_size=264), gpt2=gpt2)
    own = load_checkpoint(path).tokenizer
    assert own.vocab_size == 264
    assert [PAIR_SYMBOLS[i] for i in own.encode("the the")] == ["t", "he", "Ġthe", "<|endoftext|>"]

    (folder := tmp_path / "gpt2").mkdir()
    (folder / "vocab.json").write_text(json.dumps(gpt2["encoder"]))
    lines = ["#version: 0.2", *map(" ".join, MERGES)]
    (folder / "merges.txt").write_text("\n".join(lines), "utf-8")
    assert load_checkpoint(path, vocab=folder).tokenizer.to_dict() == own.to_dict()
