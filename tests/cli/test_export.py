import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checkpoints.tensorflow_writer import tensorflow_variables, write_bundle
from tests.checkpoints.writers import AUTHORS, WORDS, authors_state, write_module
from tests.cli.running import document, refusal, run, word_checkpoint
from tests.tiny import reference_nll, tiny_checkpoint
from txl_export import export_bundle
from txl_export.checkpoints.presets import evaluation_lengths, preset_config

LENGTHS = ("segment_len", "mem_len", "clamp_len", "same_length")


class Payload:
    def __reduce__(self):
        return os.system, ("touch ran",)


@pytest.fixture
def authors():
    return write_module(Path("model.pt"), tiny_checkpoint(**AUTHORS))


def test_it_prints_the_lengths_and_each_verdict():
    result = run("export", word_checkpoint(), "-o", "new/b", "--mem-len", 12, "--clamp-len", -1)
    assert "segment 6 (at most 64), memory 12, clamp none, same_length on" in result.stdout
    assert result.stdout.count("passed against") == 3
    assert [path.name for path in Path("new").iterdir()] == ["b"]


def test_json_is_one_document_that_agrees_with_inspect():
    flags = "--segment-len", 4, "--max-segment-len", 8, "--no-same-length"
    exported = document("export", word_checkpoint(), "-o", "b", *flags)
    assert [(report["backend"], report["passed"]) for report in exported.pop("parity")] == [
        ("fused", True),
        ("onnxruntime", True),
        ("onnxruntime-whole", True),
    ]
    assert "activation=relu" in exported.pop("assumed")
    del exported["notes"], exported["against"]
    assert exported == document("inspect", "b")
    assert (exported["config"]["segment_len"], exported["max_segment_len"]) == (4, 8)
    assert exported["config"]["same_length"] is False


@pytest.mark.parametrize(
    ("trained", "flags", "wanted"),
    [
        ((150, 150), "", (64, 640, 400, True)),  # the authors' run_wt103_base.sh
        ((32, 32), "--mem-len 100", (32, 100, -1, True)),  # and their run_lm1b_base.sh
        ((6, 10), "", (6, 16, 15, True)),
        ((6, 10), "--segment-len 4", (4, 16, 15, True)),
        ((6, 10), "--segment-len 6", (6, 10, -1, False)),
        ((6, 10), "--mem-len 8", (6, 8, -1, False)),
    ],
)
def test_lengths_are_those_of_the_models_evaluation(trained, flags, wanted):
    lengths = dict(zip(LENGTHS, (*trained, -1, False), strict=True))
    path = write_module(Path("model.pt"), tiny_checkpoint(**AUTHORS, **lengths))
    exported = document("export", path, "-o", "b", "--for", "cpu", *flags.split())
    assert tuple(exported["config"][name] for name in LENGTHS) == wanted
    assert len(exported["notes"]) == 1  # that there is no vocabulary


@pytest.mark.parametrize(("origin", "mem_len"), [("training", 10), ("training", 7), ("unknown", 7)])
def test_lengths_that_were_chosen_in_python_are_kept(origin, mem_len):
    loaded = replace(tiny_checkpoint(**AUTHORS, same_length=False), lengths=origin)
    chosen = loaded.config.with_lengths(segment_len=5, mem_len=mem_len)
    bundle = export_bundle(loaded.with_config(chosen), "b", target="cpu").bundle
    assert bundle.contract.config == chosen


def test_losses_that_were_recorded_at_the_training_lengths_choose_those():
    original = tiny_checkpoint(**AUTHORS, same_length=False)
    ids = np.arange(40)[None]
    np.savez("own.npz", ids=ids, nll=reference_nll(original.model(), ids, 6), segment_len=6)
    exported = document(
        "export", write_module(Path("model.pt"), original), "-o", "b", "--against", "own.npz"
    )
    assert (exported["config"]["mem_len"], exported["lengths_origin"]) == (10, "training")


def test_tensorflow_saves_no_lengths_so_only_a_published_shape_has_any():
    write_bundle(Path("model.ckpt-0"), tensorflow_variables(tiny_checkpoint()))
    assert "give --mem-len" in refusal("export", "model.ckpt-0", "-o", "b")
    published = replace(tiny_checkpoint(), config=preset_config("enwik8-large"), lengths="unknown")
    assert evaluation_lengths(published, {}) == dict(
        zip(LENGTHS, (128, 3800, 1000, True), strict=True)
    )


