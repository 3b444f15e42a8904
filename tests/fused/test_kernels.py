"""Every instruction set against the reference and the portable twin."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fused.running import (
    INSTRUCTION_SETS,
    LONGEST,
    ROUNDING,
    SHAPES,
    fused_states,
    long_stream,
    pieces_for,
    reference_states,
    relative_error,
    shaped,
    step_rows,
    tame_checkpoint,
    truth,
    unchecked_bundle,
)
from tests.upstream import NAMES, expected, lengths_of, needs_upstream
from txl_export import Model, load_checkpoint
from txl_export.backends.cpu.backend import FusedBackend
from txl_export.model.reference.quantization import INT4_BLOCK, to_int4
from txl_export.streams.registry import open_backend

WITH_BF16_PRODUCTS = ("avx512_bf16", "amx")  # these round their activations to bf16


@pytest.mark.parametrize("memory", ROUNDING)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_memory_precision_follows_the_reference(shape, memory):
    bundle = shaped(shape)[0]
    for name in INSTRUCTION_SETS:
        got = fused_states(bundle, long_stream(bundle.contract), 1, memory, name)
        assert relative_error(got, truth(shape)) < ROUNDING[memory], name


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_precision_follows_the_graph_with_the_same_weights(shape, precision):
    bundle = shaped(shape, precision)[0]
    pieces, pool = long_stream(bundle.contract), open_backend(bundle, "onnxruntime", threads=1).pool
    slot = pool.take()
    wanted = np.concatenate([step_rows(pool, [slot], [piece])[0] for piece in pieces])
    twin = fused_states(bundle, pieces, 1, "fp32", "portable")
    # Both round their activations, each in its own way.
    allowed = 2 * ROUNDING.get(precision, ROUNDING["int8"])
    assert relative_error(twin, wanted) < allowed
    for name in INSTRUCTION_SETS:
        got = fused_states(bundle, pieces, 1, "fp32", name)
        # Integer sums are exact, so in most rows no activation is rounded the other way.
        typical = np.median(np.abs(got - twin).max(axis=1)) / twin.std()
        assert relative_error(got, twin) < allowed / 2, name
        assert typical < 1e-3 or (precision == "bf16" and name in WITH_BF16_PRODUCTS), name


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
@pytest.mark.parametrize("shape", ["paper", "odd", "deep-products"])
def test_the_number_of_threads_changes_no_bit(shape, precision):
    bundle = shaped(shape, precision)[0]
    pieces = long_stream(bundle.contract)
    for threads in (2, 5, 16):
        np.testing.assert_array_equal(
            fused_states(bundle, pieces, threads), fused_states(bundle, pieces, 1)
        )


@pytest.mark.parametrize("shape", ["paper", "odd", "deep-products"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_widening_once_for_a_segment_changes_no_bit(shape, precision):
    # With `same_length`, a token sees the same states however its text is cut.
    checkpoint = tame_checkpoint(
        **SHAPES[shape] | {"same_length": True, "clamp_len": -1, "mem_len": 130}
    )
    bundle = unchecked_bundle(checkpoint, precision, 70)
    segments = pieces_for(bundle.contract, [32, 70, 33, 64, 70, 40])
    tokens = [(token, None) for ids, _ in segments for token in ids[:, None]]
    multiply_bf16 = {"amx", "avx512_bf16"} if precision == "bf16" else set()
    for name in sorted(set(INSTRUCTION_SETS) - multiply_bf16):
        whole, single = (fused_states(bundle, p, 1, precision, name) for p in (segments, tokens))
        np.testing.assert_array_equal(whole, single, err_msg=name)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_weights_and_activations_overflow_no_sum(precision):
    checkpoint = tame_checkpoint(n_layers=1, d_inner=256)
    weights, prefix = checkpoint.weights, "layers.0.feed_forward."
    weights[prefix + "expand.weight"].zero_()
    weights[prefix + "expand.bias"].fill_(1)
    contract = weights[prefix + "contract.weight"]
    contract[0::2], contract[1::2] = -1, 1
    if precision == "int4":
        contract[0::2, ::INT4_BLOCK] = -35 / 32  # so that clipping wins, and -8 is used
        assert set(to_int4(contract.T)[0].tolist()) == {0x78}
    bundle = unchecked_bundle(checkpoint, precision)
    pieces = long_stream(bundle.contract)
    twin = fused_states(bundle, pieces, 1, "fp32", "portable")
    for name in INSTRUCTION_SETS:
        assert relative_error(fused_states(bundle, pieces, 1, "fp32", name), twin) < 1e-4, name


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_batch_of_several_passes_changes_no_bit(precision):
    bundle = shaped("odd", precision)[0]
    pool = FusedBackend(bundle, 2).pool
    pieces = pieces_for(bundle.contract, [LONGEST, 0, 1, 20] * 25)
    together = step_rows(pool, [pool.take() for _ in pieces], pieces)
    for piece, states in zip(pieces, together, strict=True):
        np.testing.assert_array_equal(states, step_rows(pool, [pool.take()], [piece])[0])


@pytest.mark.parametrize("memory", ROUNDING)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_token_for_each_of_many_streams_changes_no_bit(shape, memory):
    """The streams are of all ages: new, with a part of the position table in use, and wrapped."""
    bundle = shaped(shape)[0]
    pieces = long_stream(bundle.contract)
    for name in INSTRUCTION_SETS:
        pool = FusedBackend(bundle, 1, memory, name).pool
        together, alone = ([pool.take() for _ in pieces] for _ in range(2))
        for age, piece in enumerate(pieces[:-1], 1):
            slots = together[age:] + alone[age:]
            step_rows(pool, slots, [piece] * len(slots))
        for count in (2, 3, 4, 6, 7, len(pieces)):
            tokens = pieces_for(bundle.contract, [1] * count, seed=count)
            got = step_rows(pool, together[:count], tokens)
            wanted = [step_rows(pool, [alone[i]], [tokens[i]])[0] for i in range(count)]
            np.testing.assert_array_equal(got, wanted, err_msg=name)


@st.composite
def configurations(draw):
    flags = (
        "pre_norm",
        "zero_start",
        "inclusive_window",
        "untied_biases",
        "gated",
        "final_norm",
        "attention_bias",
        "attention_relu",
        "feed_forward_relu",
        "token_types",
        "scale_embeddings",
    )
    config = {name: draw(st.booleans()) for name in flags}
    config |= {
        "d_model": 2 * draw(st.integers(4, 40)),
        "d_head": draw(st.integers(1, 70)),
        "n_heads": draw(st.integers(1, 3)),
        "d_inner": draw(st.integers(1, 140)),
        "mem_len": draw(st.sampled_from([0, 1, 15, 16, 35, 63, 64, 100])),
        "clamp_len": draw(st.sampled_from([-1, 1, 15, 16, 64])),
        "activation": draw(st.sampled_from(["relu", "gelu", "gelu_tanh"])),
        "bidirectional": draw(st.booleans()),
    }
    can_match = config["mem_len"] > 0 and not config["bidirectional"]
    return config | {"same_length": can_match and draw(st.booleans())}


@settings(max_examples=40)
@given(configurations(), st.lists(st.integers(1, LONGEST), min_size=6, max_size=12))
def test_any_configuration_follows_the_reference(config, lengths):
    checkpoint = tame_checkpoint(**config)
    bundle = unchecked_bundle(checkpoint)
    pieces = pieces_for(bundle.contract, lengths)
    wanted = reference_states(checkpoint.model(), pieces)
    for name in INSTRUCTION_SETS:
        got = fused_states(bundle, pieces, 1, None, name)
        np.testing.assert_allclose(got, wanted, atol=1e-4 * max(1, wanted.std()), err_msg=name)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "int4"])
def test_a_nan_is_never_lost_and_spoils_no_other_stream(precision, length):
    bundle = shaped("agent", precision)[0]
    (clean,) = pieces_for(bundle.contract, [length])
    spoilt = np.where(np.arange(length)[:, None] == 0, np.float32("nan"), clean[0]), None
    for name in INSTRUCTION_SETS:
        pool = FusedBackend(bundle, 1, None, name).pool
        (wanted,), bad = step_rows(pool, [pool.take()], [clean]), pool.take()
        first, beside = step_rows(pool, [bad, pool.take()], [spoilt, clean])
        (remembered,) = step_rows(pool, [bad], [clean])
        assert np.isnan(first[0]).all(), name
        assert np.isnan(remembered).all(), name
        np.testing.assert_array_equal(beside, wanted)
        np.testing.assert_array_equal(step_rows(pool, [pool.take()], [clean])[0], wanted)


@needs_upstream
@pytest.mark.parametrize("name", NAMES)
def test_upstream_losses_on_every_instruction_set(name):
    path, record = expected(name)
    checkpoint = load_checkpoint(path)
    for run in record["runs"]:
        deployed = checkpoint.with_config(checkpoint.config.with_lengths(**lengths_of(run)))
        bundle = unchecked_bundle(deployed, max_segment_len=run["segment_len"])
        for instruction_set in INSTRUCTION_SETS:
            model = Model(bundle, FusedBackend(bundle, 2, None, instruction_set))
            got = [score.per_token for score in model.score_documents(record["tokens"])]
            np.testing.assert_allclose(got, run["nll"], atol=1e-4, rtol=0, err_msg=instruction_set)
