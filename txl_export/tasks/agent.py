"""A policy that acts in many environments at once, and keeps each one's memory."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export import limits
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams import Model
from txl_export.tasks.task import Task, reading_task

_KINDS = {"b": "booleans", "biu": "whole numbers", "biuf": "numbers"}  # by NumPy's letters


class Decision(NamedTuple):
    """One step's actions, logits and values, each with a row for each environment."""

    actions: NDArray[Any]  # ready for the environments
    logits: Floats  # for continuous actions, the means and then the log deviations
    values: Floats


class Agent:
    """Acts in many environments at once as RLlib's sampler does, and keeps each one's memory.

    It is greedy unless told to `sample`. One thread uses it at a time; agents may share a model.
    """

    def __init__(
        self, model: Model, environments: int = 1, *, sample: bool = False, seed: int | None = None
    ) -> None:
        self._task, contract = Task.of(model), model.bundle.contract
        if self._task.kind != "agent":
            raise InputError(f"{model.bundle.folder} is not an agent; export an RLlib policy")
        self.environments = limits.check_range("environments", environments, 1, limits.MAX_BATCH)
        with reading_task(model.bundle):
            record = model.bundle.manifest.task
            self._observations = _space(record["observations"])
            self._actions = _space(record["actions"])
            self._n_actions = record["previous_actions"]
            self._n_rewards = record["previous_rewards"]
            self._reward_limit = record.get("reward_limit")
            # An input is the observation, then the previous actions, then the previous rewards.
            observed = self._observations.width
            acted = observed + self._n_actions * self._actions.width
            widths = (acted + self._n_rewards, self._actions.n_logits + 1)
            if widths != (contract.input_width, contract.hidden_width):
                raise ValueError("its spaces don't fit the network")

        self._inputs = np.zeros((environments, 1, contract.input_width), np.float32)
        self._observed, self._past_actions, self._past_rewards = np.split(
            self._inputs[:, 0], [observed, acted], axis=1
        )
        # Before an episode, RLlib takes every action to have been 0, and so one-hot if a choice.
        self._no_action = self._flat(np.zeros((1, *self._actions.shape), np.int64))[0]
        # Its sampler shows a policy each action and reward one step late, so they wait here first.
        self._last_action = np.empty((environments, self._actions.width), np.float32)
        self._last_reward = np.empty((environments, 1), np.float32)
        self._starting = np.ones(environments, bool)
        self._lengths = np.ones(environments, np.int64)
        self._random = np.random.default_rng(seed) if sample else None
        self._pool = model.backend.pool
        self._slots: list[Any] = [None] * environments
        self.reset()

    def act(self, observations: Any, rewards: ArrayLike | None = None) -> Decision:
        """Takes one step. `rewards` are for the last actions; only policies that read them need them.

        Bad input is refused before any memory changes. After an interrupt, such as Ctrl-C, `reset`.
        """
        self._observations.write(observations, self._observed)
        self._task.scale(self._observed)
        if not np.isfinite(self._observed).all():
            raise InputError(
                "the observations hold NaN or infinity, which would spoil the memory; remove them"
            )
        if self._n_rewards:
            self._remember_rewards(rewards)
        outputs = self._pool.step(self._slots, self._inputs, self._lengths).hidden()[:, 0].copy()
        logits = outputs[:, :-1]
        chosen = self._actions.choose(logits, self._random)
        if self._n_actions:
            _push(self._past_actions, self._last_action, self._flat(chosen))
        return Decision(self._actions.for_environment(chosen), logits, outputs[:, -1])

    def reset(self, which: ArrayLike | None = None) -> None:
        """Starts a new episode in one environment, in those that a mask marks, or in all."""
        count = self.environments
        if which is None:
            rows = list(range(count))
        elif isinstance(which, int | np.integer) and not isinstance(which, bool):
            rows = [limits.check_range("the environment to reset", which, 0, count - 1)]
        else:  # zeros and ones could be a mask or indices, so only booleans will do
            rows = np.flatnonzero(_batch(which, count, (), "b", "episodes' ends")).tolist()
        for row in rows:
            self._slots[row] = self._pool.take()
        self._past_actions[rows] = np.tile(self._no_action, self._n_actions)
        self._last_action[rows], self._starting[rows] = self._no_action, True
        self._past_rewards[rows] = self._last_reward[rows] = 0

    def _remember_rewards(self, rewards: ArrayLike | None) -> None:
        if rewards is None and not self._starting.all():
            raise InputError("this policy reads its rewards; give those of the last actions")
        if rewards is not None:
            given = _batch(rewards, self.environments, (), "biuf", "rewards")
            # A reward that comes with an episode's first observation belongs to the one before.
            latest = np.where(self._starting, 0, given).astype(np.float32)
            if not np.isfinite(latest).all():
                raise InputError("the rewards hold NaN or infinity; remove them")
            if limit := self._reward_limit:
                latest = np.sign(latest) if limit == "sign" else latest.clip(-limit, limit)
            _push(self._past_rewards, self._last_reward, latest[:, None])
        self._starting[:] = False

    def _flat(self, actions: NDArray[Any]) -> Floats:
        rows = np.empty((len(actions), self._actions.width), np.float32)
        self._actions.write(actions, rows)
        return rows


def _push(history: Floats, waiting: Floats, latest: Floats) -> None:
    """The oldest entry is first, and drops out."""
    width = latest.shape[1]
    history[:, :-width] = history[:, width:]
    history[:, -width:], waiting[:] = waiting, latest


class BoxSpace:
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
        rows[:] = _batch(values, len(rows), self.shape, "biuf").reshape(rows.shape)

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


class DiscreteSpace:
    """A Discrete or a MultiDiscrete. Its flat form is one-hot."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.shape, self._start = tuple(record["shape"]), int(record.get("start", 0))
        self._sizes = np.array(record["sizes"], np.int64).reshape(math.prod(self.shape))
        self._offsets = self._sizes.cumsum() - self._sizes
        self._columns = _runs(self._sizes.tolist())
        self.width = self.n_logits = int(self._sizes.sum())

    def write(self, values: Any, rows: Floats) -> None:
        given = _batch(values, len(rows), self.shape, "biu").reshape(len(rows), -1)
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

    def for_environment(self, chosen: NDArray[Any]) -> NDArray[Any]:
        return chosen


class CompositeSpace:
    """A Tuple or a Dict, of a batch for each part, as Gymnasium's vector environments give it."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        spaces = [_space(part) for part in record["parts"]]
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


def _space(record: Mapping[str, Any]) -> Any:
    """A space writes a batch of values as rows of `width`. One of actions also chooses them."""
    return {"parts": CompositeSpace, "choices": DiscreteSpace}.get(record["kind"], BoxSpace)(record)


def _batch(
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
