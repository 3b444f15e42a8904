"""An agent's observations as vectors, and its outputs as actions. Everything has a batch axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle.memory import Floats
from txl_export.errors import InputError

_KINDS = {"b": "booleans", "biu": "whole numbers", "biuf": "numbers"}  # by NumPy's letters


class Space(ABC):
    width: int  # of one value's flat form

    @abstractmethod
    def write(self, values: Any, rows: Floats) -> None:
        """Flatten a batch of values into `rows`, [batch, width]."""


class ActionSpace(Space):
    shape: tuple[int, ...]
    n_logits: int

    @abstractmethod
    def choose(self, logits: Floats, random: np.random.Generator | None) -> NDArray[Any]:
        """A sample or, with no generator, the likeliest; as the network later sees it."""

    def for_environment(self, chosen: NDArray[Any]) -> NDArray[Any]:
        return chosen


class Numbers(ActionSpace):
    """A Box. As actions, its logits are the means and then the log deviations of a Gaussian."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.shape, self._rescaled = tuple(record["shape"]), record.get("rescaled")
        self.width = math.prod(self.shape)
        self.n_logits = 2 * self.width
        self._bounds = None
        if "low" in record:
            bounds = np.array([record["low"], record["high"]], np.float32)
            self._bounds = bounds.reshape(2, *self.shape)

    def write(self, values: Any, rows: Floats) -> None:
        rows[:] = batch_of(values, len(rows), self.shape, "biuf").reshape(rows.shape)

    def choose(self, logits: Floats, random: np.random.Generator | None) -> NDArray[Any]:
        chosen = logits[:, : self.width].copy()
        if random is not None:
            chosen += np.exp(logits[:, self.width :]) * random.standard_normal(chosen.shape)
        return chosen.reshape(-1, *self.shape)

    def for_environment(self, chosen: NDArray[Any]) -> NDArray[Any]:
        if self._bounds is None:
            return chosen
        low, high = self._bounds
        if self._rescaled:  # the network's range is -1 to 1
            chosen = low + (chosen + 1) * (high - low) / 2
        return np.minimum(np.maximum(chosen, low), high)


class Choices(ActionSpace):
    """A Discrete or a MultiDiscrete. Its flat form is one-hot."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.shape, self._start = tuple(record["shape"]), int(record.get("start", 0))
        self._sizes = np.array(record["sizes"], np.int64).reshape(math.prod(self.shape))
        self._offsets = self._sizes.cumsum() - self._sizes
        self._columns = _runs(self._sizes.tolist())
        self.width = self.n_logits = int(self._sizes.sum())

    def write(self, values: Any, rows: Floats) -> None:
        given = batch_of(values, len(rows), self.shape, "biu").reshape(len(rows), -1)
        choices = given.astype(np.int64) - self._start
        if (outside := (choices < 0) | (choices >= self._sizes)).any():
            raise InputError(
                f"the observation {given[outside][0]} is outside its space; "
                "give one that the agent's environment could give"
            )
        rows[:] = 0
        rows[np.arange(len(rows))[:, None], choices + self._offsets] = 1

    def choose(self, logits: Floats, random: np.random.Generator | None) -> NDArray[Any]:
        scores = logits if random is None else logits + random.gumbel(size=logits.shape)
        if not self.shape:
            return scores.argmax(axis=1)
        chosen = [scores[:, columns].argmax(axis=1) for columns in self._columns]
        return np.stack(chosen, axis=1).reshape(-1, *self.shape)


class Parts(Space):
    """A Tuple or a Dict, of a batch for each part, as Gymnasium's vector environments give it."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        spaces = [space_of(part) for part in record["parts"]]
        widths = [space.width for space in spaces]
        self._parts = list(zip(record["keys"], spaces, _runs(widths), strict=True))
        self.width = sum(widths)

    def write(self, values: Any, rows: Floats) -> None:
        for key, space, columns in self._parts:
            try:
                part = values[key]
            except (LookupError, TypeError) as error:
                raise InputError(
                    f"the observations lack the part {key!r}; give a dict or a tuple that has a "
                    "batch for each part"
                ) from error
            space.write(part, rows[:, columns])


def space_of(record: Mapping[str, Any]) -> Space:
    return Parts(record) if record["kind"] == "parts" else action_space_of(record)


def action_space_of(record: Mapping[str, Any]) -> ActionSpace:
    return Choices(record) if record["kind"] == "choices" else Numbers(record)


def batch_of(
    values: Any, batch: int, shape: tuple[int, ...], kinds: str, name: str = "observations"
) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(values, object)
    if array.shape != (batch, *shape) or array.dtype.kind not in kinds:
        raise InputError(
            f"the {name} are {array.dtype} of shape {list(array.shape)}; give "
            f"{_KINDS[kinds]} of shape {[batch, *shape]}, "
            "one row for each environment"
        )
    return array


def _runs(widths: list[int]) -> list[slice]:
    return [slice(stop - n, stop) for n, stop in zip(widths, accumulate(widths), strict=True)]
