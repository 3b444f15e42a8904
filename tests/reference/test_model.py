"""The reference model against the paper's formulas, written out one pair of tokens at a time."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.vanilla import VanillaTransformer
from tests.tiny import reference_nll, tiny_checkpoint, tiny_config
from txl_export.model.reference import TransformerXL


def attention_by_pairs(model, context, queries):
    config, attention = model.config, model.layers[0].attention
    heads = (config.n_heads, config.d_head)
    u, v = model.biases_of(0)
    rows = []
    for i in range(len(context) - queries, len(context)):
        q, scores, values = attention.query(context[i]).view(heads), [], []
        for j in range(i + 1):
            if config.same_length and i - j > config.mem_len - (not config.inclusive_window):
                continue
            distance = min(i - j, config.clamp_len) if config.clamp_len > 0 else i - j
            angles = distance * model.inv_freq
            r = attention.position(torch.cat([angles.sin(), angles.cos()])).view(heads)
            k, value = attention.key_value(context[j]).view(2, *heads)
            scores.append((q * k + q * r + u * k + v * r).sum(-1) / math.sqrt(config.d_head))
            values.append(value)
        weights = torch.stack(scores).softmax(0)
        rows.append((weights[..., None] * torch.stack(values)).sum(0).flatten())
    return attention.output(torch.stack(rows))


@given(
    d_head=st.sampled_from([4, 41]),
    mem_len=st.integers(1, 9),
    clamp_len=st.integers(-1, 6),
    same_length=st.booleans(),
    inclusive_window=st.booleans(),
    earlier=st.integers(1, 12),
    length=st.integers(1, 12),
)
@torch.no_grad()
def test_attention_is_the_four_term_formula(earlier, length, **changes):
    model = tiny_checkpoint(n_layers=1, **changes).model().double()
    x = torch.randn(1, earlier + length, 32, dtype=torch.float64, generator=torch.manual_seed(0))
    _, memory = model(x[:, :earlier])
    outputs = []
    model.layers[0].attention.register_forward_hook(lambda *call: outputs.append(call[-1][0]))
    model(x[:, earlier:], memory)
    context = x[0, max(0, earlier - changes["mem_len"]) :]
    torch.testing.assert_close(outputs[0], attention_by_pairs(model, context, length))


@pytest.mark.parametrize("tie_weights", [True, False])
@pytest.mark.parametrize("reversed_clusters", [True, False])
@pytest.mark.parametrize("shape", [{}, {"div_val": 2}, {"d_embed": 24}])
def test_the_adaptive_softmax_is_a_distribution(shape, reversed_clusters, tie_weights):
    ties = {"tie_weights": tie_weights, "reversed_clusters": reversed_clusters}
    softmax = tiny_checkpoint(cutoffs=(10, 20, 35), **ties, **shape).model().softmax
    hidden = torch.randn(50, 32, generator=torch.manual_seed(0))
    log_probs = softmax.log_probs(hidden)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(50))
    torch.testing.assert_close(softmax.nll(hidden, torch.arange(50)), -log_probs.diagonal())


@given(
    cutoffs=st.sampled_from([(), (10, 20, 35)]),
    div_val=st.sampled_from([1, 2]),
    d_embed=st.sampled_from([24, 32]),
    tie_weights=st.booleans(),
    untied_biases=st.booleans(),
)
def test_the_config_counts_every_parameter(**changes):
    config = tiny_config(**changes)
    assert config.n_parameters == sum(p.numel() for p in TransformerXL(config).parameters())


@pytest.mark.parametrize("same_length", [True, False])
def test_cuts_matter_only_without_same_length(same_length):
    model = tiny_checkpoint(same_length=same_length).model()
    tokens = np.random.default_rng(0).integers(50, size=(1, 60))
    difference = np.abs(reference_nll(model, tokens, 3) - reference_nll(model, tokens, 8)).max()
    assert (difference < 1e-4) == same_length


def test_no_gradient_flows_through_the_memory():
    model = TransformerXL(tiny_config())
    first, second = (torch.randn(1, 4, 32, requires_grad=True) for _ in range(2))
    hidden, _ = model(second, model(first)[1])
    hidden[..., 0].sum().backward()
    assert first.grad is None
    assert second.grad.abs().sum() > 0


@pytest.mark.parametrize("pre_norm", [False, True])
def test_it_learns_a_sequence(pre_norm):
    torch.manual_seed(0)
    model = TransformerXL(tiny_config(cutoffs=(10, 30), div_val=2, pre_norm=pre_norm), dropout=0.01)
    optimiser, memory = torch.optim.Adam(model.parameters(), 5e-3), None
    for step in range(250):
        tokens = (7 * torch.arange(25 * step, 25 * step + 26)[None]) % 50
        hidden, memory = model(tokens[:, :-1], memory)
        loss = model.softmax.nll(hidden, tokens[:, 1:]).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.2 * math.log(50)
    assert all(parameter.grad is not None for parameter in model.parameters())


@torch.no_grad()
def test_the_vanilla_baseline_is_causal_and_sees_only_its_window():
    torch.manual_seed(0)
    model, tokens = VanillaTransformer(tiny_config()).eval(), torch.randint(50, (2, 20))
    torch.testing.assert_close(model(tokens)[:, :9], model(tokens[:, :9]))
    whole_window = model.softmax.log_probs(model(tokens[:, -8:])[:, -1])
    torch.testing.assert_close(model.next_log_probs(tokens, 8), whole_window)
    assert not torch.allclose(model.next_log_probs(tokens, 9), whole_window, atol=1e-4)


def test_the_vanilla_baseline_lacks_only_the_relative_weights():
    def sizes(model):
        return [p.numel() for name, p in model.named_parameters() if "position" not in name]

    relative = TransformerXL(tiny_config())
    expected = sum(sizes(relative)) - relative.content_bias.numel()
    assert sum(sizes(VanillaTransformer(tiny_config()))) == expected
