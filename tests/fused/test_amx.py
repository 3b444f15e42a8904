"""The matrix unit against the vector registers of the same CPU."""

import numpy as np
import pytest
import torch

from tests.fused.running import (
    INSTRUCTION_SETS,
    ROUNDING,
    SHAPES,
    fused_states,
    pieces_for,
    reference_states,
    relative_error,
    step_rows,
    tame_checkpoint,
    unchecked_bundle,
)
from txl_export.backends.cpu.backend import FusedBackend
from txl_export.streams.registry import open_backend

pytestmark = pytest.mark.skipif("amx" not in INSTRUCTION_SETS, reason="this CPU has no AMX")

# On both sides of a register's 16 rows and a sweep's 32, and enough to wrap the ring.
LENGTHS = [7, 15, 16, 17, 31, 32, 33, 100, 1, 64, 97, 100, 48]
UNEVEN = ["paper", "odd", "deep-products", "xlnet"]


def long_model(shape, precision):
    checkpoint = tame_checkpoint(**SHAPES[shape] | {"mem_len": 300})
    bundle = unchecked_bundle(checkpoint, precision, max(LENGTHS))
    return checkpoint, bundle, pieces_for(bundle.contract, LENGTHS)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("shape", UNEVEN)
def test_integer_products_change_no_bit(shape, precision):
    _, bundle, pieces = long_model(shape, precision)
    wanted = fused_states(bundle, pieces, 1, "int8", "avx512_vnni")
    for threads in (1, 5):
        np.testing.assert_array_equal(fused_states(bundle, pieces, threads, "int8", "amx"), wanted)


@pytest.mark.parametrize("shape", UNEVEN)
def test_bf16_products_follow_the_reference_on_any_number_of_threads(shape):
    checkpoint, bundle, pieces = long_model(shape, "bf16")
    got = fused_states(bundle, pieces, 1, "bf16", "amx")
    assert relative_error(got, reference_states(checkpoint.model(), pieces)) < ROUNDING["bf16"]
    np.testing.assert_array_equal(fused_states(bundle, pieces, 5, "bf16", "amx"), got)


def test_bf16_results_do_not_depend_on_how_a_text_is_cut():
    _, bundle, _ = long_model("paper", "bf16")
    ((ids, _),) = pieces_for(bundle.contract, [400])
    single, whole = (
        fused_states(bundle, [(piece, None) for piece in np.split(ids, count)], 1, "bf16", "amx")
        for count in (400, 4)
    )
    np.testing.assert_array_equal(single, whole)


def test_torch_may_use_the_unit_between_steps():
    _, bundle, pieces = long_model("paper", "bf16")
    pool, square = FusedBackend(bundle, 1, "bf16", "amx").pool, torch.ones(200, 200).bfloat16()
    slot, states = pool.take(), []
    for piece in pieces:
        states += step_rows(pool, [slot], [piece])
        assert (square @ square == 200).all()
    np.testing.assert_array_equal(np.concatenate(states), fused_states(bundle, pieces, 1, "bf16"))


@pytest.mark.parametrize("length", [2, 20, 64])
def test_onnx_runtime_finds_the_registers_as_it_left_them(length):
    """It doesn't notice a change of their rows alone, and then crashes or gives wrong sums."""
    checkpoint = tame_checkpoint(d_model=64, d_head=64, d_inner=128)
    integers, halves = (unchecked_bundle(checkpoint, p, 64) for p in ("int8", "bf16"))
    theirs = open_backend(integers, "onnxruntime", threads=1).pool
    pieces = pieces_for(integers.contract, [64])
    before = step_rows(theirs, [theirs.take()], pieces)
    fused_states(halves, pieces_for(halves.contract, [length]), 1, "bf16", "amx")
    np.testing.assert_array_equal(step_rows(theirs, [theirs.take()], pieces), before)
