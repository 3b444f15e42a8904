import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.tensorflow_writer import tensorflow_variables, write_bundle
from tests.checkpoints.writers import AUTHORS, WORDS, write_module
from tests.cli.running import document, refusal, run, word_checkpoint
from tests.tiny import tiny_checkpoint

TRAINING = "only the checkpoint's training lengths"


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
        ("onnxruntime", True),
        ("onnxruntime-whole", True),
        ("fused", True),
    ]
    assert "activation=relu" in exported.pop("assumed")
    del exported["notes"], exported["against"]
    assert exported == document("inspect", "b")
    assert (exported["config"]["segment_len"], exported["max_segment_len"]) == (4, 8)
    assert exported["config"]["same_length"] is False


def test_it_says_when_lengths_are_only_those_of_training(authors):
    assert TRAINING in run("export", authors, "-o", "a").stderr
    assert TRAINING not in run("export", authors, "-o", "b", "--mem-len", 20).stderr
    assert TRAINING not in run("export", word_checkpoint(), "-o", "c").stderr


def test_it_asks_for_a_memory_length_that_tensorflow_never_saved():
    write_bundle(Path("model.ckpt-0"), tensorflow_variables(tiny_checkpoint()))
    assert "--mem-len 1600" in refusal("export", "model.ckpt-0", "-o", "b")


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
