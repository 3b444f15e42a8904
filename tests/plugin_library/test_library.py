"""`txl-export plugin`, and its library in a real builder.

NVIDIA's headers come with its SDK. TXL_TENSORRT_INCLUDE names their folders, joined as in PATH.
"""

import os
import re
import shlex
from pathlib import Path

import pytest

from tests.bundles import scratch_folder, tiny_bundle
from tests.cli.running import refusal, run
from tests.engine.engines import needs_rtx
from tests.plugin_library.hosts import CUDA_HEADERS, HERE, compiled, play, python_calls
from txl_export.errors import InputError, UnavailableError
from txl_export.resources import PLUGIN_SOURCE
from txl_export.tensorrt.manifest import Engine
from txl_export.tensorrt.plugin_library import LIBRARY, compile_plugin_library

MANUAL, EXAMPLE = (
    HERE.parents[1] / name for name in ("docs/jetson.md", "examples/cpp/generate.cc")
)
HEADERS = [*filter(None, os.environ.get("TXL_TENSORRT_INCLUDE", "").split(os.pathsep))]


@pytest.fixture(scope="module", params=HEADERS or [None])
def headers(request):
    if request.param is None:
        pytest.skip("no package index has TensorRT's headers; set TXL_TENSORRT_INCLUDE to an SDK's")
    return request.param


@pytest.fixture(scope="module")
def library(headers):
    return Path(compile_plugin_library(scratch_folder() / LIBRARY, headers)["path"])


def test_the_shell_passes_each_operand_on_after_a_round_of_serializing(headers, library):
    include = "-I", PLUGIN_SOURCE / "include", "-isystem", headers
    compiled("shell.o", *include, "-c", PLUGIN_SOURCE / "plugin.cc")  # free of warnings
    host = compiled("host", *include, f'-DLIBRARY="{library}"', HERE / "host.cc")
    ended = play(host)
    assert (ended.stderr, ended.stdout.splitlines()) == ("", python_calls(84))
    assert "CUDA_ERROR_LAUNCH_FAILED" in play(host, LAUNCH_FAILS="1").stderr


@needs_rtx
def test_the_manuals_commands_build_engines_with_it(headers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bundle").symlink_to(tiny_bundle(precision="fp16")[0].folder)
    elsewhere = {"plugin": ["--include", headers], "build": ["--sm", 86]}
    for line in re.findall(r"^jetson\$ txl-export (.*)$", MANUAL.read_text(), re.MULTILINE):
        name, *arguments = shlex.split(line)
        if name in elsewhere:
            printed = run(name, *arguments, *elsewhere[name]).stdout
    assert "--dynamicPlugins=timed/libtxl_plugin.so" in printed
    for folder, aliased in ("cpp-engine", True), ("timed", False):
        engine = Engine(folder)
        assert (engine.manifest.plugin_layers, engine.manifest.needs_python) == (2, False)
        assert engine.aliased == aliased
        assert engine.plugin_library.read_bytes() == Path(LIBRARY).read_bytes()


def test_the_example_host_compiles(headers):
    compiled("host.o", "-isystem", headers, "-isystem", CUDA_HEADERS, "-c", EXAMPLE)


@needs_rtx
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([__file__], 3, "can't load"),
        (["absent.so"], 2, "no plugin library"),
        ([__file__, "--attention", "native"], 2, "exclude each other"),
    ],
)
def test_build_refuses_what_is_not_the_library(tmp_path, arguments, status, cause):
    building = "build", tiny_bundle()[0].folder, "-o", tmp_path / "engine", "--sm", 86
    assert cause in refusal(*building, "--plugin-library", *arguments, status=status)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("release", "compiler", "failure", "cause"),
    [
        (None, "c++", InputError, "has no NvInferRuntime.h"),
        ((8, 6), "c++", UnavailableError, "TensorRT 8.6's; use 10.3"),
        (
            (10, 3),
            "c++",
            UnavailableError,
            "can't compile the plugin against TensorRT 10.3 .*error",
        ),
        ((10, 3), "absent++", UnavailableError, "no C.. compiler"),
    ],
)
def test_a_failure_is_named_and_keeps_the_old_library(
    tmp_path, monkeypatch, release, compiler, failure, cause
):
    monkeypatch.setenv("CXX", f"{compiler} -fsyntax-only")
    if release:
        (tmp_path / "NvInferRuntime.h").touch()
        (tmp_path / "NvInferVersion.h").write_text(
            "#define NV_TENSORRT_MAJOR {}\n#define NV_TENSORRT_MINOR {}\n".format(*release)
        )
    (tmp_path / LIBRARY).write_text("old")
    with pytest.raises(failure, match=cause):
        compile_plugin_library(tmp_path / LIBRARY, tmp_path)
    assert (tmp_path / LIBRARY).read_text() == "old"
