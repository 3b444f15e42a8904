"""--against: the user's own outputs decide, and a miss names the setting."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.running import document, refusal, run, word_bundle, word_checkpoint
from tests.tiny import AGENT, XLNET, reference_nll, tiny_checkpoint
from txl_export import CheckError, InputError, check_parity, export_bundle, load
from txl_export.parity.check import cpu_backends

IDS = np.random.default_rng(0).integers(50, size=(2, 40))


@pytest.fixture(autouse=True)
def work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def losses(**settings):
    """Of the weights in `word_checkpoint`, under other settings."""
    return reference_nll(tiny_checkpoint(**settings).model(), IDS, 6)


def record(**arrays):
    np.savez("own.npz", **{"ids": IDS, "nll": losses(), "segment_len": 6} | arrays)
    return "--against", "own.npz"


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"activation": "gelu"}, "--set activation=gelu"),
        ({"activation": "gelu_tanh"}, "--set activation=gelu_tanh"),
        ({"pre_norm": True}, "--set pre_norm=true"),
        ({"norm_eps": 1e-3}, "--set norm_eps=0.001"),
        ({"scale_embeddings": False}, "--set scale_embeddings=false"),
        ({"zero_start": True}, "--set zero_start=true"),
        ({"inclusive_window": True}, "--set inclusive_window=true"),
        ({"same_length": False}, "--no-same-length"),
        ({"clamp_len": 3}, "--clamp-len 3"),
        ({"clamp_len": -1}, "--clamp-len"),
        ({"mem_len": 17}, "--mem-len 17"),
        ({"norm_eps": 1e-3, "feed_forward_relu": True}, "--set feed_forward_relu=true"),
        ({"activation": "gelu", "clamp_len": 4}, "--clamp-len 4"),
        ({"scale_embeddings": False, "zero_start": True, "same_length": False}, "zero_start"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_miss_writes_nothing_and_prints_flags_that_work(settings, flags):
    command = (
        "export",
        word_checkpoint(),
        "-o",
        "b",
        "--for",
        "cpu",
        *record(nll=losses(**settings)),
    )
    line = refusal(*command, status=1)
    assert not Path("b").exists()
    pasted = line.partition("export with ")[2].partition(", or with")[0]
    assert flags in pasted
    assert pasted.count("--") == len(settings)
    shown = run(*command, *shlex.split(pasted)).stdout
    assert "matches the losses of own.npz" in shown
    assert "assumed" not in shown


def test_without_a_file_it_says_what_was_assumed():
    for command in ("export", word_checkpoint(), "-o", "b"), ("parity", "b"):
        shown = run(*command).stdout
        assert all(words in shown for words in ("activation=relu", "not checked", "--against"))


def test_parity_judges_the_reference_and_then_the_backend():
    report = document("parity", word_bundle(), *record())
    assert [(a["judged"], a["passed"]) for a in report["against"]] == [
        ("the reference", True),
        ("fused", True),
    ]
    flags = "parity", word_bundle(), *record(nll=losses(activation="gelu"))
    assert document(*flags, status=1)["against"][0]["flags"] == ["--set activation=gelu"]
    assert "--checkpoint" in run(*flags, "--reference", "recorded", status=1).stdout


def test_rounding_hides_no_wrong_setting():
    command = "export", word_checkpoint(), "-o", "b", "--precision", "int4", "--tolerance", 2
    assert "activation=gelu" in refusal(*command, *record(nll=losses(activation="gelu")), status=1)
    run(*command, *record())
    assert (
        "can hide a wrong setting"
        in run("parity", "b", *record(), "--reference", "recorded").stdout
    )


def test_one_wrong_loss_is_a_miss_unless_the_file_allows_it(monkeypatch):
    monkeypatch.setattr("txl_export.parity.agreement._MOST_TRIALS", 20)
    nll = losses()
    nll[1, 30] += 0.001
    line = refusal("export", word_checkpoint(), "-o", "b", *record(nll=nll), status=1)
    assert "no setting that was tried matches, and row 1 first misses at position 30" in line
    run("export", word_checkpoint(), "-o", "b", *record(nll=nll, tolerance=0.01))


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda nll: -nll, "negate"),
        (lambda nll: nll / np.log(2), "bits"),
        (lambda nll: nll[:, ::-1], "keep_order"),
    ],
)
def test_a_slip_in_recording_is_named(slip, words):
    assert words in run("parity", word_bundle(), *record(nll=slip(losses())), status=1).stdout


def test_files_as_people_save_them():
    ids, nll = IDS[0].astype(np.uint8), losses()[0].astype(np.float64)
    np.savez_compressed("own.npz", ids=ids, nll=nll, segment_len=[6.0], note="mine")
    assert check_parity(word_bundle(), against="own.npz").passed
    np.savez("own.npz", ids=torch.tensor(IDS[:, :5]), nll=losses()[:, :4], segment_len=512)
    report = check_parity(word_bundle(), against="own.npz")
    assert report.passed
    assert "don't check the whole memory" in report.against[0].summary


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"nll": 3.9}, "no mean taken"),
        ({"nll": np.zeros((2, 40))}, "give [2, 39]"),
        ({"nll": np.full((2, 39), np.nan)}, "NaN"),
        ({"ids": IDS + 50}, "outside the vocabulary"),
        ({"ids": IDS / 2}, "not integers"),
        ({"ids": IDS[None]}, "[rows, n]"),
        ({"ids": np.array([[1], [2, 3]], object)}, "file of numbers"),
        ({"segment_len": 0}, "segment_len is 0"),
        ({"segment_len": "six"}, "give numbers"),
        ({"tolerance": -1}, "positive"),
        ({"token_types": IDS}, "no token types"),
    ],
)
def test_bad_arrays(arrays, words):
    line = refusal("export", word_checkpoint(), "-o", "b", *record(**arrays))
    assert "own.npz" in line
    assert words in line


def test_bad_files():
    np.savez("keys.npz", tokens=IDS, segment_len=6)
    np.save("one.npy", IDS)
    Path("cut.npz").write_bytes(Path("keys.npz").read_bytes()[:200])
    causes = {
        "keys.npz": "no 'ids'",
        "one.npy": "numpy.savez",
        "cut.npz": "intact",
        "no": "can't read",
    }
    for name, words in causes.items():
        assert words in refusal("parity", word_bundle(), "--against", name)


def outputs_of(checkpoint, inputs, types=None):
    model, memory, outputs = checkpoint.model(), None, []
    for start in range(0, inputs.shape[1], 6):
        segment = torch.tensor(inputs[:, start : start + 6])
        kinds = None if types is None else torch.tensor(types[:, start : start + 6])
        values, memory = model(segment, memory, kinds)
        outputs.append(values.numpy())
    return np.concatenate(outputs, axis=1)


@pytest.mark.parametrize("layout", ["outputs", "by name", "last position"])
def test_vectors_in_and_heads_out(layout):
    checkpoint = tiny_checkpoint(**AGENT)
    inputs = np.random.default_rng(0).standard_normal((2, 18, 5), np.float32)
    outputs = outputs_of(checkpoint, inputs)
    arrays = {
        "outputs": {"outputs": outputs},
        "by name": {"logits": outputs[..., :3], "value": outputs[..., 3]},
        "last position": {"outputs": outputs[:, -1]},
    }
    np.savez("own.npz", inputs=inputs, segment_len=6, **arrays[layout])
    bundle = export_bundle(checkpoint, "b", against="own.npz").bundle
    for name in cpu_backends(bundle):
        assert check_parity(bundle, load(bundle, name).backend, against="own.npz").passed
    if layout == "outputs":  # the search is slow, and the other two layouts are the harder
        return
    wrong = checkpoint.with_config(dataclasses.replace(checkpoint.config, attention_relu=False))
    with pytest.raises(CheckError, match=r"with --set attention_relu=true$"):
        export_bundle(wrong, "wrong", against="own.npz")


def test_two_directions_and_token_types():
    checkpoint, types = tiny_checkpoint(**XLNET), IDS % 2
    arrays = {"ids": IDS, "outputs": outputs_of(checkpoint, IDS, types), "segment_len": 6}
    np.savez("own.npz", token_types=types, **arrays)
    bundle = export_bundle(checkpoint, "b", against="own.npz").bundle
    assert check_parity(bundle, against="own.npz").passed
    np.savez("own.npz", **arrays)
    assert not check_parity(bundle, against="own.npz").passed
    record()
    with pytest.raises(InputError, match="no 'outputs'"):
        check_parity(bundle, against="own.npz")


@pytest.mark.parametrize("key", ["logits", "last_hidden_state"])
@torch.no_grad()
def test_a_tokenizers_padded_batch(key):
    checkpoint = dataclasses.replace(tiny_checkpoint(**XLNET | {"mem_len": 0}), family="xlnet")
    ids, types = IDS[:, :6], IDS[:, :6] % 3
    mask, model = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]), checkpoint.model()
    outputs = np.zeros((2, 6, checkpoint.config.hidden_width), np.float32)
    for row, real in enumerate(mask == 1):
        given = torch.tensor(ids[row, real])[None], None, torch.tensor(types[row, real])[None]
        outputs[row, real] = model(*given)[0][0]
    batch = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
    batch[key] = outputs[[0, 1], [5, 2]] if key == "logits" else outputs
    np.savez("own.npz", **batch)
    bundle = export_bundle(checkpoint, "b", against="own.npz").bundle
    assert check_parity(bundle, against="own.npz").passed
    np.savez("own.npz", **batch | {"attention_mask": np.ones_like(mask)})
    assert not check_parity(bundle, "fused", reference="recorded", against="own.npz").passed
    for change, cause in ({"attention_mask": ids % 2}, "a gap"), ({"tolerence": 1}, "'tolerence'"):
        np.savez("own.npz", **batch | change)
        with pytest.raises(InputError, match=cause):
            check_parity(bundle, against="own.npz")
