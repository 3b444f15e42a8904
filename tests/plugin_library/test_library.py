"""`txl-export plugin`, and its library in a real builder.

NVIDIA's headers come with its SDK. TXL_TENSORRT_INCLUDE names their folders, joined as in PATH.
"""

import os
from pathlib import Path

import pytest

from tests.bundles import scratch_folder
from tests.plugin_library.hosts import HERE, compiled, play, python_calls
from txl_export.errors import InputError, UnavailableError
from txl_export.machine.plugin_library import LIBRARY, compile_plugin_library
from txl_export.resources import PLUGIN_SOURCE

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
