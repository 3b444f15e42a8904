"""RLlib's GTrXL policies (`use_attention`, for PyTorch), and what Ray 2.61 does around them."""

import base64
import io
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.formats.pickles import fields_of, python_value
from txl_export.checkpoints.layout import FamilyLayout, read_model
from txl_export.checkpoints.name_map import DenseStep
from txl_export.errors import InputError

Plain = dict[str, Any]

_BLOCK = "gtrxl.attention_layers."  # even numbers are attention, and odd ones feed-forward
_LAYER = {
    **dict.fromkeys(("pre_norm", "untied_biases", "zero_start"), True),
    **dict.fromkeys(("gated", "attention_relu", "feed_forward_relu"), True),
    # So that a longer segment gives what acting does: each step sees the last mem_len.
    **dict.fromkeys(("same_length", "inclusive_window"), True),
    "segment_len": 1,
}
_ACTIVATIONS = {"linear": "none", "none": "none", "relu": "relu", "tanh": "tanh", "gelu": "gelu"}
_ENCODERS = {
    "_convs.": "a convolutional encoder (VisionNetwork)",
    "post_fc_stack.": "an encoder for each part of its observation (ComplexInputNetwork)",
}
# Each part's block within a layer, and its name there.
_PARTS = {
    "qkv": (0, "_layer._qkv_layer._model.0"),
    "position": (0, "_layer._pos_proj._model.0"),
    "output": (0, "_layer._linear_layer._model.0"),
    "attention_norm": (0, "_layer._input_layernorm"),
    "u": (0, "_layer._uvar"),
    "v": (0, "_layer._vvar"),
    "attention_gate": (0, "_fan_in_layer"),
    "feed_forward_norm": (1, "_layer.0"),
    "expand": (1, "_layer.1._model.0"),
    "contract": (1, "_layer.2._model.0"),
    "feed_forward_gate": (1, "_fan_in_layer"),
}
_GATE = {"Wr": "_w_r", "Wz": "_w_z", "Wg": "_w_h", "Ur": "_u_r", "Uz": "_u_z", "Ug": "_u_h"}
_ATARI_RAM = (128,)  # RLlib takes any observation of this shape for bytes, and scales it
_SMALL_NUMBER = 1e-6
_FILTER, _CLIP = "MeanStdObservationFilterAgentConnector", "ClipRewardAgentConnector"
_PREPROCESSOR = "ObsPreprocessorConnector"
_KNOWN_CONNECTORS = {
    *(_FILTER, f"Concurrent{_FILTER}", _CLIP, _PREPROCESSOR),
    *("StateBufferConnector", "ViewRequirementAgentConnector"),
}


def load(claims: Claims) -> Checkpoint:
    contents = claims.contents
    recorded = fields_of(fields_of(contents.extras["policy_spec"]).get("config"))
    model = fields_of(recorded.get("model"))
    _refuse_other_models(contents, recorded, model)
    try:
        task, observed, history = _agent_task(contents.extras, model)
        sizes = {"mem_len": model["attention_memory_inference"], "side_inputs": history}
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{contents.path} doesn't describe its policy as Ray 2.61 does ({error!r:.60}); "
            "restore the policy in that release and save it again"
        ) from error
    encoder = [f"_hidden_layers.{i}._model.0" for i in range(claims.count("_hidden_layers."))]
    inputs = [DenseStep((name,), _activation(model)) for name in encoder]
    claims.name_map = replace(
        claims.name_map,
        inputs=(*inputs, DenseStep(("gtrxl.linear_layer._model.0",))),
        outputs=(DenseStep(("_logits_branch._model.0", "_value_branch._model.0")),),
        output_names=("logits", "value"),
        gate_parts=_GATE | {"bg": "_bias_z"},
        transposed=tuple(_GATE.values()),
    )
    claims.ignore(r"_value_branch_separate\..*")  # built, but the GTrXL's own head gives the value
    firsts = range(0, claims.count(_BLOCK), 2)
    parts = {
        k: [f"{_BLOCK}{i + block}.{name}" for i in firsts] for k, (block, name) in _PARTS.items()
    }
    config, weights = read_model(
        claims, FamilyLayout(parts), _LAYER | sizes | claims.options.settings
    )
    if config.d_input != observed + history:
        raise InputError(f"the spaces in {contents.path} don't fit its network; restore the file")
    return claims.checkpoint((config, weights), "evaluation", has_head=False, task=task)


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


