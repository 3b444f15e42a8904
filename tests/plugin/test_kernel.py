"""The kernel in Triton's interpreter. Its bf16 is wrong, so only a GPU checks that precision."""

import pytest

pytest.importorskip("triton", reason="Triton is not installed")

import torch

from benchmarks.kernel_cases import (
    assert_matches_formula,
    expected_outputs,
    geometry_of,
    poisoned,
    random_case,
    random_operands,
    small_geometry,
)
from benchmarks.kernel_resources import preset
from benchmarks.kernel_speed import baselines
from tests.plugin.interpreter import run_interpreted
from txl_export.backends.cuda.kernels.schedule import MAX_SPLITS, Schedule


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_match_float64(seed):
    shape, operands, multiprocessors = random_case(seed, ("fp32", "fp16")[seed % 2])
    assert_matches_formula(shape, operands, lambda x: run_interpreted(shape, x, multiprocessors))


@pytest.mark.parametrize(
    ("length", "multiprocessors", "variants"),
    [
        (64, 1, ["wide"]),
        (16, 1, ["narrow"]),
        (1, 108, ["narrow", "merge"]),
        (20, 108, ["narrow", "merge"]),
    ],
)
def test_each_kernel_on_a_wrapped_memory_that_outruns_the_clamp(length, multiprocessors, variants):
    shape = small_geometry(
        max_length=64, d_head=64, n_heads=1, mem_len=330, clamp_len=100, same_length=True
    )
    assert [
        launch.variant for launch in Schedule.of(shape).plan(3, length, multiprocessors)
    ] == variants
    operands = poisoned(shape, random_operands(shape, length, [length, 0, 1], [1000, 500, 3]))
    assert_matches_formula(shape, operands, lambda x: run_interpreted(shape, x, multiprocessors))


def test_scores_beyond_fp16s_range_do_not_overflow():
    shape = small_geometry(n_heads=1, mem_len=150)
    operands = random_operands(shape, 2, [2], [999])
    operands["query"] *= 1000
    operands["key_ring"] *= 200
    assert_matches_formula(shape, operands, lambda x: run_interpreted(shape, x, 108))


def test_arbitrary_counters_touch_only_the_operands():
    shape = small_geometry(n_heads=1, mem_len=5)
    wild = random_operands(shape, 4, [2**40, -7], [-(2**62), 2**62])
    tame = random_operands(shape, 4, [4, 0], [0, 2**62])
    wild["slots"][:, 0] = torch.tensor([2**50, -9])
    assert torch.equal(run_interpreted(shape, wild, 1), run_interpreted(shape, tame, 1))
    assert torch.equal(wild["key_ring"], tame["key_ring"])


def test_one_token_at_batch_1_spreads_over_most_of_an_a100():
    attend, _ = Schedule.of(geometry_of(preset("wt103-base"), "fp16")).plan(1, 1, 108)
    assert attend.grid == (11, 8, 1)


@pytest.mark.parametrize("multiprocessors", [8, 108, 188, 1000])
def test_splits_fit_the_workspace(multiprocessors):
    shape = small_geometry(max_length=128, n_heads=4, mem_len=3800, d_head=64)
    for batch in (1, 2, 7, 64):
        for length in (1, 16, 17, 128):
            splits = Schedule.of(shape).plan(batch, length, multiprocessors)[0].splits
            records = batch * length * shape.heads * splits * (splits > 1)
            assert splits <= MAX_SPLITS
            assert records * (shape.padded_head + 4) * 4 <= Schedule.of(shape).workspace_bytes


@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_the_benchmarks_baselines_do_the_same_work(name, length):
    shape = small_geometry("fp32", mem_len=20, clamp_len=9, same_length=True)
    operands = random_operands(shape, length, [length] * 2, [60, 60])
    got, expected = baselines(shape, operands)[name](), expected_outputs(shape, operands)[0]
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-5)
