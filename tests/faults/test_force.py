"""Nothing of the user's is ever replaced by a folder of ours."""

import os
import shutil
from pathlib import Path

import pytest

from tests.cli.running import copy_of_bundle, only_error, refusal, run, word_checkpoint
from tests.faults.children import command, contents, in_child, needs_linux
from txl_export.bundle import Bundle


def add(name, content="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def in_a_bundle(change):
    return lambda: (copy_of_bundle("out"), change())


OCCUPANTS = {
    "a file": lambda: add("out"),
    "a folder": lambda: add("out/thesis.tex"),
    "a hidden file": lambda: add("out/.git/HEAD"),
    "a checkpoint": lambda: shutil.copytree(word_checkpoint(), "out"),
    "another tool's manifest": lambda: add("out/manifest.json", '{"files": {}}'),
    "notes in a bundle": in_a_bundle(lambda: add("out/notes.txt")),
    "an engine in a bundle": in_a_bundle(lambda: add("out/engine/model.engine")),
    "a file named like a system's own": in_a_bundle(lambda: add("out/my__pycache__/a.DS_Store")),
    "a link to a folder": in_a_bundle(lambda: Path("out/data").symlink_to(word_checkpoint())),
    "a bundle whose manifest is unreadable": in_a_bundle(lambda: add("out/manifest.json", "{")),
}


def export(*flags):
    return "export", word_checkpoint(1), "-o", *flags


@pytest.mark.parametrize("occupant", OCCUPANTS)
def test_force_spares(occupant):
    OCCUPANTS[occupant]()
    before = contents(".")
    assert "even --force won't replace" in refusal(*export("out", "--force"))
    assert contents(".") == before


def test_a_bundle_is_replaced_only_with_force():
    old = Bundle(copy_of_bundle("out")).graph_id
    assert "give --force" in refusal(*export("out"))
    assert Bundle("out").graph_id == old
    add("out/.DS_Store")
    add("out/weights.bin", "damaged")
    run(*export("out", "--force"))
    Bundle("out").verify()
    assert Bundle("out").graph_id != old


def test_a_link_to_a_bundle_stays_a_link():
    old = Bundle(copy_of_bundle("v1")).graph_id
    Path("latest").symlink_to("v1")
    run(*export("latest", "--force"))
    assert Path("latest").is_symlink()
    assert Bundle("v1").graph_id != old


def test_the_current_folder_and_a_loop_of_links_are_refused():
    assert "current folder" in refusal(*export(".", "--force"))
    Path("loop").symlink_to("loop")
    assert "can't write loop" in refusal(*export("loop", "--force"))


@pytest.mark.parametrize(
    "arguments",
    ["score b text.txt --per-token", "bench b --csv", "generate b --prompt The --save-state"],
)
def test_no_output_replaces_a_file_of_the_bundle(text, arguments):
    before = contents(copy_of_bundle("b"))
    for name in "manifest.json", "weights.bin":
        assert "a file of the bundle" in refusal(*arguments.split(), f"b/../b/{name}")
    assert contents("b") == before


def redirect(descriptor, path, flags):
    return lambda: os.dup2(os.open(path, flags), descriptor)


APPEND = os.O_WRONLY | os.O_APPEND


@needs_linux
@pytest.mark.parametrize(
    ("arguments", "descriptor", "flags", "role"),
    [
        ("score b --per-token in.txt", 0, os.O_RDONLY, "standard input"),
        ("generate b --prompt-file - --save-state in.txt", 0, os.O_RDONLY, "standard input"),
        ("generate b --prompt The --save-state /dev/stdout", 1, APPEND, "standard output"),
        ("bench b --csv in.txt", 1, APPEND, "standard output"),
        ("bench b --csv /dev/fd/200", 200, APPEND, "open for appending"),
    ],
)
def test_no_output_replaces_a_redirected_file(arguments, descriptor, flags, role):
    copy_of_bundle("b")
    add("in.txt", "The cat")
    outcome = in_child(command(*arguments.split()), redirect(descriptor, "in.txt", flags))
    assert (outcome.status, Path("in.txt").read_text()) == (2, "The cat")
    assert f"is {role} too" in only_error(outcome.stderr)


@pytest.mark.parametrize("checkpoint", ["c", "c/model.safetensors"])
def test_no_output_replaces_a_file_of_the_checkpoint(bundle, text, checkpoint):
    before = contents(shutil.copytree(word_checkpoint(), "c"))
    scoring = "score", bundle, text, "--checkpoint", checkpoint, "--per-token"
    for path in "c/model.safetensors", "c/config.json", word_checkpoint(0) / "vocab.json":
        assert "a file of the checkpoint" in refusal(*scoring, path)
    assert contents("c") == before
    for _ in range(2):
        run(*scoring, "c/losses.npy")


def test_a_timing_cache_replaces_no_file_of_the_bundle():
    copy_of_bundle("b")
    line = refusal("build", "b", "-o", "engine", "--timing-cache", "b/weights.bin")
    assert "would replace b/weights.bin" in line


def test_a_repository_is_not_replaced_at_the_cost_of_its_bundle(bundle, monkeypatch):
    run("package", bundle, "-o", "repo")
    again = "package", "repo/txl/1/bundle", "-o", "repo", "--force"
    assert "would delete" in refusal(*again, "--form", "native")
    run(*again)
    Bundle("repo/txl/1/bundle").verify()
    monkeypatch.chdir("repo/txl")
    assert "would delete" in refusal("package", bundle, "-o", "..", "--force")


def test_what_is_read_only_stays(bundle, text):
    add("losses.npy")
    copy_of_bundle("out")
    for path in "losses.npy", "out/weights.bin":
        Path(path).chmod(0o444)
    before = contents(".")
    assert "is read-only" in refusal("score", bundle, text, "--per-token", "losses.npy")
    assert "is read-only" in refusal(*export("out", "--force"))
    assert contents(".") == before
