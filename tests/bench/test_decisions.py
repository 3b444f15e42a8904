"""What bench concludes from timings that the test makes up."""

import re
from types import SimpleNamespace

import pytest

from txl_export import BenchReport, plot_bench
from txl_export.bench.report import best_within
from txl_export.bench.row import BenchRow, Earlier
from txl_export.tasks.timing import Timing


def timing(ms, spread=0.0):
    return Timing(ms, ms, 1.1 * ms, ms, spread, 50)


def row(ms, precision="fp32", mem_len=64, batch=1, passed=True, eager=None, spread=0.0, **more):
    parity = SimpleNamespace(passed=passed, summary="")
    times = timing(ms, spread), eager and timing(eager)
    return BenchRow("b", "CPU", precision, mem_len, batch, 1, *times, parity, 1, None, **more)


def test_a_budget_buys_the_longest_memory_then_precision_then_throughput():
    rows = [
        row(20, mem_len=256), row(9, "int8", 256), row(12, "int8", 256, batch=4),
        row(5), row(2, "int8"), row(1, mem_len=512, passed=False),
    ]  # fmt: skip
    chosen = [best_within(rows, budget) for budget in (30, 20, 10, 6, 3, 1.5)]
    assert chosen == [rows[0], rows[2], rows[1], rows[3], rows[4], None]


def test_with_a_text_a_budget_buys_perplexity_and_speed_breaks_ties():
    rows = [
        row(9, mem_len=256, perplexity=10.5),
        row(5, perplexity=10.0),
        row(2, "int8", perplexity=10.005),
        row(1, "int4", perplexity=10.1),
    ]
    assert best_within(rows, 100) is rows[2]


@pytest.mark.parametrize(
    ("ms", "spread", "regressed"),
    [(10.9, 0, False), (12, 0, True), (12, 0.3, False), (5, 0, False)],
)
def test_a_regression_has_to_exceed_the_noise(ms, spread, regressed):
    assert row(ms, spread=spread, earlier=Earlier(10, 0, None)).regressed == regressed


def test_a_plots_ratios_are_those_of_its_bars(tmp_path):
    rows = [row(10, eager=30), row(5, "int8", eager=50)]
    plot_bench(BenchReport("b", "score", rows, {}, []), tmp_path / "a.svg")
    labels = re.findall(r"<!-- (\d+ ms.*) -->", (tmp_path / "a.svg").read_text())
    assert labels == ["10 ms, 4.0x", "5 ms, 8.0x", "40 ms"]
