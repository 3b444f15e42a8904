"""A policy that acts in many environments at once, and keeps each one's memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export import limits
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.streams import Model
from txl_export.tasks.spaces import action_space_of, batch_of, space_of
from txl_export.tasks.task import Task, reading_task


class Decision(NamedTuple):
    actions: NDArray[Any]  # ready for the environments
    logits: Floats  # for continuous actions, the means and then the log deviations
    values: Floats


class Agent:
    """One thread uses it at a time; agents may share a model. It is greedy unless told to sample."""

    def __init__(
        self, model: Model, environments: int = 1, *, sample: bool = False, seed: int | None = None
    ) -> None:
        self._task, contract = Task.of(model), model.bundle.contract
        if self._task.kind != "agent":
            raise InputError(f"{model.bundle.folder} is not an agent; export an RLlib policy")
        self.environments = limits.check_range("environments", environments, 1, limits.MAX_BATCH)
        with reading_task(model.bundle):
            record = model.bundle.manifest.task
            self._observations = space_of(record["observations"])
            self._actions = action_space_of(record["actions"])
            self._n_actions, self._n_rewards = (
                record["previous_actions"],
                record["previous_rewards"],
            )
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
        blank = self._flat(np.zeros((1, *self._actions.shape), np.int64))
        self._past_actions[:] = self._no_actions = np.tile(blank[0], self._n_actions)
        self._starting = np.ones(environments, bool)
        self._lengths = np.ones(environments, np.int64)
        self._random = np.random.default_rng(seed) if sample else None
        self._pool = model.backend.pool
        self._slots = [self._pool.take() for _ in range(environments)]

    def act(self, observations: Any, rewards: ArrayLike | None = None) -> Decision:
        """One step. `rewards` are for the last actions, and only policies that read them need them.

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
            _push(self._past_actions, self._flat(chosen))
        return Decision(self._actions.for_environment(chosen), logits, outputs[:, -1])

    def reset(self, which: ArrayLike | None = None) -> None:
        """Start a new episode in one environment, in those that a mask marks, or in all."""
        count = self.environments
        if which is None:
            rows = list(range(count))
        elif isinstance(which, int | np.integer) and not isinstance(which, bool):
            rows = [limits.check_range("the environment to reset", which, 0, count - 1)]
        else:  # zeros and ones could be a mask or indices, so only booleans will do
            rows = np.flatnonzero(batch_of(which, count, (), "b", "episodes' ends")).tolist()
        for row in rows:
            self._slots[row] = self._pool.take()
            self._past_actions[row], self._past_rewards[row] = self._no_actions, 0
            self._starting[row] = True

    def _remember_rewards(self, rewards: ArrayLike | None) -> None:
        if rewards is None and not self._starting.all():
            raise InputError("this policy reads its rewards; give those of the last actions")
        if rewards is not None:
            given = batch_of(rewards, self.environments, (), "biuf", "rewards")
            # A reward that comes with an episode's first observation belongs to the one before.
            latest = np.where(self._starting, 0, given).astype(np.float32)
            if not np.isfinite(latest).all():
                raise InputError("the rewards hold NaN or infinity; remove them")
            if limit := self._reward_limit:
                latest = np.sign(latest) if limit == "sign" else latest.clip(-limit, limit)
            _push(self._past_rewards, latest[:, None])
        self._starting[:] = False

    def _flat(self, actions: NDArray[Any]) -> Floats:
        rows = np.empty((len(actions), self._actions.width), np.float32)
        self._actions.write(actions, rows)
        return rows


def _push(history: Floats, latest: Floats) -> None:
    """The oldest entry is first, and drops out."""
    width = latest.shape[1]
    history[:, :-width] = history[:, width:]
    history[:, -width:] = latest
