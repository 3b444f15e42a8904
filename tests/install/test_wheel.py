"""What a wheel holds, with and without a compiler."""

import os
import subprocess
import sys
import zipfile

from tests.install.wheels import ROOT, build_wheel

LIBRARY = "txl_export/backends/cpu/libtxl.so"


def test_it_carries_the_library_and_what_c_programs_need(tmp_path):
    wheel = build_wheel(tmp_path)
    names = zipfile.ZipFile(wheel).namelist()
    assert names.count(LIBRARY) == 1
    assert "txl_export/backends/cpu/txl.h" in names
    plugin = [
        path
        for path in (ROOT / "txl_export/tensorrt/cpp").rglob("*")
        if path.suffix in (".h", ".cc")
    ]
    assert {path.relative_to(ROOT).as_posix() for path in plugin} < set(names)
    assert not wheel.name.endswith("-any.whl")


def test_it_still_builds_where_the_compiler_fails(tmp_path):
    (tmp_path / "ziglang.py").write_text("raise SystemExit('no compiler here')")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "wasn't built: no compiler here" in ended.stderr
    (wheel,) = tmp_path.glob("*-any.whl")
    assert LIBRARY not in zipfile.ZipFile(wheel).namelist()
