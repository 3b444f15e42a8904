"""The user's choice of how to sample, checked, with its random numbers."""

from __future__ import annotations

import math

import numpy as np

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.backends.draws import Rule, Uniforms
from txl_export.errors import InputError


class Sampler:
    """Temperature first, then top-k, then top-p. Temperature 0 is greedy; top-k 0 is off."""

    def __init__(
        self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not is_number(temperature) or not 0 <= temperature < math.inf:
            raise InputError(
                f"the temperature is {temperature!r}; give 0 for greedy, or a positive number"
            )
        if not is_number(top_p) or not 0 < top_p <= 1:
            raise InputError(f"top-p is {top_p!r}; give a number above 0 and at most 1")
        limits.check_range("top-k", top_k, 0, limits.MAX_VOCAB)
        if seed is not None:
            limits.check_range("the seed", seed, 0, 2**64 - 1)
        greedy = temperature == 0
        self._rule = Rule(max(float(temperature), 1e-30), 1 if greedy else int(top_k), float(top_p))
        self._seed, self._uniforms = seed, Uniforms(seed)

    def sample(self, distribution: Distribution) -> int:
        return distribution.sample(self._rule, self._uniforms)

    def _restarted(self) -> Sampler:
        """One with the same settings, at the start of its seed."""
        rule = self._rule
        return Sampler(rule.temperature, rule.top_k, rule.top_p, self._seed)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)
