import json

import pytest
import torch
from torch import nn

from tests.checkpoints.writers import (
    ADAPTIVE,
    AUTHORS,
    SHAPES,
    assert_same,
    authors_state,
    upstream_config,
    write_module,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

LENGTHS = {"tgt_len": 6, "mem_len": 10, "clamp_len": 7, "same_length": True}


@pytest.fixture
def original():
    return tiny_checkpoint(**AUTHORS, **ADAPTIVE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_whole_module(path, shape, zipped):
    original = tiny_checkpoint(**AUTHORS, **SHAPES[shape])
    loaded = load_checkpoint(write_module(path, original, zipped=zipped))
    assert_same(loaded, original)
    assert (loaded.family, loaded.lengths, loaded.notes) == ("authors-pytorch", "training", ())


def test_half_precision_keeps_its_rounded_frequencies(path, original):
    loaded = load_checkpoint(write_module(path, original, edit=nn.Module.half))
    original.weights.update({name: t.half().float() for name, t in original.weights.items()})
    assert_same(loaded, original)


def test_tensors_saved_on_cuda(path, original, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert b"cuda:3" in write_module(path, original).read_bytes()
    assert_same(load_checkpoint(path), original)


def test_a_data_parallel_wrapper(path, original):
    assert_same(load_checkpoint(write_module(path, original, edit=nn.DataParallel)), original)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_state_dict_with_a_config(path, tmp_path, shape):
    original = tiny_checkpoint(**AUTHORS, **SHAPES[shape])
    torch.save({f"module.{name}": t for name, t in authors_state(original).items()}, path)
    config = tmp_path / "args.json"
    config.write_text(
        json.dumps(upstream_config(original.config), indent=1), "utf-8-sig", newline="\r\n"
    )
    assert_same(load_checkpoint(path, config=config), original)


def test_a_state_dict_of_copies_shows_its_sizes_and_ties(path, original):
    torch.save({"state_dict": {k: t.clone() for k, t in authors_state(original).items()}}, path)
    assert_same(load_checkpoint(path, overrides=LENGTHS), original)
    bare = load_checkpoint(path)
    assert bare.lengths == "unknown"
    assert bare.guessed == ("pre_norm",)


def test_views_into_one_flat_buffer(path, original):
    state = authors_state(original)
    parts = torch.cat([t.t().flatten() for t in state.values()]).split(
        [t.numel() for t in state.values()]
    )
    views = {
        k: part.view(t.t().shape).t() for (k, t), part in zip(state.items(), parts, strict=True)
    }
    torch.save(views, path)
    assert_same(load_checkpoint(path, overrides=LENGTHS), original)


def test_cutoffs_that_no_tensor_shows_are_asked_for(path):
    original = tiny_checkpoint(**AUTHORS, **SHAPES["one-table"])
    torch.save(authors_state(original), path)
    with pytest.raises(InputError, match="--set cutoffs"):
        load_checkpoint(path)
    assert_same(load_checkpoint(path, overrides=LENGTHS | {"cutoffs": [10, 25]}), original)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers.1.dec_attn.o_net.weight", None, "lacks the tensor"),
        ("crit.out_layers.1.weight", None, "lacks the tensor"),
        ("crit.out_projs.2", None, "lacks the tensor"),
        ("layers.0.gate.weight", torch.ones(3), "unexpected tensor"),
        ("layers.1.pos_ff.CoreNet.3.bias", torch.ones(31), r"shape \[31\].*needs \[32\]"),
        ("word_emb.emb_layers.2.weight", torch.ones(25, 9), r"shape \[25, 9\]"),
        ("crit.cluster_bias", torch.tensor([0.0, torch.nan]), "NaN"),
        ("crit.cluster_bias", torch.tensor([-torch.inf, 0.0]), "infinity"),
        ("crit.cluster_bias", torch.tensor([1, 2]), "int64"),
    ],
)
def test_a_wrong_tensor_is_named(path, original, name, value, message):
    state = authors_state(original) | {name: value}
    torch.save({key: t for key, t in state.items() if t is not None}, path)
    with pytest.raises(InputError, match=message) as raised:
        load_checkpoint(path)
    assert name in str(raised.value)


@pytest.mark.parametrize("setting", ["attn_type", "ext_len", "sample_softmax"])
def test_other_schemes_are_refused_by_name(path, original, setting):
    with pytest.raises(InputError, match=f"{setting} is 1"):
        load_checkpoint(write_module(path, original, **{setting: 1}))


def test_extended_context_can_be_switched_off(path, original):
    write_module(path, original, ext_len=4)
    assert_same(load_checkpoint(path, overrides={"ext_len": 0}), original)


def test_a_state_dict_shows_its_attention_type(path, original):
    torch.save(authors_state(original) | {"r_emb": torch.ones(2)}, path)
    with pytest.raises(InputError, match="attn_type is 1"):
        load_checkpoint(path)


def with_activation(activation):
    def edit(model):
        model.get_submodule("layers.0.pos_ff.CoreNet").add_module("1", activation)
        return model

    return edit


@pytest.mark.parametrize(("module", "name"), [(nn.GELU(), "gelu"), (nn.GELU("tanh"), "gelu_tanh")])
def test_a_module_shows_its_activation(path, original, module, name):
    write_module(path, original, edit=with_activation(module))
    assert load_checkpoint(path).config.activation == name


def test_an_unknown_activation_is_refused_until_it_is_named(path, original):
    write_module(path, original, edit=with_activation(nn.SiLU()))
    with pytest.raises(InputError, match=r"SiLU.*--set activation"):
        load_checkpoint(path)
    assert load_checkpoint(path, overrides={"activation": "gelu"}).config.activation == "gelu"
