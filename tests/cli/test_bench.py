"""What bench reports. How fast anything is, no test asks."""

import csv
import itertools
from pathlib import Path

import pytest

from tests.cli.running import bundle_with_a_wrong_weight, document, refusal, run

QUICK = ("--steps", 2, "--no-cold-start")


def test_the_default_run(bundle):
    Path("random.py").write_text("raise SystemExit('a file of the current folder was imported')")
    report = document("bench", bundle, "--steps", 5)
    assert [(row["batch"], row["segment_len"]) for row in report["results"]] == [(1, 6), (1, 1)]
    for row in report["results"]:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert row["speedup"] == row["eager_p50_ms"] / row["p50_ms"]
        assert row["tokens_per_second"] == pytest.approx(1e3 * row["segment_len"] / row["mean_ms"])
        assert 0 < row["ready_ms"] <= row["first_token_ms"]
        assert row["peak_memory_bytes"] > row["state_bytes"] > 0
        assert row["parity"] == "passed"
    assert {"numpy", "torch", "txl-export"} <= set(report["machine"]["versions"])


def test_the_table_says_shared_settings_once_and_fits_a_terminal(bundle):
    lines = run("bench", bundle, *QUICK).stdout.splitlines()
    assert lines[0] == "Timed onnxruntime, fp32, memory 10, batch 1"
    assert lines[2].split() == [
        "segment",
        "p50",
        "p90",
        "p99",
        "tokens/s",
        "eager",
        "p50",
        "speed-up",
        "parity",
    ]
    assert max(map(len, lines[:-1])) <= 80


def test_a_sweep_in_every_format(bundle):
    backends = ["onnxruntime", "onnxruntime-whole"]
    sweep = (
        "--backend",
        ",".join(backends),
        "--mem-len",
        "10,20",
        "--batch",
        "1,2,3",
        "--segment-len",
        4,
    )
    outputs = "--csv", "a.csv", "--markdown", "a.md", "--plot", "a.svg"
    rows = document("bench", bundle, *QUICK, *sweep, *outputs)["results"]
    settings = [(row["mem_len"], row["backend"], row["batch"]) for row in rows]
    assert settings == list(itertools.product([10, 20], backends, [1, 2, 3]))
    with Path("a.csv").open(newline="") as file:
        assert [float(r["p50_ms"]) for r in csv.DictReader(file)] == [r["p50_ms"] for r in rows]
    markdown = Path("a.md").read_text()
    assert markdown.count("x | passed |") == len(rows)
    assert "Milliseconds for each step" in markdown
    picture = Path("a.svg").read_text()
    assert all(
        words in picture for words in ("memory length 20", "onnxruntime-whole fp32", "eager")
    )


def test_precisions_sampling_and_no_baseline(bundle):
    flags = "--precision", "fp32,int8", "--task", "sample", "--no-eager", "--segment-len", 1
    report = document("bench", bundle, *QUICK, *flags, "--plot", "a.svg")
    assert report["task"] == "sample"
    assert [(r["precision"], r["speedup"]) for r in report["results"]] == [
        ("fp32", None),
        ("int8", None),
    ]
    assert "onnxruntime int8" in Path("a.svg").read_text()
    assert "eager" not in Path("a.svg").read_text()


def test_a_speed_up_of_a_wrong_model_is_marked_everywhere():
    outputs = "--csv", "a.csv", "--markdown", "a.md", "--plot", "a.svg"
    result = run("bench", bundle_with_a_wrong_weight(0.5), *QUICK, *outputs, status=1)
    assert "layer 1's memory" in result.stderr
    assert "FAILED" in result.stdout
    assert all("FAILED" in Path(name).read_text() for name in outputs[1::2])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backend onnxruntime,onnx", "no backend 'onnx'"),
        ("--batch 1,0", "--batch is 0"),
        ("--segment-len 1,9", "--max-segment-len 9"),
        ("--mem-len 10,0", "same_length"),
        ("--steps 0", "steps is 0"),
        ("--plot a.gif", ".png"),
        ("--csv .", "is a folder"),
        ("--markdown text.txt/a.md", "can't write"),
        ("--csv a --markdown a", "given to --csv too"),
    ],
)
def test_bad_requests_are_refused_before_any_timing(bundle, text, flags, words, monkeypatch):
    monkeypatch.setattr("txl_export.bench.sweep.time_backends", None)
    assert words in refusal("bench", bundle, *flags.split())
    assert list(Path().iterdir()) == [Path(text)]
