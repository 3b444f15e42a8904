"""The timing loop's method, on a clock that the test winds."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.floor import Floor
from tests.bundles import tiny_bundle
from txl_export import load
from txl_export.backends.eager import EagerBackend
from txl_export.backends.pool import Pool
from txl_export.bundle import Contract
from txl_export.checkpoints import preset_config
from txl_export.tasks import timing


def test_loops_take_turns_and_warm_up_is_left_out(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def loop(name, seconds):
        def step():
            now[0] += seconds if name in order else 1.0
            order.append(name)

        return step

    fast, slow = timing.time_steps([loop("fast", 0.002), loop("slow", 0.010)], steps=20)
    assert (fast.steps, fast.p99_ms, slow.p50_ms) == (20, pytest.approx(2), pytest.approx(10))
    assert order[-50:] == (["fast"] * 5 + ["slow"] * 5) * 5
    assert not fast.unstable


def test_rounds_that_disagree_are_unstable():
    assert timing.Timing.of([[1.0, 1.0], [1.3, 1.3]]).unstable
    assert not timing.Timing.of([[1.0, 1.0, 9.0], [1.0, 1.0, 1.0]]).unstable


def test_backends_get_the_same_work_with_full_memories(monkeypatch):
    bundle, checkpoint = tiny_bundle()
    calls, honest = [], Pool.step

    def step(pool, slots, segment, lengths, targets):
        calls.append(([slot.seen for slot in slots], segment.tolist(), targets.tolist()))
        return honest(pool, slots, segment, lengths, targets)

    monkeypatch.setattr(Pool, "step", step)
    for backend in load(bundle).backend, EagerBackend(checkpoint.model(), bundle.contract, 1):
        loop = timing.recurrent_loop(backend, 2, 5)
        loop(), loop()
    assert calls[:2] == calls[2:]
    assert [seen for seen, *_ in calls[:2]] == [[10, 10], [15, 15]]


def test_ids_follow_zipfs_law():
    counts = np.bincount(timing.zipf_ids(np.random.default_rng(0), 1000, (400_000,)))
    assert len(counts) == 1000
    assert counts[9] / counts[99] == pytest.approx(10, rel=0.15)


def test_the_floor_counts_bases_work():
    def base(precision):
        contract = Contract(preset_config("base"), 64, precision=precision)
        return SimpleNamespace(contract=contract, memory_precision=precision)

    assert sum(count for _, count in Floor(base("fp32"), 64).operations) == pytest.approx(
        8.2e9, rel=0.01
    )
    assert Floor(base("fp32"), 1).bytes_read == pytest.approx(256e6, rel=0.01)
    assert Floor(base("int8"), 1, batch=32).bytes_read == pytest.approx(390e6, rel=0.01)
