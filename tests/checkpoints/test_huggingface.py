import json
import pickle
import shutil
import types

import huggingface_hub.constants
import pytest
import torch

from tests.checkpoints.writers import (
    ADAPTIVE,
    HUGGING_FACE,
    SHAPES,
    WORDS,
    assert_same,
    write_hugging_face,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

HUB_ID = "transfo-xl/transfo-xl-wt103"


@pytest.fixture
def original():
    return tiny_checkpoint(**HUGGING_FACE, **ADAPTIVE, untied_biases=True, norm_eps=1e-3)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("untied_biases", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(tmp_path, shape, untied_biases, safe):
    original = tiny_checkpoint(**HUGGING_FACE, **SHAPES[shape], untied_biases=untied_biases)
    loaded = load_checkpoint(write_hugging_face(tmp_path, original, safe=safe))
    assert_same(loaded, original)
    assert (loaded.family, loaded.lengths, loaded.has_head) == ("huggingface", "evaluation", True)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_by_way_of_any_of_their_files(tmp_path, original, safe):
    write_hugging_face(tmp_path, original, safe=safe, shards=3)
    for path in [tmp_path, *tmp_path.iterdir()]:
        assert_same(load_checkpoint(path), original)
    next(tmp_path.glob("*-00002-*")).unlink()
    with pytest.raises(InputError, match=r"00002-of-00003.* is missing"):
        load_checkpoint(tmp_path)


def test_a_shard_cannot_lie_outside_the_folder(tmp_path):
    index = {"weight_map": {"a": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("untied_biases", [True, False])
def test_without_the_head_hidden_states_are_exact(tmp_path, untied_biases):
    original = tiny_checkpoint(**HUGGING_FACE, **ADAPTIVE, untied_biases=untied_biases)
    loaded = load_checkpoint(write_hugging_face(tmp_path, original, head=False))
    tokens = torch.arange(50)[None]
    assert torch.equal(loaded.model()(tokens)[0], original.model()(tokens)[0])
    assert not loaded.has_head
    assert "no language-model head" in loaded.notes[0]


def test_numbers_and_switches_saved_as_text(tmp_path, original):
    quoted = {"attn_type": "0", "layer_norm_epsilon": "1e-03", "pre_lnorm": "False", "n_head": 2.0}
    assert_same(load_checkpoint(write_hugging_face(tmp_path, original, **quoted)), original)


def test_legacy_keys_and_defaults(tmp_path, original):
    absent = dict.fromkeys(("tie_projs", "tie_word_embeddings", "mem_len", "d_inner"))
    write_hugging_face(tmp_path, original, **absent, tie_weight=False, task_specific_params={})
    config = original.config.with_lengths(mem_len=1600)
    assert_same(load_checkpoint(tmp_path), original.with_config(config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"n_layer": 3}, "lacks the tensor 'transformer.layers.2"),
        ({"n_layer": 1}, "unexpected tensor 'transformer.layers.1"),
        ({"tie_projs": [True] * 3}, "ties 'crit.out_projs.0'"),
        ({"tie_word_embeddings": False}, "lacks the tensor 'crit.out_layers.0.weight'"),
        ({"mem_len": 0}, "same_length with mem_len 0"),
        ({"mem_len": 10**9}, "mem_len is 1000000000"),
        ({"d_model": {"a": 1}}, "d_model is not a number"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, original, changes, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(write_hugging_face(tmp_path, original, **changes))


def test_the_config_is_required(tmp_path, original):
    (write_hugging_face(tmp_path, original) / "config.json").rename(tmp_path / "other.json")
    with pytest.raises(InputError, match=r"without their config\.json"):
        load_checkpoint(tmp_path)
    assert_same(load_checkpoint(tmp_path, config=tmp_path / "other.json"), original)


@pytest.mark.parametrize("name", ["vocab.pkl", "vocab.bin", "vocab.txt"])
def test_each_form_of_vocabulary_takes_raw_text(tmp_path, original, name):
    path = write_hugging_face(tmp_path, original) / name
    saved = {"idx2sym": WORDS[:-1], "lower_case": False}
    if name == "vocab.bin":
        torch.save(saved, path)
    else:
        path.write_bytes(
            "\n".join(WORDS[:-1]).encode() if name == "vocab.txt" else pickle.dumps(saved)
        )
    (tmp_path / "added_tokens.json").write_text('{"<new>": 49, "<formula>": 50}')
    (tmp_path / "tokenizer_config.json").write_text('{"lower_case": true}')
    tokenizer = load_checkpoint(tmp_path).tokenizer
    assert tokenizer.encode("The cat.<new><formula>").tolist() == [2, 4, 5, 49, 1, 0]


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / f"models--{HUB_ID.replace('/', '--')}"


def test_a_hub_id_in_the_cache(hub_cache, original):
    blobs, snapshot = (
        write_hugging_face(hub_cache / "blobs", original),
        hub_cache / "snapshots" / ("a" * 40),
    )
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    (hub_cache / "refs").mkdir()
    (hub_cache / "refs" / "main").write_text(snapshot.name)
    loaded = load_checkpoint(HUB_ID)
    assert_same(loaded, original)
    assert loaded.source == HUB_ID


def test_a_hub_id_out_of_reach(hub_cache):
    with pytest.raises(InputError, match="not a path here, nor in the hub's cache"):
        load_checkpoint(HUB_ID)


def test_a_download_takes_one_form_of_the_weights(hub_cache, tmp_path, original, monkeypatch):
    remote = write_hugging_face(tmp_path / "remote", original, shards=2)
    write_hugging_face(remote, original, safe=False)
    (local := tmp_path / "local").mkdir()
    files = [types.SimpleNamespace(rfilename=path.name) for path in remote.iterdir()]
    listing = types.SimpleNamespace(siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo_id, timeout: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name: shutil.copy(remote / name, local)
    )
    assert_same(load_checkpoint(HUB_ID), original)
    assert not (local / "pytorch_model.bin").exists()
