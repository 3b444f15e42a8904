"""What bench reports. How fast anything is, no test asks."""

import csv
import itertools
import json
from pathlib import Path

import pytest

from tests.bundles import tiny_bundle
from tests.cli.running import bundle_with_a_wrong_weight, document, refusal, run, word_checkpoint
from tests.tiny import AGENT, XLNET
from txl_export.tasks import timing

QUICK = ("--steps", 2, "--no-cold-start")
ONE_ROW = (*QUICK, "--no-eager", "--backend", "onnxruntime", "--segment-len", 4)


def test_the_default_run(bundle):
    Path("random.py").write_text("raise SystemExit('a file of the current folder was imported')")
    report = document("bench", bundle, "--steps", 5)
    assert [(r["backend"], r["batch"], r["segment_len"]) for r in report["results"]] == list(
        itertools.product(["onnxruntime", "fused"], [1], [6, 1])
    )
    for row in report["results"]:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert row["speedup"] == row["eager_p50_ms"] / row["p50_ms"]
        assert row["tokens_per_second"] == pytest.approx(1e3 * row["segment_len"] / row["mean_ms"])
        assert 0 < row["ready_ms"] <= row["first_token_ms"]
        assert row["peak_memory_bytes"] > row["state_bytes"] > 0
        assert row["parity"] == "passed"
    assert {"numpy", "torch", "txl-export"} <= set(report["machine"]["versions"])


def test_the_table_says_shared_settings_once_and_fits_a_terminal(bundle):
    lines = run("bench", bundle, *QUICK, "--backend", "onnxruntime").stdout.splitlines()
    assert lines[0] == "Timed task score, onnxruntime, fp32, memory 10, threads 1, batch 1"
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
    flags = "--precision", "fp32,int8", "--task", "sample"
    report = document("bench", bundle, *ONE_ROW, *flags, "--plot", "a.svg", "--markdown", "a.md")
    assert report["task"] == "sample"
    assert all("task sample" in Path(name).read_text().lower() for name in ("a.svg", "a.md"))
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


def test_memory_precisions_apply_to_the_fused_backend_alone(bundle):
    flags = "--memory-precision", "fp32,bf16,int8", "--no-eager", "--segment-len", 4
    rows = document("bench", bundle, *QUICK, *flags)["results"]
    found = [(row["backend"], row["memory_precision"]) for row in rows]
    assert found == [
        ("onnxruntime", None),
        *(("fused", name) for name in ("fp32", "bf16", "int8")),
    ]
    assert rows[1]["state_bytes"] > rows[2]["state_bytes"] > rows[3]["state_bytes"]


@pytest.mark.parametrize("model", [AGENT, XLNET], ids=["agent", "xlnet"])
def test_models_with_no_vocabulary_head(model, text):
    folder = tiny_bundle(output_kind="hidden", **model)[0].folder
    rows = document("bench", folder, "--steps", 2, "--segment-len", 1, "--no-eager")["results"]
    assert [row["parity"] for row in rows if row["first_token_ms"]] == ["passed"] * 2
    assert "nothing to sample" in refusal("bench", folder, "--task", "sample")


