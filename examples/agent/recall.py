"""A task that needs memory: a cue shows once, and every later step pays for naming it."""

import numpy as np
from numpy.typing import NDArray

CUES, LONGEST = 4, 12
Observation = NDArray[np.float32]


class Recall:
    """An observation is the cue (one-hot at first, then zeros) and two columns of noise."""

    def reset(self, seed: int | None) -> Observation:
        self._random = np.random.default_rng(seed)
        self._cue, self._step = int(self._random.integers(CUES)), 0
        self._length = int(self._random.integers(4, LONGEST + 1))
        return self._observe()

    def step(self, action: int) -> tuple[Observation, float, bool]:
        """The next observation, the reward and whether that was the end. The best return is 1."""
        reward = (self._step > 0 and action == self._cue) / (self._length - 1)
        self._step += 1
        return self._observe(), float(reward), self._step == self._length

    def _observe(self) -> Observation:
        cue = np.eye(CUES)[self._cue] * (self._step == 0)
        return np.append(cue, self._random.uniform(-0.1, 0.1, 2)).astype(np.float32)