def test_a_bare_state_dict_is_never_taken_for_post_norm():
    torch.save(authors_state(tiny_checkpoint(**AUTHORS, pre_norm=True)), "model.pt")
    assert "--mem-len N and --set pre_norm=" in refusal("export", "model.pt", "-o", "b")
    assert "doesn't record pre_norm" in refusal("export", "model.pt", "-o", "b", "--mem-len", 8)
    run("export", "model.pt", "-o", "b", "--mem-len", 8, "--set", "pre_lnorm=true")


def test_a_target_gets_only_its_own_files():
    run("export", word_checkpoint(), "-o", "cpu", "--for", "cpu")
    run("export", word_checkpoint(), "-o", "onnx", "--for", "onnx")
    cpu, onnx = ({path.name for path in Path(name).iterdir()} for name in ("cpu", "onnx"))
    assert cpu == {"manifest.json", "fused.bin", "vocab.json", "reference.safetensors"}
    assert (cpu - onnx, "model.onnx" in onnx) == ({"fused.bin"}, True)


def test_without_a_vocabulary_ids_still_work(authors, text):
    assert "takes ids only" in run("export", authors, "-o", "b").stderr
    assert "--vocab" in refusal("score", "b", text)
    assert "--vocab" in refusal("generate", "b", "--prompt", "The")
    np.save("ids.npy", np.arange(9))
    assert document("score", "b", "--ids", "ids.npy")["tokens"] == 8
    run("generate", "b", "--prompt-ids", "1,2", "--max-tokens", 0, "--save-state", "s")
    assert len(document("generate", "b", "--load-state", "s", "--max-tokens", 3)["ids"]) == 3


def test_a_word_list_as_the_vocabulary(authors):
    Path("words.txt").write_text("\n".join(WORDS[:30]))
    flags = "-o", "b", "--vocab", "words.txt", "--corpus", "wt103"
    assert "30" in refusal("export", authors, *flags)
    Path("words.txt").write_text("\r\n".join(WORDS), encoding="utf-16")
    assert document("export", authors, *flags)["vocabulary"] == "words"


def test_a_failed_check_is_status_1_and_writes_nothing():
    line = refusal("export", word_checkpoint(), "-o", "b", "--tolerance", 1e-12, status=1)
    assert "FAILED" in line
    assert "nothing was written" in line
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"<!DOCTYPE html><h1>403 Forbidden</h1>", "HTML"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\n", "Git LFS"),
        (lambda data: pickle.dumps(Payload()), "os.system"),
    ],
    ids=["empty", "truncated", "html", "lfs", "pickle"],
)
def test_a_bad_checkpoint_is_named_and_leaves_nothing(authors, spoil, words):
    authors.write_bytes(spoil(authors.read_bytes()))
    assert words in refusal("export", authors, "-o", "new/b")
    assert words in refusal("inspect", authors)
    assert list(Path().iterdir()) == [authors]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mem-len 0 --same-length", "--no-same-length"),
        ("--mem-len 0", "--no-same-length"),
        ("--mem-len -1", "--mem-len is -1"),
        ("--clamp-len -2", "--clamp-len is -2"),
        ("--segment-len 9 --max-segment-len 8", "--max-segment-len 9"),
        ("--tolerance nan", "positive"),
        ("--vocab nowhere.txt", "nowhere.txt"),
        ("--config nowhere.json", "nowhere.json"),
        ("--corpus wiki", "wt103"),
        ("--set n_layer=3", "layers.2"),
        ("--set layers=3", "layers"),
    ],
)
def test_bad_options(flags, words):
    assert words in refusal("export", word_checkpoint(), "-o", "b", *flags.split())
    assert list(Path().iterdir()) == []


def test_what_is_not_a_checkpoint(bundle):
    assert "did you mean wt103-base?" in refusal("export", "wt103_base", "-o", "b")
    assert "doesn't exist" in refusal("export", "runs/model.pt", "-o", "b")
    assert "is an exported bundle" in refusal("export", bundle, "-o", "b")
