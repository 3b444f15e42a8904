"""The description of a model, and what the reference makes of its options."""

import json

import pytest
import torch

from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint, tiny_config
from txl_export.bundle import Contract
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.model.reference import TransformerXL

ADAPTIVE = {"cutoffs": (10, 20), "div_val": 2, "tie_weights": False}


@pytest.mark.parametrize("changes", [{}, ADAPTIVE, FORK, XLNET, AGENT, {"vocab_size": 0}])
def test_the_weight_table_is_the_references(changes):
    config = tiny_config(**changes)
    weights = TransformerXL(config).state_dict()
    assert list(weight_table(config).items()) == [(k, t.shape) for k, t in weights.items()]
    assert ModelConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_only_options_in_use_are_listed():
    """Saved states hash this list."""
    assert tiny_config(activation="relu", input_widths=[]).options() == {}
    assert tiny_config(activation="gelu", pre_norm=True).options() == {"activation": "gelu"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swish"}, "give one of relu, gelu, gelu_tanh"),
        ({"gated": 1}, "true or false"),
        ({"bidirectional": True}, "same_length needs attention in one direction"),
        (AGENT | {"vocab_size": 9}, "give vocab_size 0"),
        (AGENT | {"d_input": 0, "side_inputs": 0}, "both or neither"),
        (AGENT | {"input_widths": (24, 30)}, "end the widths with d_model"),
        (AGENT | {"input_activations": ("tanh",)}, "needs 2 entries"),
        (AGENT | {"output_activations": ("softmax",)}, "one of output_activations"),
        (AGENT | {"output_widths": (0,)}, "one of output_widths"),
        (AGENT | {"output_sizes": (2, 1)}, "adding up to 4"),
        (AGENT | {"output_names": ("a", "a")}, "different"),
    ],
)
def test_a_description_that_makes_no_sense_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        tiny_config(**changes)


def test_the_contract_follows_the_ends():
    agent, xlnet = (Contract.default(tiny_config(**changes)) for changes in (AGENT, XLNET))
    assert (agent.inputs[0].shape[-1], agent.outputs[0].shape[-1]) == (5, 4)
    assert agent.config.named_outputs == {"logits": slice(0, 3), "value": slice(3, 4)}
    assert (xlnet.input, xlnet.output, xlnet.inputs[-1].name) == ("tokens", "hidden", "token_types")
    with pytest.raises(InputError, match="no vocabulary"):
        Contract(agent.config, 8)
    with pytest.raises(InputError, match="doesn't predict"):
        Contract(tiny_config(bidirectional=True, same_length=False), 8)


def test_two_directions_and_token_types_one_pair_at_a_time():
    model = tiny_checkpoint(**XLNET | {"n_layers": 1}).model().double()
    attention, (u, v), s = model.layers[0].attention, model.biases_of(0), model.type_bias_of(0)
    x = torch.randn(9, 32, dtype=torch.float64, generator=torch.manual_seed(0))
    types = torch.tensor([0, 0, 0, 0, 1, 1, 0, 2, 1])
    _, memory = model(x[None, :3], None, torch.ones(1, 3, dtype=torch.int64))
    outputs = []
    attention.register_forward_hook(lambda *call: outputs.append(call[-1][0]))
    model(x[None, 3:], memory, types[None, 3:])

    keys, values = attention.key_value(x).view(9, 2, 2, 16).unbind(1)
    for i in range(3, 9):
        q, scores = attention.query(x[i]).view(2, 16), []
        for j in range(9):
            angles = max(-4, min(i - j, 4)) * model.inv_freq
            r = attention.position(torch.cat([angles.sin(), angles.cos()])).view(2, 16)
            kind = attention.type_embedding[int(types[i] != types[j])]
            scores.append(((q + u) * keys[j] + (q + v) * r + (q + s) * kind).sum(-1) / 4)
        attended = (torch.stack(scores).softmax(0)[..., None] * values).sum(0)
        torch.testing.assert_close(outputs[0][i - 3], attention.output(attended.flatten()))
