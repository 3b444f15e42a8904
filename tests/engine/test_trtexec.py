"""The printed `trtexec` command, run by a real shell with a stand-in for the program."""

import json
import os
import subprocess
import sys

import pytest

from tests.engine.engines import built, copy_of, needs_rtx
from txl_export.tensorrt.trtexec import trtexec_command, why_no_trtexec

pytestmark = needs_rtx

_TRTEXEC = f"""#!{sys.executable}
import json, pathlib, sys
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
files = dict(pair.split(":") for pair in flags["--loadInputs"].split(","))
print(json.dumps([flags, {{name: list(pathlib.Path(f).read_bytes()) for name, f in files.items()}}]))
"""


def test_it_gives_every_input_a_shape_and_every_counter_a_value(tmp_path):
    folder = tmp_path / "it's $HOME"
    engine = copy_of(built()[1].engine, folder, library="tensorrt", library_version="10.3.0")
    (tmp_path / "trtexec").write_text(_TRTEXEC)
    (tmp_path / "trtexec").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    printed = subprocess.check_output(trtexec_command(engine), shell=True, env=environment)
    flags, loaded = json.loads(printed)
    assert (flags["--loadEngine"], flags["--useProfile"]) == (str(folder / "model.engine"), "1")
    shapes = dict(pair.split(":") for pair in flags["--shapes"].split(","))
    for spec in engine.inputs:
        shape = shapes.get(spec.name, shapes["mem_*"])
        assert tuple(map(int, shape.split("x"))) == spec.sized(1)
    values = {name: int.from_bytes(data, "little") for name, data in loaded.items()}
    assert values == {"tokens": 1, "lengths": 1, "targets": 1, "seen": 2**20}
    assert set(map(len, loaded.values())) == {8}


@pytest.mark.parametrize(
    ("version", "changes", "remedy"),
    [
        ("10.16.1", {}, "--plugin-library"),
        ("10.3.0", {"needs_python": False}, "--no-in-place"),
        ("10.3.0", {"needs_python": False, "aliased": False}, None),
        ("10.15.1", {"needs_python": False}, None),
    ],
)
def test_no_command_is_printed_that_could_not_run(tmp_path, version, changes, remedy):
    original = built("plugin")[1].engine
    engine = copy_of(original, tmp_path, library="tensorrt", library_version=version, **changes)
    assert (trtexec_command(engine) is None) == (remedy is not None)
    assert remedy is None or remedy in why_no_trtexec(engine)
