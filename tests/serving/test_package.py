"""`txl-export package`: what it refuses, and what it leaves when it is interrupted."""

import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.bundles import tiny_bundle
from txl_export import load
from txl_export.bundle.integrity import describe_file
from txl_export.cli import cli
from txl_export.serving.repository import Batching, python_config

# Dies with no chance to clean up, just before the given audit event's nth occurrence.
KILLED = """
import os, signal, sys
from txl_export import package_repository
bundle, output, event, remaining = *sys.argv[1:4], [int(sys.argv[4])]
def hook(name, arguments):
    if name == event:
        remaining[0] -= 1
        if not remaining[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
package_repository(bundle, output, name="new", force=True)
"""


def package(output, *arguments, **export):
    bundle = tiny_bundle(**export)[0].folder
    return CliRunner().invoke(cli, ["package", str(bundle), "-o", str(output), *arguments])


def whole_model(repository):
    """The name of the model in a repository, whose files are exactly those that it lists."""
    manifest = json.loads((repository / "txl-export.json").read_text())
    present = {
        path.relative_to(repository).as_posix(): describe_file(path)
        for path in repository.glob("*/**/*")
        if path.is_file()
    }
    assert present == manifest["files"]
    return manifest["name"]


@pytest.mark.parametrize("form", ["python", "native"])
def test_it_reports_the_memory_that_a_stream_takes(tmp_path, form):
    result = package(tmp_path / "out", "--form", form, "--json", precision="fp16")
    bundle = tiny_bundle(precision="fp16")[0]
    layers, d_model = 2, 32
    expected = {
        "python": load(bundle).backend.pool.state_bytes,
        "native": 8 + layers * 2 * bundle.contract.capacity * d_model * 2,
    }
    assert json.loads(result.stdout)["state_bytes"] == expected[form]
    assert whole_model(tmp_path / "out") == "txl"


def test_the_python_form_runs_on_the_library_that_it_carries(tmp_path):
    package(tmp_path)
    config = text_format.Parse((tmp_path / "txl" / "config.pbtxt").read_text(), ModelConfig())
    program = (
        "import sys, txl_export; from txl_export.backends.cpu.binding import library_path; "
        "print(txl_export.load('bundle', sys.argv[1] or None).backend.name, library_path())"
    )
    command = [sys.executable, "-c", program, config.parameters["backend"].string_value]
    printed = subprocess.check_output(command, cwd=tmp_path / "txl" / "1", text=True)
    assert printed.startswith(f"fused {tmp_path}")


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_precision_that_the_gpu_provider_would_refuse_is_refused_now(tmp_path, precision):
    result = package(tmp_path / "out", "--gpu", precision=precision)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "export in fp16" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--name", 'x" backend: "other'], "model name"),
        (["--name", "../escape"], "model name"),
        (["--name", "txl\n"], "model name"),
        (["--name", ""], "model name"),
        (["--max-streams", "0"], "max_streams"),
        (["--max-batch", "0"], "max_batch"),
        (["--idle-seconds", "-1"], "idle_seconds"),
        (["--engine", "nowhere"], "not an engine"),
    ],
)
def test_bad_options_get_one_line_and_write_nothing(tmp_path, arguments, message):
    result = package(tmp_path / "out", *arguments)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_bundle_without_tokens_has_only_the_native_form(tmp_path):
    kinds = {"input_kind": "embeddings", "output_kind": "hidden"}
    assert json.loads(package(tmp_path / "a", "--json", **kinds).stdout)["form"] == "native"
    result = package(tmp_path / "b", "--form", "python", **kinds)
    assert result.exit_code == 2
    assert "--form native" in result.stderr


def test_text_stays_text_in_a_config():
    name = 'a"\n} backend: "other" # \\ é\0'
    config = text_format.Parse(
        python_config(name, name, 0, Batching(1, 1, 1), False), ModelConfig()
    )
    assert config.name == config.parameters["backend"].string_value == name
    assert config.backend == "python"


def test_force_replaces_only_a_repository_that_holds_nothing_else(tmp_path):
    package(tmp_path, "--name", "old")
    assert "--force" in package(tmp_path, "--name", "new").stderr
    assert whole_model(tmp_path) == "old"

    cache = tmp_path / "old" / "1" / "__pycache__"  # as a server leaves it
    cache.mkdir()
    (cache / "model.pyc").touch()
    assert package(tmp_path, "--name", "new", "--force").exit_code == 0
    assert whole_model(tmp_path) == "new"

    theirs = tmp_path / "another_model" / "config.pbtxt"
    theirs.parent.mkdir()
    theirs.touch()
    assert package(tmp_path, "--force").exit_code == 2
    assert theirs.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("event", "count", "survivor"),
    [
        ("shutil.copyfile", 30, "old"),
        ("ctypes.dlsym", 1, "old"),  # about to swap the folders
        ("shutil.rmtree", 1, "new"),
    ],
)
def test_a_kill_leaves_the_old_repository_or_the_new_one(tmp_path, event, count, survivor):
    output, bundle = tmp_path / "out", tiny_bundle()[0].folder
    package(output, "--name", "old")
    child = subprocess.run([sys.executable, "-c", KILLED, bundle, output, event, str(count)])
    assert child.returncode == -signal.SIGKILL
    assert whole_model(output) == survivor
    assert package(output, "--force").exit_code == 0


def test_the_printed_command_listens_on_loopback_unless_asked(tmp_path):
    for host, flags in ("127.0.0.1", []), ("0.0.0.0", ["--host", "0.0.0.0"]):
        command = json.loads(package(tmp_path / host, "--json", *flags).stdout)["serve_command"]
        services = "http", "grpc", "metrics"
        assert {f"--{service}-address={host}" for service in services} < set(command.split())
