import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cli.running import (
    bundle_with_a_wrong_weight,
    copy_of_bundle,
    document,
    refusal,
    reseal,
    run,
    word_bundle,
    word_checkpoint,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import save_checkpoint


def test_a_pass_reports_each_segment(bundle):
    report = document("parity", bundle)
    assert (report["passed"], report["reference"], report["failure"]) == (True, "eager", None)
    assert report["turnovers"] >= 3
    assert {
        len(s[kind]["memory"]) for s in report["segments"] for kind in ("drift", "one_step")
    } == {2}
    lines = run("parity", bundle).stdout.splitlines()
    assert sum(line[:1].isdigit() for line in lines) == len(report["segments"])
    assert f"Parity {report['summary']}" in lines
    assert max(len(line) for line in lines if line[:1].isdigit()) <= 80


def test_the_input_can_be_chosen(bundle, text):
    np.save("ids.npy", np.arange(40).reshape(2, 20))
    np.save("flat.npy", np.arange(40))
    inputs = [], [text], ["--seed", 1], ["--ids", "ids.npy"], ["--ids", "flat.npy"]
    *distinct, flat = (document("parity", bundle, *flags)["reference_nll"] for flags in inputs)
    assert len(set(distinct)) == 4
    assert flat == distinct[-1]
    report = document("parity", bundle, "--turnovers", 6, "--segment-len", 2)
    assert report["turnovers"] >= 6
    assert max(max(segment["lengths"]) for segment in report["segments"]) == 2


def test_it_says_what_it_ran_and_how_much_of_a_text(bundle, text):
    report = document("parity", bundle, text)
    assert [each["files"] for each in (report, *report["others"])] == [
        ["fused.bin"],
        ["body.onnx", "cluster_0.onnx", "weights.bin"],
        ["model.onnx", "weights.bin"],
    ]
    assert (
        report["text_covered"] == report["text_tokens"] == document("score", bundle, text)["tokens"]
    )
    np.save("long.npy", np.arange(5001) % 50)
    report = document("parity", bundle, "--ids", "long.npy")
    assert report["text_covered"] == report["tokens"] < 100
    shown = run("parity", bundle, "--ids", "long.npy").stdout
    assert f"only {report['tokens']} of the text's 5,000 tokens" in shown


@pytest.mark.parametrize(
    ("name", "backend"),
    [("fused.bin", "fused"), ("body.onnx", "onnxruntime"), ("model.onnx", "onnxruntime-whole")],
)
def test_with_no_flag_a_fault_in_any_form_fails(name, backend):
    folder = copy_of_bundle("b")
    if name == "fused.bin":
        shutil.copy(word_bundle(seed=1) / name, folder)
    else:
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"Relu", b"Tanh"))
    reseal(folder)
    report = document("parity", folder, status=1)
    assert (report["backend"], [other["passed"] for other in report["others"]]) == (
        backend,
        [True] * 2,
    )


def test_the_fused_backend_is_checked_when_named_or_alone(bundle, monkeypatch):
    report = document("parity", bundle, "--backend", "fused")
    assert (report["files"], report["tolerance"], report["notes"]) == (["fused.bin"], 1e-4, [])
    for precision, tolerance in ("fp16", 0.016), ("int8", 0.125):
        report = document("parity", bundle, "--memory-precision", precision)
        assert (report["memory_precision"], report["tolerance"]) == (precision, tolerance)
    monkeypatch.setattr("txl_export.parity.check.installed", lambda module: False)
    result = run("parity", bundle)
    assert "fused.bin" in result.stdout
    assert "can't run model.onnx" in result.stderr


def test_it_says_which_reference_it_used_once_the_checkpoint_has_moved():
    shutil.copytree(word_checkpoint(), "here")
    run("export", "here", "-o", "b")
    Path("here").rename("there")
    shown = run("parity", "b").stdout
    assert "passed against the recorded reference" in shown
    assert "give it with --checkpoint" in shown
    assert "one step" not in shown
    assert "--checkpoint" in refusal("parity", "b", "--reference", "eager")
    assert document("parity", "b", "--checkpoint", "there")["reference"] == "eager"
    save_checkpoint(tiny_checkpoint(seed=5), Path("other"))
    assert "doesn't hold the weights" in refusal("parity", "b", "--checkpoint", "other")


@pytest.mark.parametrize("reference", ["eager", "recorded"])
@pytest.mark.parametrize("value", [0.5, np.nan])
def test_a_miss_is_status_1_and_names_the_segment_and_layer(reference, value):
    flags = "parity", bundle_with_a_wrong_weight(value), "--reference", reference
    assert "at segment 0, in layer 1's memory" in run(*flags, status=1).stdout
    failure = document(*flags, "--plot", "miss.svg", status=1)["failure"]
    assert (failure["segment"], failure["layer"]) == (0, 1)
    picture = Path("miss.svg").read_text()
    assert "FAILED" in picture
    assert "first miss" in picture
    assert ("not finite" in picture) == np.isnan(value)


def test_a_failing_step_is_saved_for_polygraphy():
    pytest.importorskip("polygraphy")
    result = run("parity", bundle_with_a_wrong_weight(0.5), "--save-failure", "case", status=1)
    assert "polygraphy run" in result.stderr
    assert Path("case/inputs.json").exists()


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("new/a.svg", b"<?xml")]
)
def test_plots_even_of_errors_that_are_all_zero(bundle, name, start):
    run("parity", bundle, "--backend", "eager", "--plot", name)
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plot a.jpg", ".png, .svg, .pdf"),
        ("--plot text.txt/a.png", "can't write"),
        ("text.txt --ids a.npy", "not both"),
        ("text.txt --reference recorded", "--reference eager"),
        ("/dev/null", "fewer than 2 tokens"),
        ("--turnovers 0", "turnovers is 0"),
        ("--tolerance 0", "positive"),
        ("--backend tensorrt", "--engine"),
        ("--engine nowhere", "nowhere"),
    ],
)
def test_bad_requests(bundle, text, flags, words):
    assert words in refusal("parity", bundle, *flags.split())
