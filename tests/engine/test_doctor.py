"""`doctor`, on this machine and on made-up ones."""

import json
from types import SimpleNamespace

import pytest

from tests.bundles import tiny_bundle
from tests.cli.running import run
from tests.engine.engines import needs_rtx
from txl_export import diagnose, load
from txl_export.optional import PackageError
from txl_export.tensorrt import libraries
from txl_export.tensorrt.target import builder_installed
from txl_export.workflows import doctor

EVERYTHING = {"torch", "onnx", "onnx_ir", "onnxruntime", "tensorrt", "polygraphy"}
EVERYTHING |= {"triton"}


def test_it_tells_the_truth_about_this_machine():
    document = json.loads(run("doctor", "--json").stdout)
    works = {capability["name"]: capability["works"] for capability in document["capabilities"]}
    details = {capability["name"]: capability["detail"] for capability in document["capabilities"]}
    assert details["backend fused"] == f"on {load(tiny_bundle()[0]).backend.instruction_set}"
    assert document["gpu"] is None
    assert document["packages"]["numpy"]
    assert works.pop("build, native attention") == builder_installed()
    del works["build, plugin attention"]
    assert {name for name in works if works[name]} == {
        "export",
        "backend fused",
        "backend onnxruntime",
        "backend eager",
    }


@pytest.fixture
def gaps(monkeypatch):
    """The remedy for each thing that doesn't work, on a machine whose libraries all load."""

    def on(modules=EVERYTHING, sm=86, packages=(), cuda=(13, 0)):
        gpu = SimpleNamespace(name="A GPU", sm=sm, cuda_version=cuda)
        monkeypatch.setattr(doctor, "require_gpu", lambda: gpu)
        monkeypatch.setattr(doctor, "installed", lambda module: module in modules)
        monkeypatch.setattr(
            doctor, "installed_libraries", lambda: modules & {"tensorrt", "tensorrt_rtx"}
        )
        monkeypatch.setattr(doctor, "_version", lambda name: "1" if name in packages else None)
        monkeypatch.setattr(doctor, "probe", lambda *_: lambda: None)
        return {c.name: c.remedy for c in diagnose().capabilities if not c.works}

    return on


def test_each_gap_comes_with_its_command(gaps):
    assert gaps() == {}
    kernel = "build, plugin attention", "backend fused-cuda"
    assert gaps(EVERYTHING - {"triton"}) == dict.fromkeys(kernel, "pip install triton")
    assert gaps(sm=70) == dict.fromkeys(kernel, "txl-export build --attention native")
    assert "pip uninstall" in gaps(packages=["onnxruntime", "onnxruntime-gpu"])["export"]


def test_the_text_report_has_the_gpu_and_the_remedies(gaps):
    gaps({"onnxruntime"})
    text = run("doctor").stdout
    assert "A GPU, SM 86, driver for CUDA 13.0" in text
    assert "no: torch is not installed; pip install torch onnx onnx-ir" in text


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
        ("import time; time.sleep(60)", "it gave no answer in 1 seconds (no message)"),
    ],
)
def test_a_library_that_dies_while_it_loads_is_a_gap(monkeypatch, code, problem):
    monkeypatch.setattr(doctor, "_SECONDS", 1 if "sleep" in code else 120)
    assert doctor.probe("reinstall", exec, code)() == doctor.Gap(problem, "reinstall")


def test_a_chip_that_rtx_lacks_needs_tensorrt_for_its_driver(gaps, monkeypatch):
    only_rtx = EVERYTHING - {"tensorrt"} | {"tensorrt_rtx"}
    assert gaps(only_rtx, sm=89) == {}
    assert gaps(only_rtx, sm=90)["backend tensorrt"] == "pip install 'tensorrt<11'"
    assert (
        gaps(only_rtx, sm=90, cuda=(12, 4))["backend tensorrt"] == "pip install 'tensorrt-cu12<11'"
    )
    monkeypatch.setattr(libraries, "is_jetson", lambda: True)
    assert "apt install" in gaps(only_rtx, sm=87, cuda=(12, 6))["build, native attention"]


@pytest.mark.parametrize(
    ("machine", "extra"),
    [
        ((89, False, False), "rtx"),
        ((86, True, False), "rtx-cu12"),
        ((100, False, False), "tensorrt"),
        ((90, True, False), "tensorrt-cu12"),
        ((87, True, True), "jetson"),
    ],
)
def test_each_machine_has_its_extra(machine, extra):
    assert libraries.extra_for(*machine) == extra


@needs_rtx
def test_a_builder_that_imports_but_cannot_work_is_a_gap():
    assert doctor.probe("mend", doctor.try_builder, "tensorrt_rtx", False)() is None
    assert doctor.probe("mend", doctor.try_builder, "tensorrt_rtx", True)().remedy == "mend"


def test_a_fused_library_that_does_not_load_is_a_gap(monkeypatch):
    monkeypatch.setenv("TXL_LIBRARY", __file__)
    assert "can't be loaded" in doctor.probe("compile", doctor.fused_library)().problem
