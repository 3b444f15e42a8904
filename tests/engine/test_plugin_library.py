"""`txl-export plugin`, as far as it goes without TensorRT's headers."""

import pytest

from tests.cli.running import refusal
from tests.engine.engines import needs_rtx
from tests.gpu.models import bundle_of
from txl_export import InputError, UnavailableError
from txl_export.tensorrt.manifest import PLUGIN_LIBRARY as LIBRARY
from txl_export.tensorrt.plugin import compile_plugin_library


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
    building = "build", bundle_of().folder, "-o", tmp_path / "engine", "--sm", 86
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
