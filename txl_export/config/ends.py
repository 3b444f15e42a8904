"""The dense layers that may stand in place of the embedding or the softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from txl_export import limits
from txl_export.errors import InputError
from txl_export.limits import check_range

DenseActivation = Literal["none", "relu", "gelu", "gelu_tanh", "tanh"]


@dataclass(frozen=True)
class Dense:
    """activation(x W + b)"""

    inputs: int
    outputs: int
    activation: DenseActivation
    side: int = 0  # how many of its last inputs are the last columns of the chain's own input


def chain(
    end: str, inputs: int, widths: Sequence[int], activations: Sequence[DenseActivation],
    side: int = 0,
) -> list[Dense]:  # fmt: skip
    """The layers of the "input" or "output" end, checked."""
    check_range(f"the number of {end}_widths", len(widths), 0, limits.MAX_LAYERS)
    if len(activations) != len(widths):
        raise InputError(f"{end}_activations needs {len(widths)} entries, one per dense layer")
    layers: list[Dense] = []
    inputs -= check_range("side_inputs", side, 0, max(0, inputs - 1))
    for width, activation in zip(widths, activations, strict=True):
        check_choice(f"one of {end}_activations", activation, get_args(DenseActivation))
        outputs = check_range(f"one of {end}_widths", width, 1, limits.MAX_WIDTH)
        joining = side if len(layers) == len(widths) - 1 else 0
        layers.append(Dense(inputs + joining, outputs, activation, joining))
        inputs = outputs
    return layers


def named_columns(names: Sequence[str], sizes: Sequence[int], width: int) -> dict[str, slice]:
    """Consecutive runs of columns that cover the width, checked."""
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise InputError(f"output_names are {list(names)!r:.60}; give different, non-empty names")
    stops = list(accumulate(check_range("one of output_sizes", n, 1, width) for n in sizes))
    if len(sizes) != len(names) or (stops and stops[-1] != width):
        raise InputError(
            f"output_sizes are {list(sizes)!r:.60}; give one for each of {len(names)} "
            f"output_names, adding up to {width}"
        )
    return {
        name: slice(stop - size, stop) for name, size, stop in zip(names, sizes, stops, strict=True)
    }


def check_choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise InputError(f"{name} is {value!r:.40}; give one of {', '.join(allowed)}")
