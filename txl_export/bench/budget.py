"""The best setting whose steps fit a latency budget."""

from collections.abc import Sequence

from txl_export.bench.row import BenchRow

_FINEST_FIRST = (None, "fp32", "fp16", "bf16", "int8", "int4")
_SAME_PERPLEXITY = 1.001


def best_within(rows: Sequence[BenchRow], budget_ms: float) -> BenchRow | None:
    """The best model whose p99 fits, and of its settings the one with the most tokens a second.

    With no text to measure it on, the best model has the longest memory, then the finest precision.
    """
    fitting = [row for row in rows if row.parity.passed and row.timing.p99_ms <= budget_ms]
    if not fitting:
        return None
    if lowest := min((row.perplexity for row in fitting if row.perplexity), default=None):
        best = [r for r in fitting if r.perplexity and r.perplexity <= lowest * _SAME_PERPLEXITY]
    else:
        top = min(map(_rank, fitting))
        best = [row for row in fitting if _rank(row) == top]
    return max(best, key=lambda row: row.tokens_per_second)


def _rank(row: BenchRow) -> tuple[int, int, int]:
    weights, memory = map(_FINEST_FIRST.index, (row.precision, row.memory_precision))
    return -row.mem_len, weights, max(weights, memory)
