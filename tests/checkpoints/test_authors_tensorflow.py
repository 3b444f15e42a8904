import pickle

import numpy as np
import pytest
import torch

from tests.checkpoints.tensorflow_writer import TENSORFLOW, tensorflow_variables, write_bundle
from tests.checkpoints.writers import ADAPTIVE, SHAPES, WORDS, assert_same, lost_source
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

LENGTHS = {"segment_len": 6, "mem_len": 10, "clamp_len": 7, "same_length": True}
VARIANTS = {name: SHAPES[name] for name in ("plain", "one-table", "projected", "adaptive")} | {
    "projected-without-clusters": {"d_embed": 12, "output_projections": ("tied",)},
    "like-lm1b": {
        **ADAPTIVE,
        "untied_biases": True,
        "embed_projections": (False, True, True),
        "output_projections": ("none", "own", "own"),
    },
}


@pytest.fixture
def original():
    return tiny_checkpoint(**TENSORFLOW, **ADAPTIVE)


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "model" / "model.ckpt-7"


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_tensors_show_everything_but_the_lengths(prefix, variant):
    original = tiny_checkpoint(**TENSORFLOW, **VARIANTS[variant])
    write_bundle(prefix, tensorflow_variables(original))
    assert load_checkpoint(prefix).lengths == "unknown"
    loaded = load_checkpoint(prefix, overrides=LENGTHS)
    assert_same(loaded, original)
    assert (loaded.family, loaded.lengths) == ("authors-tensorflow", "evaluation")


def test_a_sharded_training_checkpoint_in_double_precision(prefix, original):
    variables = {name: t.double() for name, t in tensorflow_variables(original).items()}
    slots = {f"{name}/{slot}": t for name, t in variables.items() for slot in ("Adam", "Adam_1")}
    counters = {"global_step": torch.tensor(7), "beta1_power": torch.tensor(0.9)}
    write_bundle(prefix, variables | slots | counters, shards=3)
    assert_same(load_checkpoint(prefix, overrides=LENGTHS), original)


def test_any_of_its_paths_will_do(prefix, original):
    write_bundle(prefix, tensorflow_variables(original))
    for path in (prefix.parent, prefix.parent.parent, *prefix.parent.iterdir()):
        assert_same(load_checkpoint(path, overrides=LENGTHS), original)


def test_the_state_file_chooses_among_several(prefix, original):
    write_bundle(prefix, tensorflow_variables(original))
    write_bundle(prefix.with_name("model.ckpt-9"), tensorflow_variables(tiny_checkpoint()))
    with pytest.raises(InputError, match="holds 2 checkpoints"):
        load_checkpoint(prefix.parent)
    (prefix.parent / "checkpoint").write_text('model_checkpoint_path: "gs://run/model.ckpt-7"\n')
    assert_same(load_checkpoint(prefix.parent, overrides=LENGTHS), original)


def test_the_vocabulary_in_the_data_folder(prefix, original, tmp_path):
    write_bundle(prefix, tensorflow_variables(original))
    (tmp_path / "data").mkdir()
    with lost_source("data_utils") as make:
        corpus = make(
            "Corpus", dataset="wt103", vocab=make("Vocab", idx2sym=WORDS), train=np.arange(9)
        )
        (tmp_path / "data" / "cache.pkl").write_bytes(pickle.dumps(corpus, protocol=2))
    assert load_checkpoint(prefix).tokenizer.encode("The dog").tolist() == [3, 1, 0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html><body>404</body></html>", "HTML"),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "checksum of 'transformer/adaptive_embed"),
    ],
)
def test_a_bad_data_file(prefix, original, edit, message):
    write_bundle(prefix, tensorflow_variables(original))
    (data,) = prefix.parent.glob("*.data-*")
    data.write_bytes(edit(data.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_checkpoint(prefix)


def test_wrong_variables_are_named(prefix, original):
    variables = tensorflow_variables(original)
    with pytest.raises(InputError, match="unexpected tensor 'transformer/gate'"):
        load_checkpoint(write_bundle(prefix, variables | {"transformer/gate": torch.ones(2)}))
    with pytest.raises(InputError, match="is XLNet"):
        load_checkpoint(write_bundle(prefix, {"model/transformer/seg_embed": torch.ones(2)}))
    del variables["transformer/adaptive_embed/cutoff_1/proj_W"]
    with pytest.raises(InputError, match=r"lacks the tensor '.*cutoff_1/proj_W'"):
        load_checkpoint(write_bundle(prefix, variables))
