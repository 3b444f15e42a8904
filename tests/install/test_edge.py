"""A moved bundle in a virtual environment that has only what requirements/edge.txt lists."""

import json
import shutil

import pytest

from tests.bundles import demo_bundle, scratch_folder
from tests.install.prerequisites import missing
from tests.install.wheels import ROOT, build_wheel, output_of, run
from txl_export import Sampler, load

EDGE = ROOT / ".venv-edge" / "bin"
COMMAND = EDGE / "txl-export"
TEXT = "Prince Andrew looked at the stranger, and said nothing.\n" * 8


@pytest.fixture(scope="module")
def device():
    if not (EDGE.parent / ".installed").exists():
        missing("the slim install is not set up; run: make edge")
    folder = scratch_folder()
    options = ["--no-deps", "--no-index", "--force-reinstall"]
    output_of(EDGE / "python", "-m", "pip", "install", *options, build_wheel(folder), cwd=folder)
    shutil.copytree(demo_bundle().folder, folder / "moved")
    (folder / "text.txt").write_text(TEXT)
    return folder


def report(device, *arguments):
    result = run(COMMAND, *arguments, "--json", cwd=device)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_environment_is_slim_and_has_its_own_copy(device):
    listed = json.loads(
        output_of(EDGE / "python", "-m", "pip", "list", "--format=json", cwd=device)
    )
    names = {package["name"].replace("_", "-") for package in listed} - {"pip", "setuptools"}
    assert names == {"click", "ml-dtypes", "numpy", "txl-export", "webencodings"}
    program = (
        "import importlib.util as u; print(u.find_spec('torch'), u.find_spec('txl_export').origin)"
    )
    assert output_of(EDGE / "python", "-c", program, cwd=device).startswith(f"None {EDGE.parent}")


def test_parity_says_that_it_used_the_recorded_reference(device):
    document = report(device, "parity", "moved")
    assert (document["passed"], document["reference"]) == (True, "recorded")
    assert "passed against the recorded reference" in output_of(
        COMMAND, "parity", "moved", cwd=device
    )


def test_score_and_generate_match_the_full_install(device):
    model = load(demo_bundle())
    nll = report(device, "score", "moved", "text.txt")["nll"]
    assert nll == pytest.approx(model.score(TEXT).nll, abs=1e-5)
    text = output_of(COMMAND, "generate", "moved", "--prompt", TEXT, "--seed", 1, cwd=device)
    assert text == "".join(model.generate(TEXT, 200, Sampler(seed=1))) + "\n"


def test_three_files_are_enough_to_score(device):
    (device / "three").mkdir()
    for name in ("manifest.json", "fused.bin", "vocab.json"):
        shutil.copy(device / "moved" / name, device / "three")
    assert report(device, "score", "three", "text.txt")["backend"] == "fused"


def test_bench_times_the_runtime(device):
    assert "fused" in output_of(COMMAND, "bench", "moved", cwd=device)


def test_inspect_doctor_and_package_work(device):
    assert (
        report(device, "inspect", "moved")["parameters"] == demo_bundle().describe()["parameters"]
    )
    assert "torch" in output_of(COMMAND, "doctor", cwd=device)
    assert report(device, "package", "moved", "-o", "repository")["form"] == "python"


@pytest.mark.parametrize(
    "arguments",
    [
        "export demo -o out",
        "demo",
        "inspect demo",
        "parity moved --backend fused --reference eager",
        "score moved text.txt --backend eager",
        "score moved text.txt --backend onnxruntime",
        "build moved -o out",
    ],
)
def test_a_command_that_needs_more_says_what(device, arguments):
    result = run(COMMAND, *arguments.split(), cwd=device)
    assert result.returncode == 3, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert "install" in line
    assert not (device / "out").exists()
