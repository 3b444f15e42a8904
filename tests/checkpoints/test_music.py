"""Music models, laid out as their own code saves them, take and give events."""

import pickle

import pytest
import torch
from click.testing import CliRunner

from tests.checkpoints.tensorflow_writer import TENSORFLOW, tensorflow_variables, write_bundle
from tests.checkpoints.writers import (
    AUTHORS,
    assert_same,
    authors_state,
    lost_source,
    upstream_config,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.cli import cli
from txl_export.errors import InputError
from txl_export.text import EventTokenizer, tokenizer_from_dict

EVENTS = ["Bar_None", "Position_1/16", "Tempo Class_mid", *(f"Note On_{n}" for n in range(47))]
TO_IDS = {event: i for i, event in enumerate(EVENTS)}
DICTIONARY = pickle.dumps((dict(sorted(TO_IDS.items())), dict(enumerate(EVENTS))))
REMI = TENSORFLOW | {"norm_eps": 1e-3, "feed_forward_relu": True, "same_length": False}
REMI |= {"segment_len": 512, "mem_len": 512, "clamp_len": -1}


def write_remi(prefix, original):
    variables = {}
    for name, tensor in tensorflow_variables(original).items():
        if "LayerNorm" in name:
            count = 2 * int(name.split("/")[1].removeprefix("layer_")) + ("/ff/" in name)
            name = name.replace("LayerNorm", "layer_normalization" + f"_{count}" * bool(count))
        variables[name.replace("adaptive_", "normal_")] = tensor
    return write_bundle(prefix, variables)


def test_remi_generates_events(tmp_path):
    original = tiny_checkpoint(**REMI)
    write_remi(tmp_path / "remi" / "model", original)
    (tmp_path / "remi" / "dictionary.pkl").write_bytes(DICTIONARY)
    assert_same(load_checkpoint(tmp_path / "remi"), original)

    bundle, prompt = str(tmp_path / "out"), "Bar_None Position_1/16 Note On_4"
    lengths = ["--segment-len", "4", "--mem-len", "16"]
    exported = CliRunner().invoke(cli, ["export", str(tmp_path / "remi"), "-o", bundle, *lengths])
    assert exported.exit_code == 0, exported.output
    greedy = ["--max-tokens", "5", "--temperature", "0"]
    result = CliRunner().invoke(cli, ["generate", bundle, "--prompt", prompt, *greedy])
    model = original.with_config(original.config.with_lengths(mem_len=16)).model()
    ids = [0, 1, 7]
    for _ in range(5):
        ids.append(int(model.softmax.log_probs(model(torch.tensor([ids]))[0][0, -1]).argmax()))
    assert result.stdout.removeprefix(prompt).split("\n")[1:6] == [EVENTS[i] for i in ids[3:]]


def test_the_jazz_transformer_keeps_its_events_apart(tmp_path):
    prefix = write_remi(tmp_path / "ckpt" / "jazz-B-loss0.25", tiny_checkpoint(**REMI))
    (tmp_path / "pickles").mkdir()
    # Its table has a row for each name, though some names share an id.
    events = dict(enumerate(EVENTS[:40]))
    ids = {f"Flat_{i}": i for i in range(10)} | {event: i for i, event in events.items()}
    with lost_source("build_vocab") as make:
        vocab = pickle.dumps(make("Vocab", event2idx=ids, idx2event=events))
    (tmp_path / "pickles" / "remi_wstruct_vocab.pkl").write_bytes(vocab)
    tokenizer = tokenizer_from_dict(load_checkpoint(prefix).tokenizer.to_dict())
    assert tokenizer.encode("Flat_3 Note On_0").tolist() == [3, 3]
    assert (tokenizer.vocab_size, tokenizer.decode([3])) == (50, "Note On_0")


def test_remi_xl(tmp_path):
    original = tiny_checkpoint(pre_norm=True, tie_weights=False)
    state = {
        name.replace("emb_layers.0", "lut").replace("crit.out_layers.0", "linear_proj"): tensor
        for name, tensor in authors_state(original).items()
    }
    saved = {"model_setting": upstream_config(original.config), "state_dict": state}
    torch.save(saved, tmp_path / "ep_170.pth.tar")
    (tmp_path / "dictionary.pkl").write_bytes(DICTIONARY)
    loaded = load_checkpoint(tmp_path)
    assert_same(loaded, original)
    assert (loaded.family, loaded.tokenizer.symbols) == ("remi-xl", EVENTS)


def test_commu(tmp_path):
    original = tiny_checkpoint(
        **AUTHORS, vocab_size=729, segment_len=64, mem_len=4146, clamp_len=-1, same_length=True
    )
    with lost_source("commu") as make:
        torch.save(
            {"model": authors_state(original), "vocab": make("BaseVocab")}, tmp_path / "a.pt"
        )
    assert_same(loaded := load_checkpoint(tmp_path), original)
    offsets = {
        "EOS": 1,
        "Bar_None": 2,
        "Note On_0": 3,
        "Note Velocity_0": 131,
        "Chord_a": 195,
        "Chord_NN": 303,
        "Note Duration_0": 304,
        "Position_1/128": 432,
        "BPM_120": 584,
        "Key_cmajor": 602,
        "Time Signature_4/4": 627,
        "Pitch Range_very_low": 631,
        "Measures_4": 638,
        "Instrument_0": 642,
        "Genre_newage": 651,
        "Velocity_0": 654,
        "Track Role_main_melody": 720,
        "Rhythm_triplet": 728,
    }
    assert loaded.tokenizer.encode(" ".join(offsets)).tolist() == list(offsets.values())
    torch.save(authors_state(original), tmp_path / "a.pt")
    bare = load_checkpoint(tmp_path, corpus="commu")
    assert bare.tokenizer.to_dict() == loaded.tokenizer.to_dict()
    assert (bare.config, bare.guessed) == (loaded.config, ())


def test_events_are_read_however_they_are_spaced_and_cut():
    tokenizer, text = (
        EventTokenizer(["Note", "Note On_1", "Note On_12"]),
        "Note  On_12\tNote Note On_1\r\nNote",
    )
    for cut in range(len(text)):
        first = tokenizer.encoder()
        ids = first.feed(text[:cut]).tolist()
        second = tokenizer.encoder(held=first.held)
        assert [*ids, *second.feed(text[cut:]), *second.finish()] == [2, 0, 1, 0]
    assert tokenizer.decode([1, 0]) == "Note On_1\nNote"
    with pytest.raises(InputError, match="'Note On_99'"):
        EventTokenizer(EVENTS).encode("Bar_None Note On_99")
