"""What all the commands have in common."""

import re
import subprocess
import sys
from functools import partial

import click
import pytest

import txl_export
from tests.cli.running import (
    ENVIRONMENT,
    document,
    in_new_process,
    refusal,
    run,
    word_bundle,
    word_checkpoint,
)
from txl_export.cli import COMMANDS, cli, options
from txl_export.streams.registry import BACKENDS
from txl_export.version import VERSION


def test_help_and_refused_flags_import_no_library():
    program = """
import contextlib, sys
before = set(sys.modules)
from txl_export.cli import COMMANDS, cli
too_long = ["export", "lm1b-large", "-o", "out", "--mem-len", "999999"]
for arguments in [["--help"], too_long, *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        cli(arguments)
print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=ENVIRONMENT, text=True)
    assert printed.count("Usage:") == 1 + len(COMMANDS)
    assert printed.splitlines()[-1] == "['click', 'txl_export']"


def test_real_processes_print_only_their_own_words(text):
    lines = [
        ("export", word_checkpoint(), "-o", "b"),
        ("parity", "b", "--reference", "recorded", "--plot", "parity.png"),
        ("bench", "b", "--steps", 1, "--segment-len", 1, "--threads", 1, "--backend", "fused"),
        ("score", "b", text, "--raw"),
        ("generate", "b", "--prompt", "The", "--max-tokens", 3),
        ("inspect", "b"),
    ]
    for arguments in lines:
        done = in_new_process(*arguments)
        assert done.returncode == 0, done.stderr
        assert done.stdout.strip()
        assert "\x1b" not in done.stdout
        assert [line for line in done.stderr.splitlines() if not line.startswith("Note: ")] == []


def test_the_demo_checks_the_backend_that_it_runs_and_asks_for_both_engines(monkeypatch):
    """tests/install runs it on the real demo model, with the real builder."""
    builds, quick = [], partial(txl_export.run_benchmark, steps=1, cold_start=False)

    def build(bundle, folder, attention="auto", **_):
        builds.append((folder.name, attention))
        return {}

    monkeypatch.setattr("txl_export.workflows.demo.DEMO_CHECKPOINT", word_checkpoint())
    monkeypatch.setattr("txl_export.workflows.demo.builder_installed", lambda: True)
    monkeypatch.setitem(vars(txl_export), "run_benchmark", quick)
    monkeypatch.setitem(vars(txl_export), "build_engine", build)
    report = document("demo", "-o", "kept")
    ran = txl_export.load("kept/bundle").backend.name
    assert (report["passed"], report["parity"]["backend"], ran) == (True, "fused", "fused")
    assert any(row["backend"] == "fused" and row["speedup"] for row in report["bench"]["results"])
    assert builds == [("engine", "auto"), ("engine-plugin", "plugin")]


def test_no_arguments_show_the_commands():
    assert all(name in run(status=2).stderr for name in COMMANDS)
    assert VERSION in run("--version").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--frob"], "See: txl-export --help"),
        (["scor"], "No such command 'scor'"),
        (["score"], "Missing argument 'BUNDLE'. See: txl-export score --help"),
        (["export", "demo"], "--output"),
        (["export", "demo", "-o", "b", "--precision", "fp8"], "'fp16'"),
        (["export", "demo", "-o", "b", "--mem-len", "1.5"], "not a valid integer"),
        (["export", "demo", "-o", "b", "--set", "n_layers"], "KEY=VALUE"),
        (["bench", "b", "--batch", "1,,2"], "not a valid integer"),
    ],
)
def test_usage_errors_take_one_line(arguments, words):
    assert words in refusal(*arguments)


@pytest.mark.parametrize("command", [["parity"], ["bench"], ["score"], ["generate", "--prompt=a"]])
def test_what_is_not_a_bundle(command, text):
    assert "nowhere is not a bundle: it doesn't exist" in refusal(*command, "nowhere")
    assert "it is a file" in refusal(*command, text)
    assert "txl-export export CHECKPOINT" in refusal(*command, word_checkpoint())


def test_a_bug_keeps_its_traceback(bundle, monkeypatch):
    monkeypatch.setattr("txl_export.bundle.Bundle.verify", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("inspect", bundle)


def test_a_missing_library_is_status_3(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("parity", bundle, "--plot", "a.png", status=3)


def test_help_names_every_backend():
    assert set(BACKENDS) <= set(re.findall(r"[\w-]+", options.BACKENDS_HELP))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    flags = [p for p in cli.get_command(None, name).params if isinstance(p, click.Option)]
    assert [flag.name for flag in flags if not flag.help] == []


@pytest.mark.parametrize("library", ["click", "numpy"])
def test_ctrl_c_during_an_import_prints_no_traceback(library):
    script = f"""
import os, runpy, signal, sys, time

class Interrupter:
    def find_spec(self, name, *_):
        if name == {library!r}:
            try:
                os.kill(os.getpid(), signal.SIGINT), time.sleep(0.01)
            except KeyboardInterrupt as error:  # as NumPy's extension does
                raise ImportError(name) from error

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
sys.argv[1:] = ["score", {str(word_bundle())!r}]
runpy.run_module("txl_export", run_name="__main__")
"""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=pipe, stderr=pipe, env=ENVIRONMENT
    ) as child:
        assert child.wait(60) == 130
        assert b"Traceback" not in child.stderr.read()
