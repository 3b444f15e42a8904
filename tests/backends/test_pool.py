"""Every pool keeps each slot's memory its own, whatever joins, leaves, forks or is restored."""

import functools
import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import Rows, tiny_bundle
from tests.fused.running import (
    LONGEST,
    pieces_for,
    reference_states,
    shaped,
    step_rows,
    tame_checkpoint,
    unchecked_bundle,
)
from txl_export import InputError, Model, limits, load
from txl_export.backends import pool as pool_module
from txl_export.backends.eager import EagerBackend
from txl_export.backends.ort import cpu as bank
from txl_export.streams.registry import open_backend

NAMES = ["fused", "onnxruntime", "eager"]


@functools.cache
def backend_of(name, shape="odd"):
    bundle, checkpoint = shaped(shape)
    if name == "eager":
        return EagerBackend(checkpoint.model(), bundle.contract, 1)
    return open_backend(bundle, name, threads=1)


streams = st.integers(0, 4)
actions = st.one_of(
    st.tuples(st.just("step"), st.dictionaries(streams, st.integers(0, LONGEST), min_size=1)),
    st.tuples(
        st.just("step"), st.fixed_dictionaries(dict.fromkeys(range(4), st.integers(1, LONGEST)))
    ),
    st.tuples(st.sampled_from(["fork", "restore", "leave"]), st.tuples(streams, streams)),
)


@pytest.mark.parametrize("shape", ["odd", "paper"])
@pytest.mark.parametrize("name", NAMES)
@given(st.lists(actions, min_size=4, max_size=14))
def test_any_history_follows_the_reference(name, shape, history):
    pool, model = backend_of(name, shape).pool, shaped(shape)[1].model()
    slots, read = [pool.take() for _ in range(5)], [[] for _ in range(5)]
    for seed, (action, argument) in enumerate(history):
        if action == "step":
            pieces = pieces_for(pool.contract, argument.values(), seed)
            results = step_rows(pool, [slots[i] for i in argument], pieces)
            for i, piece, got in zip(argument, pieces, results, strict=True):
                if len(got):
                    read[i] = [*read[i], piece]
                    wanted = reference_states(model, read[i])[-len(got) :]
                    np.testing.assert_allclose(got, wanted, atol=1e-4)
            continue
        source, target = argument
        if action == "leave":
            slots[target], read[target] = pool.take(), []
        else:
            twin = (
                pool.fork(slots[source])
                if action == "fork"
                else pool.take(pool.memory(slots[source]))
            )
            slots[target], read[target] = twin, read[source]


@pytest.mark.parametrize("name", NAMES)
def test_a_slot_is_freed_with_its_stream_and_comes_back_fresh(name):
    model = Model(shaped("odd")[0], backend_of(name))
    gc.collect()
    before, stream = len(model.backend.pool), model.stream()
    first = stream.score(range(80))
    twin = stream.fork()
    assert len(model.backend.pool) == before + 2
    del stream, twin
    assert len(model.backend.pool) == before
    np.testing.assert_array_equal(model.stream().score(range(80)), first)


@pytest.mark.parametrize("name", NAMES)
def test_peeking_gives_a_forks_losses_and_changes_nothing(name):
    pool, random = backend_of(name, "paper").pool, np.random.default_rng(0)
    slot = pool.take()
    for piece in pieces_for(pool.contract, [LONGEST] * 5):
        step_rows(pool, [slot], [piece])
    before = pool.memory(slot)
    ids, targets = random.integers(50, size=(2, 45, LONGEST))
    lengths = np.array([LONGEST, 0, 1, *random.integers(LONGEST, size=42)])
    forks = pool.step([pool.fork(slot) for _ in ids], ids, lengths, targets).nll()
    np.testing.assert_allclose(pool.peek(slot, ids, lengths, targets), forks, atol=1e-5)
    assert slot.seen == before.seen
    np.testing.assert_array_equal(pool.memory(slot).tensors, before.tensors)