def _agent_task(state: Mapping[str, Any], model: Mapping[str, Any]) -> tuple[Plain, int, int]:
    """Returns the task, and how many of the network's inputs are the observation and the history."""
    spec = state["policy_spec"]
    connectors = dict(state.get("connector_configs", {}).get("agent", ("", []))[1])
    if unknown := connectors.keys() - _KNOWN_CONNECTORS:
        raise InputError(
            f"the connector {min(unknown)!r:.60} is not supported; give a policy without it"
        )
    space = spec["observation_space"]
    original = space.get("original_space", space)["space"]
    observations, atari_ram = _observations(original)
    actions, action_width = _actions(spec["action_space"]["space"], spec["config"])
    counts = {
        f"previous_{name}": limits.check_range(
            key := f"attention_use_n_prev_{name}", model.get(key) or 0, 0, limits.MAX_WIDTH
        )
        for name in ("actions", "rewards")
    }
    task = {"kind": "agent", "observations": observations, "actions": actions, **counts}
    if clip := connectors.get(_CLIP):
        task["reward_limit"] = "sign" if clip["sign"] else float(clip["limit"] or 0)

    scaled = 128.0 * np.array(atari_ram) * (_PREPROCESSOR in connectors)
    mean, deviation = scaled, np.maximum(scaled, 1)
    if found := connectors.get(_FILTER) or connectors.get(f"Concurrent{_FILTER}"):
        filter_mean, filter_deviation = _filter(found, space["space"])
        mean, deviation = mean + deviation * filter_mean, deviation * filter_deviation
    elif spec["config"].get("observation_filter", "NoFilter") != "NoFilter":
        raise InputError(
            "this policy's observation_filter isn't saved with it; give a policy with "
            "MeanStdFilter or NoFilter, saved by a release of Ray that has connectors"
        )
    if mean.any() or (deviation != 1).any():
        task |= {"input_mean": mean.tolist(), "input_deviation": deviation.tolist()}
    history = counts["previous_actions"] * action_width + counts["previous_rewards"]
    return task, len(atari_ram), history


def _observations(space: Plain) -> tuple[Plain, list[bool]]:
    """Its description and, for each column of its flat form, whether that is Atari's RAM."""
    match space["space"]:
        case "box" | "multi-binary":
            given = python_value(space["shape"] if "shape" in space else space["n"])
            sizes = given if isinstance(given, list | tuple) else [given]
            shape = [int(python_value(size)) for size in sizes]
            width = limits.check_range("a Box's size", math.prod(shape), 1, limits.MAX_WIDTH)
            return {"kind": "numbers", "shape": shape}, [tuple(shape) == _ATARI_RAM] * width
        case "discrete" | "multi-discrete":
            choices = _choices(space)
            return choices | {"start": int(space.get("start", 0))}, [False] * sum(choices["sizes"])
        case "tuple" | "dict":
            given = space["spaces"]
            keys = list(given) if isinstance(given, dict) else list(range(len(given)))
            parts = [_observations(given[key]) for key in keys]
            # RLlib sorts an observation's keys, though not its space's, wherever that fits.
            if [_observations(given[key]) for key in sorted(keys)] == parts:
                keys.sort()
            described = {"kind": "parts", "keys": keys, "parts": [part for part, _ in parts]}
            return described, [column for _, columns in parts for column in columns]
    raise InputError(
        f"observations from a {space['space']!r:.30} space are not supported; give a policy "
        "with Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Tuple or a Dict"
    )


def _actions(space: Plain, config: Mapping[str, Any]) -> tuple[Plain, int]:
    """Its description, and how many inputs one previous action takes."""
    if space["space"] in ("discrete", "multi-discrete"):
        choices = _choices(space)
        return choices, sum(choices["sizes"])
    if space["space"] != "box" or np.dtype(space["dtype"]).kind != "f":
        kind = "box of integers" if space["space"] == "box" else space["space"]
        raise InputError(
            f"actions from a {kind!r:.30} space are not supported; give a policy with Discrete, "
            "MultiDiscrete or a Box of floats"
        )
    low, high = _unpacked(space["low"]), _unpacked(space["high"])
    rescaled = bool(config.get("normalize_actions") and np.isfinite([low, high]).all())
    actions = {"kind": "numbers", "shape": list(low.shape), "rescaled": rescaled}
    if rescaled or config.get("clip_actions"):  # JSON has no infinity
        bounds = np.nan_to_num(np.array([low.ravel(), high.ravel()], np.float32))
        actions |= {"low": bounds[0].tolist(), "high": bounds[1].tolist()}
    return actions, low.size


def _choices(space: Plain) -> Plain:
    sizes = _unpacked(space["nvec"]) if "nvec" in space else np.array(space["n"])
    limits.check_range("a space's number of choices", int(sizes.sum()), 1, limits.MAX_WIDTH)
    return {"kind": "choices", "shape": list(sizes.shape), "sizes": sizes.ravel().tolist()}


def _filter(saved: Plain, space: Plain) -> tuple[NDArray[Any], NDArray[Any]]:
    if saved["clip"] or saved["no_preprocessor"] or not (saved["demean"] and saved["destd"]):
        raise InputError(
            "this policy's MeanStdFilter has settings that are not supported; give one with "
            "RLlib's own settings and preprocessors"
        )
    if np.dtype(space["dtype"]).kind != "f":  # RLlib would round the filter's results
        raise InputError("a MeanStdFilter on integers is not supported; give a policy with floats")
    (statistics,) = saved["running_stats"]
    count = statistics["num_pushes"]
    variance = _unpacked(statistics["sum_sq_diff_array"]) * (count > 1) / max(count - 1, 1)
    return _unpacked(statistics["mean_array"]), np.sqrt(variance.clip(0)) + _SMALL_NUMBER


def _unpacked(text: str) -> NDArray[Any]:
    """RLlib keeps small arrays as .npy files, compressed and in base 64."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), 16 * limits.MAX_WIDTH)
        return np.load(io.BytesIO(data), allow_pickle=False)
    except (zlib.error, EOFError) as error:
        raise ValueError("an array is malformed") from error
