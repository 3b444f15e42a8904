"""What RLlib does around a policy's network, as the plain data that `outputs.Agent` follows."""

import base64
import io
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.checkpoints.formats.arrays import array_of
from txl_export.errors import InputError

Plain = dict[str, Any]

_ATARI_RAM = (128,)  # RLlib takes any observation of this shape for bytes, and scales it
_SMALL_NUMBER = 1e-6
_FILTER, _CLIP = "MeanStdObservationFilterAgentConnector", "ClipRewardAgentConnector"
_PREPROCESSOR = "ObsPreprocessorConnector"
_KNOWN_CONNECTORS = {
    *(_FILTER, f"Concurrent{_FILTER}", _CLIP, _PREPROCESSOR),
    *("StateBufferConnector", "ViewRequirementAgentConnector"),
}


def agent_task(state: Mapping[str, Any], model: Mapping[str, Any]) -> tuple[Plain, int, int]:
    """The task, and how many of the network's inputs are the observation and the history."""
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
            shape = _numbers(space["shape"] if "shape" in space else space["n"])
            width = limits.check_range(
                "an observation's size", math.prod(shape), 1, limits.MAX_WIDTH
            )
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


def _numbers(value: Any) -> list[int]:
    """A shape, which may be or hold NumPy's integers."""
    if isinstance(value, list | tuple):
        return [number for item in value for number in _numbers(item)]
    return [int(n) for n in np.array(value if isinstance(value, int) else array_of(value)).flat]


def _unpacked(text: str) -> NDArray[Any]:
    """RLlib keeps small arrays as .npy files, compressed and in base 64."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), 16 * limits.MAX_WIDTH)
        return np.load(io.BytesIO(data), allow_pickle=False)
    except (zlib.error, EOFError) as error:
        raise ValueError("an array is malformed") from error
