"""The command, its refusals, and `parity` and `bench` on two models."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from tests.bundles import scratch_folder
from tests.cli.running import document, refusal, run
from tests.fuse.forks import export_fork
from txl_export.fuse import pipeline

FUSE = "fuse", "model.onnx", "--inputs", "sample.npz", "-o", "out.onnx"
BOTH = "model.onnx", "out.onnx", "--inputs", "sample.npz"


@pytest.fixture(scope="module")
def exported():
    return export_fork(scratch_folder())[1].parent


@pytest.fixture(autouse=True)
def work_beside_a_copy(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(exported, tmp_path / "work"))


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_it_fuses_and_the_two_models_can_be_compared():
    report = document(*FUSE)
    assert (report["fused"], report["skipped"]) == (1, [])
    assert {check["shapes"]["x"][1] for check in report["checks"]} == {9, 21}
    measured = document("bench", *BOTH, "--steps", 2)
    assert measured["error"] < 1e-5
    assert all(0 < r["loaded_memory_bytes"] <= r["peak_memory_bytes"] for r in measured["results"])
    assert "for a bundle" in refusal("bench", *BOTH, "--batch", 2)
    assert "--inputs" in refusal("parity", *BOTH[:2])
    export_fork(Path(), mask="both")
    assert "DIFFER" in run("parity", *BOTH, status=1).stdout


def compute_in_fp16():
    model = OnnxModel(convert_float_to_float16(onnx.load("model.onnx"), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, "model.onnx")


def store_in_fp16():
    model = onnx.load("model.onnx")
    for weight in model.graph.initializer:
        name, array = weight.name, onnx.numpy_helper.to_array(weight)
        weight.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), f"{name}.half"))
        widen = onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT)
        model.graph.node.insert(0, widen)
    onnx.save(model, "model.onnx")


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (lambda: export_fork(Path(), half=True), 1e-2),
        (compute_in_fp16, 1e-2),
        (store_in_fp16, 1e-4),
    ],
)
def test_the_limit_follows_the_models_arithmetic(convert, tolerance):
    convert()
    assert {check["tolerance"] for check in document(*FUSE)["checks"]} == {tolerance}
    assert document("parity", *BOTH)["tolerance"] == tolerance


def test_with_nothing_to_fuse_it_writes_nothing():
    export_fork(Path(), shift="none")
    result = run(*FUSE, status=1)
    assert "no shift" in result.stdout
    assert "Nothing was written" in result.stderr
    assert not Path("out.onnx").exists()


def test_a_result_that_differs_never_replaces_a_file():
    Path("out.onnx").write_text("earlier")
    before = contents()
    assert "nothing was written" in refusal(*FUSE, "--tolerance", 1e-12, status=1)
    assert contents() == before


def test_large_weights_go_beside_the_graph_and_never_over_the_inputs(monkeypatch):
    monkeypatch.setattr(pipeline, "_LARGEST_SINGLE_FILE", 0)
    onnx.save(
        onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="a.onnx.data"
    )
    assert "which is an input" in refusal(*FUSE[:-1], "a.onnx")
    run(*FUSE)
    Path("a.onnx.data").unlink()
    assert "can't load" in refusal(*FUSE[:-1], "other.onnx")
    assert Path("out.onnx.data").exists()
    assert document("parity", "out.onnx", *BOTH[1:])["passed"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda x: np.savez("sample.npz", inputs=x["x"], lengths=x["lengths"]),
            "takes ['x', 'lengths']",
        ),
        (lambda x: np.savez("sample.npz", **x | {"x": x["x"][..., :5]}), "x has shape [2, 9, 5]"),
        (lambda x: np.savez("sample.npz", **x | {"lengths": x["lengths"] + 0.5}), "give int64"),
        (lambda x: np.savez("sample.npz", **x | {"lengths": np.arange(3)}), "fails on the sample"),
        (lambda x: Path("sample.npz").write_text("x"), "not an intact .npz"),
        (
            lambda x: Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:5000]),
            "truncated",
        ),
        (lambda x: Path("model.onnx").write_bytes(b""), "not an ONNX model"),
        (lambda x: Path("model.onnx").unlink(), "can't read"),
        (lambda x: Path("out.onnx").symlink_to("model.onnx"), "which is an input"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(change, words):
    change(dict(np.load("sample.npz")))
    before = contents()
    assert words in refusal(*FUSE)
    assert contents() == before


def test_a_sample_may_have_numpys_default_types():
    sample = np.load("sample.npz")
    np.savez(
        "sample.npz", x=sample["x"].astype(np.float64), lengths=sample["lengths"].astype(np.int32)
    )
    assert document(*FUSE)["fused"] == 1