def test_threads_perplexity_and_a_budget(bundle, text):
    flags = "bench", bundle, *ONE_ROW, "--threads", "1,2", "--text", text
    report, scored = document(*flags, "--budget", 1e6), document("score", bundle, text)
    rows = report["results"]
    assert [(row["threads"], row["device"]) for row in rows] == [
        (1, "CPU, 1 thread"),
        (2, "CPU, 2 threads"),
    ]
    assert [row["perplexity"] for row in rows] == [pytest.approx(scored["perplexity"], 1e-4)] * 2
    assert report["text_tokens"] == scored["tokens"]
    assert [row for row in rows if row["best"]] == [max(rows, key=lambda r: r["tokens_per_second"])]
    assert "No row's p99 fits" in run(*flags, "--budget", 1e-9, status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_fails_only_what_has_slowed(bundle, encoding):
    flags = "bench", bundle, *ONE_ROW, "--steps", 1, "--baseline", "before.json"
    before = document(*flags[:-2])
    (row,) = before["results"]
    del row["threads"], row["memory_precision"]  # as the first release wrote it

    def compared(p50_ms, *more, status):
        row["p50_ms"] = p50_ms
        Path("before.json").write_text(json.dumps(before), encoding, newline="\r\n")
        return run(*flags, *more, status=status)

    assert "0 got worse by more than the noise" in compared(1e6, status=0).stdout
    assert "Slower than the baseline" in compared(1e-6, status=1).stderr
    assert "No row of before.json" in compared(1e6, "--batch", 2, status=2).stderr
    assert "the same --task" in compared(1e6, "--task", "sample", status=2).stderr
    assert "not a report" in compared(None, status=2).stderr


def test_a_baseline_holds_perplexity_too(bundle, text):
    flags = "bench", bundle, *ONE_ROW, "--steps", 1
    before = document(*flags, "--text", text)
    (row,) = before["results"]

    def compared(ratio, *more, status):
        changed = row | {"p50_ms": 1e6, "perplexity": row["perplexity"] * ratio}
        Path("before.json").write_text(json.dumps(before | {"results": [changed]}))
        return run(*flags, "--baseline", "before.json", *more, status=status).stderr

    compared(1, "--text", text, status=0)
    assert "Perplexity rose" in compared(0.99, "--text", text, status=1)
    assert "give the --text" in compared(1, status=2)
    Path("other.txt").write_text(Path(text).read_text().replace("w1 ", "w2 "))
    assert "give the --text" in compared(1, "--text", "other.txt", status=2)


def test_eager_is_timed_on_a_bundle_whose_memory_has_its_form():
    run("export", word_checkpoint(), "-o", "b", "--memory", "hidden")
    (row,) = document("bench", "b", *ONE_ROW, "--backend", "eager")["results"]
    assert row["parity"] == "passed"


def test_what_fails_loses_no_rows(bundle, monkeypatch):
    honest = timing.recurrent_loop

    def fails_at_two(backend, batch, **options):
        if batch == 2:
            raise RuntimeError("no room")
        return honest(backend, batch=batch, **options)

    monkeypatch.setattr(timing, "recurrent_loop", fails_at_two)
    flags = "--backend", "onnxruntime,tensorrt", "--batch", "1,2,3", "--csv", "a.csv", "--json"
    result = run("bench", bundle, *ONE_ROW, *flags, status=1)
    report = json.loads(result.stdout)
    assert [row["batch"] for row in report["results"]] == [1, 3]
    assert len(Path("a.csv").read_text().splitlines()) == 3
    assert len(report["untimed"]) == 2
    assert "batch 2, segment 4: RuntimeError: no room" in result.stderr
    assert "--engine" in refusal("bench", bundle, "--backend", "tensorrt")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backend onnxruntime,onnx", "backend is 'onnx'"),
        ("--batch 1,0", "--batch is 0"),
        ("--segment-len 1,9", "--max-segment-len 9"),
        ("--mem-len 10,0", "same_length"),
        ("--threads 1,0", "--threads is 0"),
        ("--budget nan", "positive"),
        ("--baseline a.csv", "--json"),
        ("--baseline text.txt", "not valid JSON"),
        ("--text /dev/null", "fewer than 2 tokens"),
        ("--text text.txt --csv text.txt", "an input"),
        ("--backend onnxruntime --memory-precision int8", "--backend fused"),
        ("--steps 0", "steps is 0"),
        ("--plot a.gif", ".png"),
        ("--csv .", "is a folder"),
        ("--markdown text.txt/a.md", "can't write"),
        ("--csv a --markdown a", "given to --csv too"),
    ],
)
def test_bad_requests_are_refused_before_any_timing(bundle, text, flags, words, monkeypatch):
    monkeypatch.setattr("txl_export.tasks.timing.recurrent_loop", None)
    assert words in refusal("bench", bundle, *flags.split())
    assert list(Path().iterdir()) == [Path(text)]


def test_unknown_words_and_a_text_cut_short_get_notes(bundle, monkeypatch):
    monkeypatch.setattr("txl_export.parity.scenario.MAX_TOKENS", 40)
    Path("raw.txt").write_text("the cat, " + "the cat.\n" * 20)
    notes = run("bench", bundle, *ONE_ROW, "--text", "raw.txt").stderr
    assert "1 word is not in the vocabulary" in notes
    assert "Only the first 40 tokens" in notes
    assert document("bench", bundle, *ONE_ROW, "--text", "raw.txt")["unknown"] == 1
    assert document("parity", bundle, "raw.txt", "--backend", "fused")["unknown"] == 1
