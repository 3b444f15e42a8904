"""RLlib's GTrXL policies (`use_attention`, for PyTorch), as Ray 2.61 saves and runs them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims, Plan, joined
from txl_export.checkpoints.contents import Contents, json_in
from txl_export.checkpoints.families.rllib_spaces import agent_task
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.settings import Options, Settings, build_config
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table

NAME = "rllib"

_STATE, _RECORD = "policy_state.pkl", "rllib_checkpoint.json"
_BLOCK = "gtrxl.attention_layers."  # even numbers are attention, and odd ones feed-forward
_HEADS = ("_logits_branch._model.0", "_value_branch._model.0")
_LAYER = {
    **dict.fromkeys(("pre_norm", "untied_biases", "zero_start"), True),
    **dict.fromkeys(("gated", "attention_relu", "feed_forward_relu"), True),
    # So that a longer segment gives what acting does: each step sees the last mem_len.
    **dict.fromkeys(("same_length", "inclusive_window"), True),
    "vocab_size": 0,
    "segment_len": 1,
}
_ACTIVATIONS = {"linear": "none", "none": "none", "relu": "relu", "tanh": "tanh", "gelu": "gelu"}
_ENCODERS = {
    "_convs.": "a convolutional encoder (VisionNetwork)",
    "post_fc_stack.": "an encoder for each part of its observation (ComplexInputNetwork)",
}
_ATTENTION = {
    "attention.qkv": "_layer._qkv_layer._model.0.weight",
    "attention.position.weight": "_layer._pos_proj._model.0.weight",
    "attention.output.weight": "_layer._linear_layer._model.0.weight",
    "norm.weight": "_layer._input_layernorm.weight",
    "norm.bias": "_layer._input_layernorm.bias",
}
_FEED_FORWARD = {
    "feed_forward.norm.weight": "_layer.0.weight",
    "feed_forward.norm.bias": "_layer.0.bias",
    "feed_forward.expand.weight": "_layer.1._model.0.weight",
    "feed_forward.contract.weight": "_layer.2._model.0.weight",
}


def locate(path: Path) -> Path | None:
    """In a policy's own folder, or in an algorithm's, which holds one for each policy."""
    folder = path.parent if path.name in (_RECORD, "algorithm_state.pkl") else path
    if not (folder / _RECORD).is_file():
        return None
    found = [*folder.glob(_STATE), *sorted(folder.glob(f"policies/*/{_STATE}"))]
    if len(found) > 1:
        raise InputError(
            f"{folder} holds {len(found)} policies; name one, such as {found[0].parent}"
        )
    if found:
        return found[0]
    if json_in(folder, _RECORD).get("format") == "msgpack":
        raise InputError(
            f"{folder} is in RLlib's msgpack format; save it as cloudpickle, the default"
        )
    raise InputError(
        f"{folder} has no {_STATE}; give a checkpoint of RLlib's old API stack, which has the GTrXL"
    )


def recognises(contents: Contents) -> bool:
    """Any policy, so that one without a GTrXL is told so."""
    return "policy_spec" in contents.extras and contents.prefix == "weights."


def load(contents: Contents, options: Options) -> Checkpoint:
    recorded = fields_of(fields_of(contents.extras["policy_spec"]).get("config"))
    model, claims = fields_of(recorded.get("model")), Claims(contents)
    _refuse_other_models(contents, recorded, model)
    encoder = [f"_hidden_layers.{i}._model.0" for i in range(claims.count("_hidden_layers."))]
    inputs = [*encoder, "gtrxl.linear_layer._model.0"]
    try:
        task, observed, history = agent_task(contents.extras, model)
        memory = {"mem_len": model["attention_memory_inference"]}
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{contents.path} doesn't describe its policy as Ray 2.61 does ({error!r:.60}); "
            "restore the policy in that release and save it again"
        ) from error
    ends = {
        "d_input": observed + history,
        "side_inputs": history,
        "input_widths": [claims.shape_of(f"{name}.weight", rank=2)[0] for name in inputs],
        "input_activations": [_activation(model) for _ in encoder] + ["none"],
    }
    config = build_config(_LAYER | _sizes(claims) | memory | ends | options.settings)
    claims.ignore(r"_value_branch_separate\..*")  # built, but the GTrXL's own head gives the value
    weights = claims.read_all(_plan(claims, config, inputs), config)
    return Checkpoint(
        config, weights, NAME, str(contents.path), "evaluation", has_head=False, task=task
    )


def _refuse_other_models(
    contents: Contents, recorded: Mapping[str, Any], model: Mapping[str, Any]
) -> None:
    causes = {
        "was trained with TensorFlow": recorded.get("framework") in ("tf", "tf2"),
        "has a custom_model": model.get("custom_model"),
        "has a custom_action_dist": model.get("custom_action_dist"),
        "has an LSTM": model.get("use_lstm"),
        "has no GTrXL": not contents.has(_BLOCK),
        **{f"has {encoder}": contents.has(prefix) for prefix, encoder in _ENCODERS.items()},
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        raise InputError(
            f"the policy in {contents.path} {cause}, which is not supported; give a PyTorch "
            "policy with use_attention and the fully connected encoder"
        )


def _activation(model: Mapping[str, Any]) -> str:
    key = "fcnet_activation" if model.get("fcnet_hiddens") else "post_fcnet_activation"
    if (activation := _ACTIVATIONS.get(str(model.get(key)).lower())) is None:
        raise InputError(
            f"an encoder with {key} {model[key]!r:.40} is not supported; "
            "give a policy with tanh, relu, GELU or linear"
        )
    return activation


def _sizes(claims: Claims) -> Settings:
    n_heads, d_head = claims.shape_of(f"{_BLOCK}0._layer._uvar", rank=2)
    d_inner, d_model = claims.shape_of(f"{_BLOCK}1._layer.1._model.0.weight", rank=2)
    logits = claims.shape_of(f"{_HEADS[0]}.weight", rank=2)[0]
    return {
        "n_layers": claims.count(_BLOCK) // 2,
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": d_head,
        "d_inner": d_inner,
        "output_widths": [logits + 1],
        "output_activations": ["none"],
        "output_names": ["logits", "value"],
        "output_sizes": [logits, 1],
    }


def _plan(claims: Claims, config: ModelConfig, inputs: list[str]) -> Plan:
    d_model, by_head = config.d_model, (config.n_heads, config.d_head)
    blocks = [(f"{_BLOCK}{2 * i}.", f"{_BLOCK}{2 * i + 1}.") for i in range(config.n_layers)]
    shapes = weight_table(config)
    names = {
        f"inputs.{i}.{part}": f"{name}.{part}"
        for i, name in enumerate(inputs)
        for part in ("weight", "bias")
    }
    frequencies = [f"{first}_layer._rel_pos_embedding.inverse_freq" for first, _ in blocks]
    plan = {"inv_freq": claims.claim(*frequencies, shape=shapes["inv_freq"])}
    for ours, theirs in (("content_bias", "_uvar"), ("position_bias", "_vvar")):
        each = [claims.claim(f"{first}_layer.{theirs}", shape=by_head) for first, _ in blocks]
        plan[ours] = joined(each, -1, *by_head)
    for i, (first, second) in enumerate(blocks):
        layer = f"layers.{i}."
        shapes[f"{layer}attention.qkv"] = (3 * config.d_attention, d_model)
        names |= {layer + ours: first + theirs for ours, theirs in _ATTENTION.items()}
        names |= {layer + ours: second + theirs for ours, theirs in _FEED_FORWARD.items()}
        plan |= _gate(claims, f"{layer}gate", f"{first}_fan_in_layer", d_model)
        plan |= _gate(claims, f"{layer}feed_forward.gate", f"{second}_fan_in_layer", d_model)
        for bias in (f"{layer}feed_forward.expand.bias", f"{layer}feed_forward.contract.bias"):
            plan[bias] = partial(torch.zeros, shapes[bias])
    for part, rest in (("weight", (d_model,)), ("bias", ())):
        heads = zip(_HEADS, config.output_sizes, strict=False)
        each = [claims.claim(f"{head}.{part}", shape=(size, *rest)) for head, size in heads]
        plan[f"outputs.0.{part}"] = joined(each, -1, *rest)
    return plan | {ours: claims.claim(names[ours], shape=shapes[ours]) for ours in names}


def _gate(claims: Claims, ours: str, theirs: str, d_model: int) -> Plan:
    matrices = {"branch": ("w_r", "w_z", "w_h"), "stream": ("u_r", "u_z"), "reset": ("u_h",)}
    claim = partial(claims.claim, shape=(d_model, d_model), transposed=True)
    bias, zeros = claims.claim(f"{theirs}._bias_z", shape=(d_model,)), torch.zeros(d_model)
    return {
        f"{ours}.{part}.weight": joined([claim(f"{theirs}._{n}") for n in names], -1, d_model)
        for part, names in matrices.items()
    } | {f"{ours}.branch.bias": lambda: torch.cat([zeros, -bias(), zeros])}
