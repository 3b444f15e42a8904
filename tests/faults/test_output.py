"""Readers that leave, terminals, and text that must stay text."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.cli.running import (
    ENVIRONMENT,
    command_line,
    copy_of_bundle,
    in_new_process,
    only_error,
    refusal,
    run,
)
from tests.faults.children import command, in_child, needs_linux
from txl_export.streams import Stream, Token

pytestmark = needs_linux

ESCAPES = "\x1b[2J\x9b\u202e\r"
BENCH = ("--steps", 1, "--segment-len", 1, "--no-cold-start", "--no-eager", "--backend", "fused")


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def on_a_terminal(*arguments):
    """All that a command shows when both of its outputs are a terminal."""
    ours, theirs = os.openpty()

    def attach():
        os.environ["TERM"] = "xterm"
        os.dup2(theirs, 1), os.dup2(theirs, 2)

    assert in_child(command(*arguments), attach).status == 0
    shown = b""
    os.write(theirs, b"\0")
    while not shown.endswith(b"\0"):
        shown += os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
    return shown.decode()


def test_a_reader_that_leaves_ends_generation_quietly(bundle):
    arguments = command_line("generate", bundle, "--prompt-ids", 1, "--max-tokens", 10**9)
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ENVIRONMENT
    ) as process:
        assert len(process.stdout.read(20)) == 20
        process.stdout.close()
        assert process.wait(300) == 141
        assert (
            process.stderr.read() == b"Note: The weights are random, so the output means nothing.\n"
        )


@pytest.mark.parametrize("arguments", ["--help", "inspect b", "score b text.txt --json"])
def test_a_closed_pipe_ends_quietly(text, closed_pipe, arguments):
    copy_of_bundle("b")
    done = in_new_process(
        *arguments.split(), capture_output=False, stdout=closed_pipe, stderr=subprocess.PIPE
    )
    assert (done.returncode, done.stderr) == (141, "")


def test_a_closed_pipe_does_not_cost_a_benchmarks_files(bundle, closed_pipe):
    outcome = in_child(
        command("bench", bundle, *BENCH, "--csv", "a.csv"), lambda: os.dup2(closed_pipe, 1)
    )
    assert (outcome.status, outcome.stderr) == (141, "")
    assert "p50_ms" in Path("a.csv").read_text()


def test_output_to_a_full_disk(bundle):
    with Path("/dev/full").open("w") as full:
        done = in_new_process(
            "inspect", bundle, capture_output=False, stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert "No space left" in only_error(done.stderr)


def test_standard_input_that_is_closed_or_a_terminal(bundle):
    closed = in_child(command("score", bundle), lambda: setattr(sys, "stdin", None))
    assert "standard input is closed" in only_error(closed.stderr)
    waiting = in_child(
        command("score", bundle), lambda: setattr(sys, "stdin", os.fdopen(os.openpty()[1]))
    )
    assert "nothing to score" in only_error(waiting.stderr)


def test_names_that_the_outputs_encoding_lacks(bundle, text):
    Path("猫").write_text("the cat")
    done = in_new_process(
        "score", bundle, text, "猫", env=ENVIRONMENT | {"PYTHONIOENCODING": "cp1252"}
    )
    assert (done.returncode, "\\u732b" in done.stdout) == (0, True)


def test_a_bundle_whose_name_is_not_unicode():
    assert r"caf\udce9, whose name isn't UTF-8; rename it" in refusal(
        "parity", copy_of_bundle("caf\udce9")
    )


def test_only_a_terminal_gets_a_progress_bar(bundle, text):
    assert "Scoring" in on_a_terminal("score", bundle, text)
    assert "Scoring" not in run("score", bundle, text).output


def test_a_terminal_obeys_nothing_in_a_name(bundle):
    name = f"[bold]:smile:[/x]{ESCAPES}\n"
    Path("a.jsonl").write_text(json.dumps({"id": name, "text": "the cat"}))
    spelt_out = r"[bold]:smile:[/x]\x1b[2J\x9b\u202e\r\n"
    assert spelt_out in on_a_terminal("score", bundle, "a.jsonl")
    assert spelt_out in refusal("score", bundle, name)
    assert (
        json.loads(run("score", bundle, "a.jsonl", "--json").stdout)["documents"][0]["name"] == name
    )


def test_a_terminal_obeys_nothing_that_a_model_writes(bundle, monkeypatch):
    monkeypatch.setattr(Stream, "generate_tokens", lambda *_, **__: iter([Token(0, ESCAPES)]))
    arguments = "generate", bundle, "--prompt", "The"
    assert r"\x1b[2J\x9b\u202e\r" in on_a_terminal(*arguments)
    assert run(*arguments).stdout_bytes == f"{ESCAPES}\n".encode()


@pytest.mark.parametrize(
    "name", ['=1+1,"a"', "@SUM(1)", "+1 | <b>*a* [b](c) `d` &amp; $\\x{$", "1. 猫 _a_\n# b"]
)
def test_a_bundles_name_stays_text_in_every_report(name):
    copy_of_bundle(name)
    run("bench", name, *BENCH, "--csv", "a.csv", "--markdown", "a.md", "--plot", "a.png", "--json")
    with Path("a.csv").open(newline="", encoding="utf-8") as file:
        (record,) = csv.DictReader(file)
    assert record["bundle"] == "'" * (name[0] in "=@+") + name
    opening, line, *_ = MarkdownIt().enable("table").parse(Path("a.md").read_text(encoding="utf-8"))
    (words,) = line.children
    assert (opening.type, words.type) == ("paragraph_open", "text")
    assert words.content.startswith(f"Bundle {' '.join(name.split())}, task ")
