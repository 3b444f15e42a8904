"""The model is found however a training script wrapped it, with the settings saved beside it."""

import argparse
import collections
import decimal
import enum
import json
import logging
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.checkpoints.tensorflow_writer import TENSORFLOW, tensorflow_variables, write_bundle
from tests.checkpoints.writers import (
    ADAPTIVE,
    AUTHORS,
    HUGGING_FACE,
    NVIDIA,
    assert_same,
    authors_state,
    nvidia_state,
    write_hugging_face,
    write_module,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

LENGTHS = {"tgt_len": 6, "mem_len": 10, "clamp_len": 7, "same_length": True}
ARGUMENTS = LENGTHS | {"pre_lnorm": True, "lr": 0.1, "d_embed": -1, "hidden_size": 999}


class Mode(enum.Enum):
    TRAIN = 1


class Attributes(dict):
    pass


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def original():
    return tiny_checkpoint(**AUTHORS, **ADAPTIVE, pre_norm=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


WRAPPERS = {
    "two": lambda model: nn.DataParallel(nn.DataParallel(model)),
    "fp16": lambda model: nn.DataParallel(nn.Sequential(nn.Identity(), model)),
    "compiled": lambda model: nn.ModuleDict({"_orig_mod": nn.DataParallel(model)}),
    "named-transformer": lambda model: nn.ModuleDict({"transformer": model}),
    "in-a-dict": lambda model: {"epoch": 3, "state": {"best": nn.DataParallel(model)}},
    "in-a-tuple": lambda model: (model, 3),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_module_in_any_wrappers(path, original, wrapper):
    assert_same(load_checkpoint(write_module(path, original, edit=WRAPPERS[wrapper])), original)


def test_a_compiled_module_live_and_pickled(path, original):
    def load_live(model):
        model.layers._modules["0"] = torch.compile(model.layers._modules["0"], backend="eager")
        compiled = torch.compile(nn.DataParallel(model), backend="eager")
        assert_same(load_checkpoint(compiled), original)
        return compiled

    assert_same(load_checkpoint(write_module(path, original, edit=load_live)), original)


def hugging_face_state(checkpoint, folder):
    written = write_hugging_face(folder / "elsewhere", checkpoint, safe=False)
    return torch.load(written / "pytorch_model.bin"), json.loads(
        (written / "config.json").read_text()
    )


@pytest.mark.parametrize("prefix", ["", "model.", "net.module._orig_mod.lm."])
@pytest.mark.parametrize("key", ["state_dict", "generator"])
@pytest.mark.parametrize("family", ["authors-pytorch", "nvidia", "huggingface"])
def test_any_family_under_any_key_and_prefix(path, family, key, prefix):
    conventions = {"authors-pytorch": AUTHORS, "nvidia": NVIDIA, "huggingface": HUGGING_FACE}
    original = tiny_checkpoint(**conventions[family], **ADAPTIVE, pre_norm=True)
    state, config = (nvidia_state if family == "nvidia" else authors_state)(original), ARGUMENTS
    if family == "huggingface":
        state, config = hugging_face_state(original, path.parent)
    saved = {
        key: {prefix + name: tensor for name, tensor in state.items()},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
        "hyper_parameters": {"config": config},
    }
    torch.save(saved, path)
    loaded = load_checkpoint(path)
    assert_same(loaded, original)
    assert (loaded.family, loaded.notes) == (family, ())


def test_hugging_face_weights_with_only_training_arguments(path):
    original = tiny_checkpoint(**HUGGING_FACE, **ADAPTIVE, pre_norm=True)
    torch.save({"model": hugging_face_state(original, path.parent)[0], "args": ARGUMENTS}, path)
    assert_same(load_checkpoint(path), original)


class Node:
    """As OmegaConf holds a value."""

    def __init__(self, value):
        self._val = value


HOLDERS = {
    "namespace": lambda values: argparse.Namespace(**values),
    "simple": lambda values: types.SimpleNamespace(**values),
    "dict-subclass": Attributes,
    "nested": lambda values: {"train": {"lr": 1}, "model": values},
    "numpy": lambda values: {key: np.array([value])[0] for key, value in values.items()},
    "text": lambda values: {key: str(value) for key, value in values.items()},
    "omegaconf": lambda values: {"_content": {key: Node(value) for key, value in values.items()}},
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_settings_in_any_holder(path, original, holder):
    torch.save({"weights": authors_state(original), "cfg": HOLDERS[holder](ARGUMENTS)}, path)
    loaded = load_checkpoint(path)
    assert_same(loaded, original)
    assert loaded.lengths == "training"


YAML = "model: !!python/object:argparse.Namespace\n" + "".join(
    f"  {k}: {v}\n" for k, v in ARGUMENTS.items()
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("args.json", json.dumps(ARGUMENTS).encode("utf-16")),
        ("config.json", json.dumps({"model": ARGUMENTS}).encode()),
        ("hparams.yaml", YAML.replace("True", "yes").encode() + b"  activation: null"),
        ("config.yml", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("config.yaml", YAML.encode("utf-16")),
        ("args.pkl", pickle.dumps(argparse.Namespace(**ARGUMENTS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_in_a_file_beside_the_weights(path, original, name, content):
    torch.save(authors_state(original), path)
    path.with_name(name).write_bytes(content)
    loaded = load_checkpoint(path)
    assert_same(loaded, original)
    assert name in loaded.notes[0]


def test_an_unreadable_file_of_settings_is_named(path, original):
    torch.save(authors_state(original), path)
    path.with_name("hparams.yaml").write_text("a: [")
    assert "hparams.yaml is not valid YAML" in load_checkpoint(path).notes[0]


def test_a_vocabulary_is_not_taken_for_settings(path, original):
    words = {word: i for i, word in enumerate(["pre_lnorm", "mem_len", *map(str, range(2_000))])}
    torch.save({"model": authors_state(original), "args": ARGUMENTS, "words": words}, path)
    assert_same(load_checkpoint(path), original)


def test_our_own_state_dict_in_a_training_dict(path):
    original = tiny_checkpoint(activation="gelu")
    for config in (original.config, original.config.to_dict()):
        torch.save({"model": original.model().state_dict(), "config": config}, path)
        assert_same(load_checkpoint(path), original)


def test_settings_that_disagree_are_asked_for(path, original):
    torch.save({"model": authors_state(original), "a": ARGUMENTS, "b": {"pre_lnorm": False}}, path)
    with pytest.raises(InputError, match="pre_norm as both True and False"):
        load_checkpoint(path)
    assert_same(load_checkpoint(path, overrides={"pre_norm": True}), original)


def test_a_config_from_another_run_does_not_overrule_saved_arguments(path, original):
    torch.save({"model": authors_state(original), "args": ARGUMENTS}, path)
    path.with_name("config.json").write_text('{"pre_lnorm": false}')
    with pytest.raises(InputError, match=r"config\.json, records pre_norm as both True and False"):
        load_checkpoint(path)
    assert_same(load_checkpoint(path, overrides={"pre_norm": True}), original)


@pytest.mark.parametrize("protocol", [2, 4])
def test_harmless_objects(path, original, protocol):
    objects = [
        *(logging.getLogger("train"), logging.Formatter(), random.Random(0), Mode.TRAIN, print),
        *(decimal.Decimal(1), collections.deque([1]), 2**3000, {frozenset([1]): 2, ((1,), 2): 3}),
        *(torch.ones(2).to(torch.float8_e5m2), torch.eye(2).to_sparse(), torch.device("cpu")),
    ]
    state = {name: t.as_subclass(Tagged) for name, t in authors_state(original).items()}
    torch.save({"model": state, "args": ARGUMENTS, "misc": objects}, path, pickle_protocol=protocol)
    assert_same(load_checkpoint(path), original)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_of_any_size(tmp_path, protocol):
    original = tiny_checkpoint(**AUTHORS, vocab_size=9_000)  # a table of over 1 MiB
    arrays = {name: np.asfortranarray(t.numpy()) for name, t in authors_state(original).items()}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"weights": arrays, "args": LENGTHS}, protocol))
    assert_same(load_checkpoint(tmp_path / "a.pkl"), original)


def test_what_lies_beside_the_model_is_named_or_if_trained_refused(path, original):
    state = {f"lm.{name}": tensor for name, tensor in authors_state(original).items()}
    saved = {
        "model": state,
        "args": ARGUMENTS,
        "spectrum": torch.ones(2),
        "rng_state": torch.ones(2),
    }
    state["loss_fn.weight"] = torch.ones(2)
    torch.save(saved, path)
    unused = "These tensors are not used: 'model.loss_fn.weight', 'spectrum'."
    assert load_checkpoint(path).notes == (unused,)
    for trained in (
        {"memory": {"weight": torch.ones(2)}},
        {"model": state | {"crf.moves": torch.ones(2)}},
    ):
        torch.save(saved | trained, path)
        with pytest.raises(
            InputError, match=r"trained tensors beside the model \('(memory|model.crf)"
        ):
            load_checkpoint(path)


def test_one_of_several_models(path, original):
    other = tiny_checkpoint(1, **AUTHORS, **ADAPTIVE, pre_norm=True)
    models = {"ema": authors_state(other), "args": ARGUMENTS}
    torch.save(models | {"model": authors_state(original)}, path)
    assert_same(loaded := load_checkpoint(path), original)
    assert "under 'model', not 'ema'" in loaded.notes[0]
    torch.save(models | {"student": authors_state(original)}, path)
    with pytest.raises(InputError, match=r"holds 2 models \('ema', 'student'\)"):
        load_checkpoint(path)
    assert_same(load_checkpoint(path, overrides={"weights_key": "ema"}), other)


@pytest.mark.parametrize("scope", ["", "model/"])
def test_any_optimiser_in_tensorflow(tmp_path, scope):
    original = tiny_checkpoint(**TENSORFLOW)
    variables = {scope + name: t for name, t in tensorflow_variables(original).items()}
    slots = {f"{name}/{slot}": t for name, t in variables.items() for slot in ("LAMB", "adam_v")}
    slots |= {f"train/{name}/Momentum": t for name, t in variables.items()}
    others = {f"Variable_{i}": torch.ones(8, 2) for i in (1, 2)} | {"in_progress": torch.tensor(1)}
    write_bundle(tmp_path / "m", variables | slots | others)
    loaded = load_checkpoint(tmp_path, overrides=LENGTHS)
    assert_same(loaded, original)
    names = "'*/LAMB', '*/Momentum', '*/adam_v', 'Variable_*'"
    assert loaded.notes == (f"These tensors are not used: {names}.",)


@pytest.mark.parametrize(
    "state",
    [
        b'model_checkpoint_path: "/home/me/caf\\303\\251-7"\nlast_preserved_timestamp: 1.5\n',
        b"# best\r\nall_model_checkpoint_paths: 'b'\r\nmodel_checkpoint_path : 'caf\xc3\xa9-7'",
        'model_checkpoint_path: "C:\\\\runs\\\\café-7"\r\n'.encode("utf-8-sig"),
        'model_checkpoint_path: "café-7"\r\n'.encode("utf-16"),
    ],
    ids=["escaped", "edited", "windows", "utf-16"],
)
def test_the_file_that_names_the_latest_checkpoint(tmp_path, state):
    original = tiny_checkpoint(**TENSORFLOW)
    write_bundle(tmp_path / "café-7", tensorflow_variables(original))
    write_bundle(tmp_path / "café-9", tensorflow_variables(tiny_checkpoint(1)))
    (tmp_path / "checkpoint").write_bytes(state)
    assert_same(load_checkpoint(tmp_path, overrides=LENGTHS), original)
