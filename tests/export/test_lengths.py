"""Any lengths export exactly, and memories move between the reference and the graph."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import Rows, scratch_folder, tiny_bundle
from tests.tiny import reference_nll, tiny_checkpoint
from txl_export import CheckError, InputError, Memory, export_bundle, load
from txl_export.export import folding

TOKENS = np.random.default_rng(0).integers(50, size=90)


@given(
    mem_len=st.integers(0, 14),
    clamp_len=st.integers(-1, 30),
    same_length=st.booleans(),
    segment_len=st.integers(1, 16),
    slack=st.integers(0, 3),
    form=st.sampled_from([("kv", False), ("hidden", False), ("kv", True)]),
)
def test_any_lengths_match_the_reference(mem_len, same_length, slack, form, **lengths):
    memory, other_conventions = form
    checkpoint = tiny_checkpoint(
        mem_len=mem_len,
        same_length=same_length and mem_len > 0,
        zero_start=other_conventions,
        inclusive_window=other_conventions,
        **lengths,
    )
    segment_len = lengths["segment_len"]
    result = export_bundle(
        checkpoint, scratch_folder(), memory=memory, max_segment_len=segment_len + slack
    )
    expected = reference_nll(checkpoint.model(), TOKENS[None], segment_len)[0]
    np.testing.assert_allclose(load(result.bundle).score(TOKENS).per_token, expected, atol=1e-4)


@torch.no_grad()
def test_hidden_memories_are_the_references():
    bundle, checkpoint = tiny_bundle(memory="hidden")
    model, tokens = checkpoint.model(), torch.tensor(TOKENS[None])
    _, memory = model(tokens[:, :40])
    state = Rows(load(bundle).backend, [Memory(40, [layer[0].numpy() for layer in memory])])
    hidden, memory = model(tokens[:, 40:47], memory)
    np.testing.assert_allclose(state.step(TOKENS[None, 40:47]).hidden(), hidden, atol=1e-4)
    np.testing.assert_allclose(state.memory(0).tensors, torch.cat(memory), atol=1e-4)
    assert bundle.contract.state_bytes - 8 == (tiny_bundle()[0].contract.state_bytes - 8) / 2


@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime-whole"])
@pytest.mark.parametrize("edge", [2**24, 2**31, 2**32, 2**53])
def test_an_old_streams_counter_stays_exact(edge, backend):
    model = load(tiny_bundle()[0], backend)
    stream = model.stream()
    stream.feed(TOKENS[:20])
    young = stream.memory()
    state = Rows(model.backend, [young, dataclasses.replace(young, seen=edge - 25)])
    for segment in TOKENS[20:90].reshape(10, 7):
        losses = state.step([segment] * 2, targets=[segment] * 2).nll()
        np.testing.assert_allclose(losses[1], losses[0], atol=1e-5)
    assert state.memory(1).seen == edge + 45


def test_the_ring_fits_the_streams_age_and_its_steps():
    result = export_bundle(tiny_checkpoint(mem_len=400), scratch_folder(), max_segment_len=256)
    backend = load(result.bundle, "onnxruntime").backend
    state, tokens = Rows(backend), np.resize(TOKENS, (1, 256))

    def slots_after(*lengths):
        for length in lengths:
            state.step(tokens[:, :length])
        return next(iter(backend.pool._banks.values())).capacity

    assert slots_after(1, 1) < 100
    assert slots_after(256, 256, 256) == result.bundle.contract.capacity
    assert slots_after(*[1] * 12) == 401


def test_a_wrong_graph_is_never_written(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "MASKED_SCORE", -1.0)
    with pytest.raises(CheckError, match="nothing was written"):
        export_bundle(tiny_checkpoint(), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def test_embeddings_in_and_hidden_states_out():
    bundle, checkpoint = tiny_bundle(input_kind="embeddings", output_kind="hidden")
    x = torch.randn(45, 32, generator=torch.manual_seed(0))
    stream = load(bundle).stream()
    states = np.concatenate([stream.hidden_states(part.numpy()) for part in x.split(17)])
    np.testing.assert_allclose(states, checkpoint.model()(x[None])[0][0], atol=1e-4)
    with pytest.raises(InputError, match="takes embeddings"):
        stream.feed("text")
    with pytest.raises(InputError, match="hidden states only"):
        stream.next_log_probs()