@pytest.mark.parametrize("memory", ["fp32", "fp16", "bf16", "int8"])
def test_a_candidate_that_overflows_spoils_neither_the_stream_nor_the_others(memory):
    checkpoint = tame_checkpoint()
    checkpoint.weights["embedding.tables.0"][7] = 0
    checkpoint.weights["embedding.tables.0"][7, 0] = 1e38  # infinite once it is scaled
    pool = load(unchecked_bundle(checkpoint), memory_precision=memory).backend.pool
    slot, piece = pool.take(), (np.array([1, 2, 3]), None)
    step_rows(pool, [slot], [piece])
    twin, ids, lengths = pool.fork(slot), np.array([[1, 2, 7, 7, 1], [4] * 5]), np.array([5, 1])
    alone = pool.peek(twin, ids[1:], lengths[1:], ids[1:])
    losses = pool.peek(slot, ids, lengths, ids)
    assert np.isnan(losses[0, 3])
    np.testing.assert_array_equal(losses[1:], alone)
    after, untouched = step_rows(pool, [slot, twin], [piece, piece])
    assert np.isfinite(after).all()
    np.testing.assert_array_equal(after, untouched)


def test_a_young_stream_is_charged_for_the_pages_that_it_takes(monkeypatch):
    model = load(shaped("paper")[0], threads=1)
    monkeypatch.setattr(pool_module, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(limits, "_machine_memory", lambda: 4 * model.backend.pool.state_bytes)
    streams = [model.stream() for _ in range(40)]
    with pytest.raises(InputError, match="end some streams"):
        [stream.feed([1]) for stream in streams]
    assert 4 <= sum(stream.tokens_seen for stream in streams) <= 8


@pytest.mark.parametrize("name", ["fused", "onnxruntime"])
def test_a_full_pool_refuses_and_loses_nothing(name, monkeypatch):
    model = load(shaped("paper")[0], name, threads=1)
    monkeypatch.setattr(pool_module, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(
        limits, "_machine_memory", lambda: int(2.5 * model.backend.pool.state_bytes)
    )
    stream = model.stream()
    stream.feed([1] * 200)
    twins = []
    with pytest.raises(InputError, match=r"the state of [34] streams.*end some streams"):
        twins.extend(stream.fork() for _ in range(3))
    twins.insert(0, stream)
    twins.pop()
    np.testing.assert_array_equal(stream.fork().score([2, 3]), twins[0].score([2, 3]))


def test_onnx_runtime_copies_only_the_rows_that_changed(monkeypatch):
    pool = open_backend(shaped("paper")[0], "onnxruntime", threads=1).pool
    slots = [pool.take() for _ in range(9)]
    for members in [slots[8:], slots[:8]] * 6:
        step_rows(pool, members, pieces_for(pool.contract, [LONGEST] * len(members)))
    copies, copy_row = [], bank.copy_row
    monkeypatch.setattr(bank, "copy_row", lambda *row: copies.append(copy_row(*row)))
    for members, moved in (slots[7::-1], 0), (slots[:7], 0), (slots[1:], 2):
        copies.clear()
        step_rows(pool, members, pieces_for(pool.contract, [LONGEST] * len(members)))
        assert len(copies) == moved


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize(
    "names", [("fused", "onnxruntime"), ("onnxruntime", "fused")], ids="-to-".join
)
def test_a_saved_state_moves_between_backends(names, precision, tmp_path):
    bundle = shaped("paper", precision)[0]
    stream, there = load(bundle, names[0], threads=1).stream(), load(bundle, names[1], threads=1)
    stream.feed(np.arange(150) % 50)
    stream.save(tmp_path / "state")
    moved = there.restore(tmp_path / "state").score(range(40))
    np.testing.assert_allclose(
        moved, stream.score(range(40)), atol=1e-4 if precision == "fp32" else 0.1
    )


@pytest.mark.parametrize("name", ["fused", "onnxruntime", "onnxruntime-whole", "eager"])
@pytest.mark.parametrize("before", [0, 3, 30])
def test_a_step_can_be_undone(name, before):
    bundle, checkpoint = tiny_bundle(zero_start=True)
    eager = name == "eager" and EagerBackend(checkpoint.model(), bundle.contract, 1)
    rows, ids = Rows(eager or load(bundle, name).backend, 2), np.arange(8)[None]
    for token in range(before):
        rows.step([[token]] * 2)
    rows.pool.step(rows.slots[:1], ids + 9, np.array([8]))
    for slot in rows.slots:  # the second one's step never began
        rows.pool.rewind(slot, before)
    for length in 1, 2, 8:
        first, second = rows.step(ids[[0, 0], :length], ids[[0, 0], :length]).nll()
        np.testing.assert_allclose(first, second, atol=1e-5)
