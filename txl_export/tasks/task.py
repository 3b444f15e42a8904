"""What a bundle's manifest says about its inputs, and about the meaning of its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from txl_export import limits, optional
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams import Model

Pooling = Literal["last", "first", "mean", "max", "mean_sqrt", "weighted_mean", "none"]
Kind = Literal[
    "embed", "classify", "classify_many", "regress", "tag", "answer", "choose", "agent", "other"
]

HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class Task:
    """The manifest's "task". A key that it lacks has the default given here."""

    kind: Kind = "embed"
    pooling: str = "mean"  # as the model was trained; several are joined, as in "mean+max"
    labels: Sequence[str] = ()
    threshold: float | Sequence[float] = 0.5  # above which one of many classes applies

    # How the model's own tokenizer prepares a document.
    max_length: int | None = None
    truncation: str = "longest_first"  # or "only_first" or "only_second", of a pair
    truncation_side: str = "right"
    padding_side: str = "left"  # a question stands on the side away from the padding
    pad_id: int | None = None
    token_types: bool = True
    prompt: str = ""
    pools_prompt: bool = True

    # What runs on the host, after the graph. A step is "layer_norm", "normalize", or the activation
    # of a dense layer, and has its number in the names of its weights.
    steps: Sequence[str] = ()
    beams: int = 0  # how many starts XLNet's own head tries for an answer
    weights: dict[str, Floats] = field(default_factory=dict, repr=False)

    # Of an agent's first input columns.
    input_mean: Sequence[float] = ()
    input_deviation: Sequence[float] = ()

    @classmethod
    def of(cls, model: Model) -> Task:
        bundle, contract = model.bundle, model.bundle.contract
        if not model.backend.gives_hidden:
            raise InputError(
                f"on {model.backend.name}, this bundle gives only probabilities; choose another "
                "backend, or export with --output-kind hidden"
            )
        default = "other" if contract.config.output_widths else "embed"
        kind = bundle.manifest.task.get("kind", default)
        record: dict[str, Any] = {"kind": kind, "pooling": "mean" if kind == "embed" else "none"}
        record |= {k: v for k, v in bundle.manifest.task.items() if k in _FIELDS}
        if HEAD_FILE in bundle.manifest.files:
            safetensors = optional.require("safetensors.numpy", "this model's head", "safetensors")
            record["weights"] = safetensors.load_file(bundle.path(HEAD_FILE))
        with reading_task(bundle):
            task = cls(**record)
            limits.check_choice("kind", kind, get_args(Kind))
            width = len(task.head(np.ones(contract.hidden_width * len(poolings(task.pooling)))))
            if kind in ("classify", "classify_many", "tag") and len(task.labels) != width:
                raise ValueError("its labels don't fit the outputs")
            if kind == "answer" and not task.beams and width != 2:
                raise ValueError("an answer needs two outputs")
            task.scale(np.ones(contract.input_width - contract.config.side_inputs))
        return task

    def scale(self, vectors: NDArray[Any]) -> None:
        """Scales an agent's inputs in place, as they were scaled in training."""
        if self.input_mean:
            mean, deviation = self._scaling
            vectors[..., : len(mean)] = (vectors[..., : len(mean)] - mean) / deviation

    @cached_property
    def _scaling(self) -> NDArray[np.float64]:
        return np.array([self.input_mean, self.input_deviation], np.float64)

    def head(self, pooled: NDArray[Any]) -> Floats:
        """Returns what the steps make of a document's pooled outputs."""
        x = pooled
        for i, step in enumerate(self.steps):
            if step == "normalize":
                x = x / max(np.linalg.norm(x), 1e-12)
            elif step == "layer_norm":
                x = self.layer_norm(str(i), x, 1e-5)
            else:
                has_residual = f"{i}.residual.weight" in self.weights
                residual = self.linear(f"{i}.residual", x) if has_residual else 0
                x = _ACTIVATIONS[step](self.linear(str(i), x)) + residual
        return x.astype(np.float32, copy=False)

    def linear(self, name: str, x: NDArray[Any]) -> NDArray[Any]:
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def layer_norm(self, name: str, x: NDArray[Any], epsilon: float) -> NDArray[Any]:
        normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return normed * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def poolings(pooling: str) -> list[str]:
    parts = str(pooling).split("+")
    for part in parts:
        limits.check_choice("pooling", part, get_args(Pooling))
    return parts


def sigmoid(x: NDArray[Any]) -> NDArray[Any]:
    return 0.5 + 0.5 * np.tanh(x / 2)  # which never overflows


@contextmanager
def reading_task(bundle: Bundle) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the task in the manifest of {bundle.folder} is damaged ({error!s:.60}); "
            "export the bundle again"
        ) from error


_FIELDS = {entry.name for entry in fields(Task)}
_ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
