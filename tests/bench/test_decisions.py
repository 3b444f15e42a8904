"""What bench concludes from timings that the test makes up."""

import re

import pytest

from txl_export import BenchReport, plot_bench
from txl_export.bench.report import FIGURES, describe


def row(ms, precision="fp32", mem_len=64, batch=1, parity="passed", eager=None, **more):
    settings = {"backend": "b", "precision": precision, "mem_len": mem_len, "batch": batch}
    times = {"p50_ms": ms, "p99_ms": 1.1 * ms, "tokens_per_second": batch / ms, "spread": 0}
    times |= {"eager_p50_ms": eager, "eager_p99_ms": eager, "on_gpu": False}
    return dict.fromkeys(FIGURES) | settings | times | {"parity": parity, "device": "CPU", **more}


def report(rows, budget=None):
    return BenchReport("b", "score", rows, {}, budget_ms=budget)


def test_a_budget_buys_the_longest_memory_then_precision_then_throughput():
    rows = [row(20, mem_len=256), row(9, "int8", 256), row(12, "int8", 256, batch=4)]
    rows += [row(5), row(2, "int8"), row(1, mem_len=512, parity="FAILED")]
    chosen = [report(rows, budget).best for budget in (30, 20, 10, 6, 3, 1.5)]
    assert chosen == [rows[0], rows[2], rows[1], rows[3], rows[4], None]


@pytest.mark.parametrize(
    ("key", "values"),
    [("perplexity", [10.5, 10.0, 10.005, 10.1]), ("accuracy", [0.8, 0.9, 0.8995, 0.89])],
)
def test_with_a_text_or_labels_a_budget_buys_quality_and_speed_breaks_ties(key, values):
    rows = [row(9, mem_len=256), row(5), row(2, "int8"), row(1, "int4")]
    rows = [each | {key: value} for each, value in zip(rows, values, strict=True)]
    assert report(rows, 100).best is rows[2]


@pytest.mark.parametrize(
    ("now", "regressed"),
    [
        (row(10.9), False),
        (row(12), True),
        (row(12, spread=0.3), False),
        (row(5), False),
        (row(5, accuracy=0.9), False),
        (row(5, accuracy=0.89), True),
    ],
)
def test_a_regression_has_to_exceed_the_noise(now, regressed):
    (found := report([now])).compare({describe(now): row(10, accuracy=0.9)})
    assert (now["regressed"], found.passed) == (regressed, not regressed)


def test_a_plots_ratios_are_those_of_its_bars(tmp_path):
    plot_bench(report([row(10, eager=30), row(5, "int8", eager=50)]), tmp_path / "a.svg")
    labels = re.findall(r"<!-- (\d+ ms.*) -->", (tmp_path / "a.svg").read_text())
    assert labels == ["10 ms, 4.0x", "5 ms, 8.0x", "40 ms"]
