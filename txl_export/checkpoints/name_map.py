"""A fork's tensor names, as the user gives them in JSON. A star stands for a layer's number."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from txl_export.checkpoints.settings import check_keys
from txl_export.errors import InputError
from txl_export.model import DenseActivation

ATTENTION = ("qkv", "query", "key", "value", "key_value", "position", "output", "attention_norm")
GATES = ("attention_gate", "feed_forward_gate")
LAYER_PARTS = (*ATTENTION, "expand", "contract", "feed_forward_norm", *GATES)
GATE_PARTS = ("Wr", "Wz", "Wg", "Ur", "Uz", "Ug", "bg")  # each within a gate

_PARTS = (*LAYER_PARTS, "u", "v", "final_norm", "embedding", "head", "head_bias")
_TASK_KEYS = ("pooling", "labels", "multi_label")
_OTHER_KEYS = ("inputs", "outputs", "weights", "transposed", "ignore", "sinusoids", "settings")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "sinusoids": ("halves", "interleaved"),
    "pooling": ("last", "first", "mean", "max", "none"),
    "multi_label": (False, True),
}
# DataParallel and its relatives, torch.compile, FSDP and activation checkpointing.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


@dataclass(frozen=True)
class DenseStep:
    """Dense layers side by side. They share their input, unless each carries on a branch."""

    layers: tuple[str, ...]
    activation: str = "none"
    continues_branches: bool = False


@dataclass(frozen=True)
class NameMap:
    parts: dict[str, str] = field(default_factory=dict)
    gate_parts: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # by the reference model's own names
    inputs: tuple[DenseStep, ...] | None = None  # in place of the embedding
    outputs: tuple[DenseStep, ...] | None = None  # in place of the softmax
    output_names: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    interleaved: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)  # what a head's outputs mean

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> NameMap:
        check_keys(
            values, (*_PARTS, *GATE_PARTS, *_OTHER_KEYS, *_TASK_KEYS), "the map has the unknown key"
        )
        for key, allowed in _CHOICES.items():
            if values.get(key, allowed[0]) not in allowed:
                raise _wrong(key, values[key], f"one of {', '.join(map(json.dumps, allowed))}")
        outputs, output_names = _steps("outputs", values.get("outputs"))
        inputs, input_names = _steps("inputs", values.get("inputs"))
        if input_names:
            raise _wrong("inputs", values["inputs"], "one chain of layers")
        parts = {key: _name(key, values[key]) for key in _PARTS if key in values}
        for key in LAYER_PARTS:
            if parts.get(key, "*").count("*") != 1:
                raise _wrong(key, parts[key], "a name with one * for the layer's number")
        return cls(
            parts,
            {key: _name(key, values[key]) for key in GATE_PARTS if key in values},
            {key: _name(key, name) for key, name in _object(values, "weights").items()},
            inputs,
            outputs,
            output_names,
            tuple(_name("transposed", name) for name in _listed(values.get("transposed", []))),
            tuple(_name("ignore", name) for name in _listed(values.get("ignore", []))),
            values.get("sinusoids") == "interleaved",
            _object(values, "settings"),
            {key: values[key] for key in _TASK_KEYS if key in values},
        )

    @property
    def layer_parts(self) -> list[str]:
        """Returns the names of the layer's parts, which only a fork has to give."""
        return [self.parts[part] for part in LAYER_PARTS if part in self.parts]

    def source_of(self, weight: str) -> str | None:
        """The tensor that "weights" gives for one of the reference model's."""
        if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", weight):
            theirs = self.weights.get(f"layers.*.{layer[2]}")
            return theirs and theirs.replace("*", layer[1])
        return self.weights.get(weight)

    def renamed(self, rename: Callable[[str], str]) -> NameMap:
        def chain(steps: tuple[DenseStep, ...] | None) -> tuple[DenseStep, ...] | None:
            return steps and tuple(
                dataclasses.replace(step, layers=tuple(map(rename, step.layers))) for step in steps
            )

        return dataclasses.replace(
            self,
            parts={part: rename(name) for part, name in self.parts.items()},
            weights={ours: rename(name) for ours, name in self.weights.items()},
            inputs=chain(self.inputs),
            outputs=chain(self.outputs),
        )


def _steps(key: str, value: object) -> tuple[tuple[DenseStep, ...] | None, tuple[str, ...]]:
    """From layers, each perhaps followed by its activation, and then perhaps named branches."""
    if value is None:
        return None, ()
    items = _listed(value)
    named = items.pop() if items and isinstance(items[-1], Mapping) else {}
    trunk = _chain(key, items)
    branches = [_chain(key, _listed(branch)) for branch in named.values()]
    activations = {tuple(step.activation for step in branch) for branch in branches}
    if len(activations) > 1 or [] in branches:
        raise _wrong(key, value, "branches with the same number of layers and the same activations")
    for depth, steps in enumerate(zip(*branches, strict=True)):
        trunk.append(DenseStep(tuple(s.layers[0] for s in steps), steps[0].activation, depth > 0))
    return tuple(trunk), tuple(named)


def _chain(key: str, items: list[Any]) -> list[DenseStep]:
    steps: list[DenseStep] = []
    for item in items:
        if item in get_args(DenseActivation) and steps:
            steps[-1] = DenseStep(steps[-1].layers, item)
        else:
            steps.append(DenseStep((_name(key, item),)))
    return steps


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _name(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or value.count("*") > 4:
        raise _wrong(key, value, "the name of a layer or a tensor")
    return value.strip()


def _object(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(values.get(key, {}), Mapping):
        raise _wrong(key, values[key], "a JSON object")
    return dict(values.get(key, {}))


def _wrong(key: str, value: object, wanted: str) -> InputError:
    return InputError(f"the map's {key} is {value!r:.80}; give {wanted}")
