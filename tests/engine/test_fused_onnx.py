"""Engines of the ONNX files that `fuse` writes."""

import json

import pytest

from benchmarks.kernel_cases import Case
from tests.cli.running import refusal, run
from tests.engine.engines import needs_rtx
from tests.engine.hosts import cpp_plugin
from tests.engine.runtime import programs_in, python_plugin
from tests.fuse.forks import export_fork
from tests.gpu.attention_cases import check
from tests.gpu.models import cases
from txl_export import fuse_model
from txl_export.backends.cuda.attention import Program
from txl_export.tensorrt.fused_onnx import FusedOnnx
from txl_export.tensorrt.manifest import Engine, Shapes

pytestmark = needs_rtx
STYLES = {
    "grouped": {"key_heads": 1, "memory": True},
    "half": {"half": True},
    "static": {"static": True},
}


def fused_fork(folder, **style):
    _, original, sample = export_fork(folder, **style)
    assert fuse_model(original, sample, folder / "fused.onnx").fused
    return original, folder / "fused.onnx"


@pytest.mark.parametrize("style", cases(["grouped"], STYLES))
def test_its_operator_becomes_the_plugin_whose_kernels_match_the_formula(tmp_path, style):
    _, path = fused_fork(tmp_path, **STYLES[style])
    command = "build", path, "-o", tmp_path / "engine", "--sm", 86, "--max-length", 20_000, "--json"
    document, engine = json.loads(run(*command).stdout), Engine(tmp_path / "engine")
    (spec,) = set(FusedOnnx(path).operators.values())
    assert (document["attention"], document["verified"]) == ("plugin", False)
    assert document["plugin_layers"] == len(FusedOnnx(path).operators) > 0
    assert style == "static" or engine.manifest.profiles == [Shapes(1, 8, 9, 20_000, 1)]
    (packed,) = set(programs_in(engine.file.read_bytes()))
    for plugin in python_plugin, cpp_plugin:
        case = Case(spec, 20, [60, 31], earlier=40, distances=60)
        check(case, 86, 100, Program.unpack(packed), plugin(packed))


def test_what_cannot_be_built_is_refused(tmp_path):
    original, path = fused_fork(tmp_path)
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:999])
    for arguments, cause in [
        ([original], "has no fused attention"),
        ([tmp_path / "cut.onnx"], "can't be read as an ONNX model"),
        ([tmp_path / "absent.onnx"], "can't be read as an ONNX model"),
        ([path, "--attention", "native"], "a fused ONNX file and --attention native exclude"),
        ([path, "--min-length", 99], "min_length is 99, over max_length of 36"),
    ]:
        assert cause in refusal("build", *arguments, "-o", tmp_path / "engine", "--sm", 86)
    assert not (tmp_path / "engine").exists()
