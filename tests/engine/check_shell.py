"""The C++ plugin's TensorRT shell. No package index has NVIDIA's headers, so this is run by name:

TXL_TENSORRT_INCLUDE=SDK/include pytest tests/engine/check_shell.py

The variable may name several folders, joined as in PATH.
"""

import os
import re
import shlex
from pathlib import Path

import pytest
import triton

from tests.cli.running import run
from tests.engine.hosts import compiled, cpp_plugin
from tests.engine.runtime import programs_in
from tests.engine.test_plugin import case_in
from tests.gpu.attention_cases import WAYS, check
from tests.gpu.models import bundle_of
from txl_export.backends.cuda.attention import Program
from txl_export.tensorrt.manifest import PLUGIN_LIBRARY, Engine

ROOT = Path(__file__).parents[2]
CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"

pytestmark = pytest.mark.parametrize(
    "headers", os.environ["TXL_TENSORRT_INCLUDE"].split(os.pathsep)
)


@pytest.mark.parametrize(
    ("model", "precision"), [("plain", "fp32"), ("xlnet without memory", "fp32")]
)
def test_an_engines_bytes_match_the_formula_after_a_round_of_serializing(headers, model, precision):
    packed, case = case_in(model, precision, 86)
    for multiprocessors in WAYS.values():
        check(case, 86, multiprocessors, Program.unpack(packed), cpp_plugin(packed, headers))


def test_the_manuals_commands_build_engines_with_it(headers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bundle").symlink_to(bundle_of("plain", "fp16").folder)
    elsewhere = {"plugin": ["--include", headers], "build": ["--sm", 86]}
    manual = (ROOT / "docs" / "jetson.md").read_text()
    for line in re.findall(r"^jetson\$ txl-export (.*)$", manual, re.MULTILINE):
        name, *arguments = shlex.split(line)
        if name in elsewhere:
            printed = run(name, *arguments, *elsewhere[name]).stdout
    assert "--dynamicPlugins=timed/libtxl_plugin.so" in printed
    for folder, aliased in ("cpp-engine", True), ("timed", False):
        engine, built = Engine(folder), Engine(folder).manifest
        assert (built.plugin_layers, built.needs_python, built.aliased) == (2, False, aliased)
        assert engine.plugin_library.read_bytes() == Path(PLUGIN_LIBRARY).read_bytes()
        # The Python plugin reads what the library wrote.
        assert set(programs_in(engine.file.read_bytes())) == {case_in("plain", "fp16", 86)[0]}


def test_the_example_host_compiles(headers):
    example = ROOT / "examples" / "cpp" / "generate.cc"
    compiled("host.o", "-isystem", headers, "-isystem", CUDA_HEADERS, "-c", example)
