"""`doctor`, on this machine and on made-up ones."""

import json
from types import SimpleNamespace

import pytest

from tests.cli.running import run
from txl_export import diagnose
from txl_export.engine import builder_installed
from txl_export.machine import doctor
from txl_export.optional import PackageError

EVERYTHING = {"torch", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "tensorrt", "polygraphy"}
EVERYTHING |= {"triton"}


def test_it_tells_the_truth_about_this_machine():
    document = json.loads(run("doctor", "--json").stdout)
    works = {capability["name"]: capability["works"] for capability in document["capabilities"]}
    assert document["gpu"] is None
    assert document["packages"]["numpy"]
    assert works.pop("build, native attention") == builder_installed()
    del works["build, plugin attention"]
    assert {name for name in works if works[name]} == {
        "export",
        "backend onnxruntime",
        "backend eager",
    }


@pytest.fixture
def gaps(monkeypatch):
    """The remedy for each thing that doesn't work, on a machine whose libraries all load."""

    def on(modules=EVERYTHING, sm=86, packages=()):
        gpu = SimpleNamespace(name="A GPU", sm=sm, cuda_version="13.0")
        monkeypatch.setattr(doctor, "require_gpu", lambda: gpu)
        monkeypatch.setattr(doctor, "installed", lambda module: module in modules)
        monkeypatch.setattr(doctor, "installed_libraries", lambda: modules & {"tensorrt"})
        monkeypatch.setattr(doctor, "_version", lambda name: "1" if name in packages else None)
        monkeypatch.setattr(doctor, "_probe", lambda *_: lambda: None)
        return {c.name: c.remedy for c in diagnose().capabilities if not c.works}

    return on


def test_each_gap_comes_with_its_command(gaps):
    assert gaps() == {}
    assert gaps(EVERYTHING - {"triton"}) == {"build, plugin attention": "pip install triton"}
    assert gaps(sm=75) == {"build, plugin attention": "txl-export build --attention native"}
    assert gaps(EVERYTHING - {"tensorrt"})["backend tensorrt"] == "pip install tensorrt"
    assert "pip uninstall" in gaps(packages=["onnxruntime", "onnxruntime-gpu"])["export"]


def test_the_text_report_has_the_gpu_and_the_remedies(gaps):
    gaps({"onnxruntime"})
    text = run("doctor").stdout
    assert "A GPU, SM 86, driver for CUDA 13.0" in text
    assert "no: torch is not installed; pip install torch onnx onnx-ir onnxscript" in text


def test_a_driver_without_its_bindings_is_not_called_a_missing_gpu(gaps, monkeypatch):
    def no_bindings():
        raise PackageError("running on a GPU needs cuda", "pip install cuda-bindings")

    gaps()
    monkeypatch.setattr(doctor, "require_gpu", no_bindings)
    monkeypatch.setattr(doctor.shutil, "which", lambda program: program)
    remedies = {c.name: c.remedy for c in diagnose().capabilities if not c.works}
    assert remedies["backend tensorrt"] == "pip install cuda-bindings"
    assert not {"backend eager-cuda", "backend onnxruntime-cuda"} & set(remedies)


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("import os; os._exit(7)", "it ended with status 7 (no message)"),
        ("raise ImportError('no cuDNN')", "it ended with status 1 (ImportError: no cuDNN)"),
        ("import time; time.sleep(60)", "it gave no answer in 5 seconds (no message)"),
    ],
)
def test_a_library_that_dies_while_it_loads_is_a_gap(monkeypatch, code, problem):
    monkeypatch.setattr(doctor, "_PROBE_SECONDS", 5 if "sleep" in code else 120)
    assert doctor._probe("reinstall", exec, code)() == doctor.Gap(problem, "reinstall")
