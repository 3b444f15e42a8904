"""The project's own format, the presets, and how a name is resolved."""

import dataclasses
import json

import pytest
import torch

from tests.checkpoints.writers import SHAPES, WORDS, assert_same
from tests.tiny import tiny_checkpoint, tiny_config
from txl_export.checkpoints import (
    load_checkpoint,
    locate,
    preset_config,
    preset_names,
    random_checkpoint,
    save_checkpoint,
)
from txl_export.errors import InputError
from txl_export.text import WordTokenizer


@pytest.fixture
def folder(tmp_path):
    save_checkpoint(tiny_checkpoint(), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_round_trip(tmp_path, shape):
    original = tiny_checkpoint(tokenizer=WordTokenizer(WORDS, line_end="<eos>"), **SHAPES[shape])
    original = dataclasses.replace(original, lengths="training", has_head=False)
    save_checkpoint(original, tmp_path / "saved")
    loaded = load_checkpoint(tmp_path / "saved")
    assert_same(loaded, original)
    assert loaded.tokenizer.to_dict() == original.tokenizer.to_dict()
    assert (loaded.family, loaded.source) == ("txl-export", str(tmp_path / "saved"))
    assert (loaded.lengths, loaded.random_weights, loaded.has_head) == ("training", True, False)


def test_half_rounds_all_but_the_frequencies(tmp_path):
    original = tiny_checkpoint()
    save_checkpoint(original, tmp_path / "saved", half=True)
    original.weights.update(
        {k: t.half().float() for k, t in original.weights.items() if k != "inv_freq"}
    )
    assert_same(load_checkpoint(tmp_path / "saved"), original)


def test_an_overflow_in_half_leaves_nothing_behind(tmp_path):
    original = tiny_checkpoint()
    original.weights["content_bias"].fill_(1e6)
    with pytest.raises(InputError, match="'content_bias' overflows"):
        save_checkpoint(original, tmp_path / "saved", half=True)
    assert not list(tmp_path.iterdir())


def test_only_force_replaces_and_only_our_own_files(folder):
    other = tiny_checkpoint(seed=1)
    with pytest.raises(InputError, match="--force"):
        save_checkpoint(other, folder)
    save_checkpoint(other, folder, force=True)
    (folder / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="didn't write"):
        save_checkpoint(tiny_checkpoint(), folder, force=True)
    assert_same(load_checkpoint(folder), other)


def test_a_newer_version_is_refused(folder):
    record = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(record | {"version": 4}))
    with pytest.raises(InputError, match=r"version 4.*upgrade"):
        load_checkpoint(folder)


def test_overrides_take_either_name_and_catch_typos(folder):
    config = load_checkpoint(folder, overrides={"tgt_len": 3, "mem_len": 4}).config
    assert (config.segment_len, config.mem_len) == (3, 4)
    with pytest.raises(InputError, match="did you mean mem_len"):
        load_checkpoint(folder, overrides={"memlen": 4})


def test_presets():
    assert all(preset_config(name).same_length for name in preset_names())
    base = load_checkpoint("base", overrides={"n_layer": 1})
    assert (base.family, base.source, base.random_weights) == ("preset", "base", True)
    assert base.tokenizer.encode("é").tolist() == [0xC3, 0xA9]
    assert base.model()(torch.tensor([[1, 2]]))[0].shape == (1, 2, 512)


def test_random_weights_follow_the_seed_alone():
    first, again, other = (random_checkpoint(tiny_config(), seed) for seed in (0, 0, 1))
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()


def test_a_path_wins_over_a_name(folder, monkeypatch):
    monkeypatch.chdir(folder.rename(folder.with_name("base")).parent)
    assert load_checkpoint("base").family == "txl-export"


@pytest.mark.parametrize(
    "name", ["saved/modle", "runs/model.pt", "./a/b", "a/b/c", "a/model.ckpt-0", "bse"]
)
def test_a_mistyped_path_never_reaches_the_hub(folder, monkeypatch, name):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(locate, "fetch", pytest.fail)
    with pytest.raises(InputError, match="doesn't exist"):
        load_checkpoint(name)


def test_a_bundle_is_not_a_checkpoint(tmp_path):
    for name in ("manifest.json", "model.onnx"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="exported bundle"):
        load_checkpoint(tmp_path)
