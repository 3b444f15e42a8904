"""Nothing of the user's is ever replaced by a folder of ours."""

import shutil
from pathlib import Path

import pytest

from tests.cli.running import copy_of_bundle, refusal, run, word_checkpoint
from tests.faults.children import contents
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
    "a file named like litter": in_a_bundle(lambda: add("out/my__pycache__/a.DS_Store")),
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
