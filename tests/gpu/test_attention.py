"""The attention operator's compiled kernels, on the simulator, against its formula in float64."""

import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.kernel_cases import Case, assert_matches_formula, random_case, run
from tests.gpu.attention_cases import (
    BIASED,
    CAUSAL,
    CHIPS,
    OUTRIGHT,
    TWO_WAY,
    WAYS,
    check,
    shortened,
)
from tests.gpu.models import EVERY_CASE, cases
from tests.simulator import SimulatedGpu
from txl_export.backends.cuda.attention import Program
from txl_export.backends.cuda.device import Device
from txl_export.backends.cuda.kernels import KEY_SPLITS, SPLIT_PROGRAMS

NAMED = {"causal": CAUSAL, "two-way": TWO_WAY, "outright": OUTRIGHT, "biased": BIASED}


@pytest.mark.parametrize(
    ("name", "sm"),
    cases(
        [*itertools.product(["two-way"], CHIPS), ("causal", 80)],
        itertools.product(["causal"], CHIPS),
    ),
)
def test_every_chips_kernels_match_across_a_rings_wrap_with_ragged_rows(name, sm):
    gpu = check(shortened(NAMED[name], 20), sm, WAYS["split"])
    assert gpu.images == ["cubin", "ptx"]
    assert gpu.launches[0].grid[0] > 2


@pytest.mark.parametrize(
    ("name", "sm"),
    cases(itertools.product(NAMED, [80]), itertools.product(["causal", "two-way"], CHIPS)),
)
def test_a_long_segment_takes_one_launch_of_the_wide_kernel(name, sm):
    case = NAMED[name]
    gpu, wide = check(case, sm), Program.compile(case.spec, sm).wide
    assert [launch.grid[0] for launch in gpu.launches] == [-(-case.length // wide.rows)]
    assert gpu.calls["cuLaunchKernel"] == 1


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("multiprocessors", WAYS.values())
def test_one_token(name, multiprocessors):
    check(shortened(NAMED[name], 1), 80, multiprocessors)


if EVERY_CASE:

    @pytest.mark.parametrize("sm", [80, 86, 90, 120])
    @pytest.mark.parametrize("d_head", [80, 128, 250, 256])
    @pytest.mark.parametrize("dtype", ["float32", "float16"])
    def test_the_widest_heads(dtype, d_head, sm):
        spec = replace(TWO_WAY.spec, dtype=dtype, d_head=d_head)
        check(replace(shortened(TWO_WAY, 3), spec=spec), sm, WAYS["split"])

    @pytest.mark.parametrize("seed", range(60))
    def test_random_shapes(seed):
        for multiprocessors in WAYS.values():
            check(random_case(seed), 80, multiprocessors)


@pytest.mark.parametrize("n_keys", cases([700], [20_000]))
def test_a_long_input_needs_no_more_than_the_fixed_workspace(n_keys):
    check(Case(OUTRIGHT.spec, 3, [n_keys - 5], earlier=n_keys - 3, distances=n_keys), 80, 200)


def test_rings_that_do_not_share_a_buffer_come_out_complete():
    check(shortened(CAUSAL, 2), 80, in_place=False)


def outputs_of(case, operands):
    with SimulatedGpu(80, WAYS["split"]):
        return run(Device(), Program.compile(case.spec, 80), operands)


def test_scores_beyond_fp16s_range_do_not_overflow():
    operands = shortened(CAUSAL, 2).operands()
    operands["query"] *= 1000
    operands["key_ring"] *= 200
    assert_matches_formula(CAUSAL.spec, operands, outputs_of(CAUSAL, operands))


def test_arbitrary_counters_touch_only_the_operands():
    tame = Case(CAUSAL.spec, 4, [4, 0], [0, 2**62]).operands()
    wild = {"lengths": [2**40, -7], "seen": [-(2**62), 2**62], "slots": [2**50, -9]}
    wild = tame | {name: torch.tensor(values)[:, None] for name, values in wild.items()}
    assert_matches_formula(CAUSAL.spec, tame, outputs_of(CAUSAL, wild))


def test_splits_fill_a_chip_and_fit_the_workspace():
    program = replace(Program.compile(CAUSAL.spec, 80), mem_len=640)
    assert program.plan(8, 1, 1, 108)[1] == 6  # wt103-base's one token, on an A100
    for heads, length, chip in itertools.product((1, 7, 64), (1, 16, 17, 128), (8, 188, 1000)):
        kernel, splits = program.plan(heads, length, 3800, chip)
        programs = heads * -(-length // kernel.rows) * splits
        assert splits == 1 or (splits <= KEY_SPLITS and programs <= SPLIT_PROGRAMS)
