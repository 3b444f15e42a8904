"""Run by `make install-check` and not by `make test`, because it installs torch again."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from tests.install.wheels import ROOT, build_wheel, output_of, run


@pytest.fixture
def folder():
    """Unlike tmp_path, it isn't kept: it holds a gigabyte or more."""
    with tempfile.TemporaryDirectory(prefix="txl-install-") as name:
        yield Path(name)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs(folder, source):
    requirement = build_wheel(folder) if source == "wheel" else f"git+{ROOT.as_uri()}"
    output_of(sys.executable, "-m", "venv", "venv", cwd=folder)
    programs = folder / "venv" / "bin"
    pins = ROOT / "requirements" / "pins.txt"
    output_of(programs / "pip", "install", "--no-compile", "-c", pins, requirement, cwd=folder)

    result = run(programs / "txl-export", "demo", "--json", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr.lower()
    report = json.loads(result.stdout)
    assert report["parity"]["passed"]
    assert report["parity"]["backend"] == "fused"
    assert report["parity"]["reference"] == "eager"
    assert report["generate"]["text"]
