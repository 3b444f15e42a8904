"""What a request to the Python form holds, and what it gets back.

The server batches only requests that name the same inputs, so all three are required, and whatever
is optional travels as JSON in one of them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.streams import Controls

# name: type and size, where -1 is any
INPUTS = {"text": ("string", 1), "ids": ("int64", -1), "options": ("string", 1)}
OUTPUTS = {"nll": ("float32", -1), "generated_ids": ("int64", -1), "generated_text": ("string", 1)}

MAX_REQUEST_TOKENS = 65_536  # read or generated
MAX_TEXT_BYTES = 16 * MAX_REQUEST_TOKENS
_MAX_OPTIONS_BYTES, _MAX_STOPS, _MAX_STOP_LENGTH = 65_536, 64, 256
_KINDS = {
    "true or false": (bool,),
    "a whole number": (int,),
    "a number": (int, float),
    "a list of strings": (list,),
    "a list of tokens": (list,),
    "an object from ids to numbers": (dict,),
}
_OPTIONS = {
    "flush": "true or false", "score": "true or false", "max_tokens": "a whole number",
    "temperature": "a number", "top_k": "a whole number", "top_p": "a number",
    "seed": "a whole number", "stop": "a list of strings", "repetition_penalty": "a number",
    "presence_penalty": "a number", "frequency_penalty": "a number", "banned": "a list of tokens",
    "stop_tokens": "a list of tokens", "logit_bias": "an object from ids to numbers",
}  # fmt: skip


@dataclass(frozen=True)
class Request:
    stream: Hashable
    start: bool = False
    end: bool = False
    text: bytes = b""
    ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    options: bytes = b""


@dataclass
class Reply:
    nll: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    ids: list[int] = field(default_factory=list)
    text: str = ""
    final: bool = True  # false for all but the last part of a streamed reply


@dataclass(frozen=True)
class Options:
    flush: bool = False
    score: bool = True
    max_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    banned: Sequence[int | str] = ()
    stop_tokens: Sequence[int | str] = ()
    logit_bias: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: bytes) -> Options:
        """The sampler and the controls check the ranges of their own options."""
        values = _json_object(text)
        for name, value in values.items():
            if name not in _OPTIONS:
                raise InputError(f"there is no option {name!r:.40}; use {', '.join(_OPTIONS)}")
            if type(value) not in _KINDS[_OPTIONS[name]]:
                raise InputError(f"{name} is {value!r:.40}; give {_OPTIONS[name]}")
        options = cls(**values)
        limits.check_range("max_tokens", options.max_tokens, 0, MAX_REQUEST_TOKENS)
        check_stops(options.stop)
        return options


def controls_of(options: Any, log_probs: int | None = None) -> Controls:
    """From a request to either server, since they name these options alike."""
    if not all(re.fullmatch(r"[0-9]{1,9}", token) for token in options.logit_bias):
        raise InputError('logit_bias has a key that is no id; give one like {"50": -1.5}')
    return Controls(
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        bias={int(token): value for token, value in options.logit_bias.items()},
        banned=options.banned,
        stop_tokens=options.stop_tokens,
        log_probs=log_probs,
    )


def check_stops(stops: Sequence[str]) -> Sequence[str]:
    if len(stops) > _MAX_STOPS or not all(
        isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops
    ):
        raise InputError(
            f"the stop strings can't be used; give at most {_MAX_STOPS}, "
            f"each of 1 to {_MAX_STOP_LENGTH} characters"
        )
    return stops


def _json_object(text: bytes) -> dict[str, Any]:
    limits.check_range("the length of the options", len(text), 0, _MAX_OPTIONS_BYTES)
    try:
        # An integer too long for any option becomes a float, so that nothing later overflows.
        values = json.loads(text or "{}", parse_int=lambda s: int(s) if len(s) <= 20 else float(s))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise InputError('the options are not a JSON object; give one like {"max_tokens": 20}')
    return values
