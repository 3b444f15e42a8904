"""Build profiles: the shapes that an engine takes and is tuned for, and the builder's budget."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export import limits, resources
from txl_export.bundle import Contract
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.storage.jsonfile import read_json
from txl_export.tensorrt.manifest import Shapes, whole_io

PARITY_BATCH = 2  # an engine that took fewer streams could never be checked
MAX_ELEMENTS = 2**31 - 1  # TensorRT's limit for most tensors
_RANGES = {
    "opt_batch": (1, limits.MAX_BATCH),
    "max_batch": (1, limits.MAX_BATCH),
    **dict.fromkeys(("min_length", "opt_length", "max_length"), (1, MAX_ELEMENTS)),
    "workspace_mib": (1, 2**20),
    "optimization_level": (0, 5),
    "sm": (70, 999),
    "max_streams": (2, 2**20),
}


@dataclass(frozen=True)
class BuildProfile:
    """The sizes that an engine takes and is tuned for. A profile file has the same keys."""

    description: str = ""
    opt_batch: int = 1
    max_batch: int = 8
    opt_length: int | None = None  # the bundle's segment length
    one_token_profile: bool = True  # a second set of kernels, tuned for generation
    workspace_mib: int | None = None  # all of the GPU's memory
    optimization_level: int | None = None  # the builder's own default
    sm: int | None = None  # the chip that the profile is for
    max_streams: int | None = None  # in a plugin engine's pool, idle ones included
    min_length: int | None = None  # these two are for a fused ONNX file; a bundle has its own
    max_length: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if getattr(self, name) is not None or getattr(BuildProfile, name) is not None:
                limits.check_range(name, getattr(self, name), low, high)
        if not isinstance(self.one_token_profile, bool):
            raise InputError(f"one_token_profile is {self.one_token_profile!r}; give true or false")
        if self.opt_batch > self.max_batch:
            raise InputError(
                f"opt_batch is {self.opt_batch}, over max_batch of {self.max_batch}; raise max_batch"
            )

    @property
    def streams(self) -> int:
        """How many streams a plugin engine's pool may hold."""
        return max(self.max_streams or max(256, 16 * self.max_batch), self.max_batch, PARITY_BATCH)

    def shapes(self, contract: Contract, *, whole: bool = True) -> list[Shapes]:
        """Returns the optimisation profiles. The general one comes first: a runtime defaults to it."""
        if self.min_length or self.max_length:
            raise InputError("a bundle sets its own lengths; export it with --max-segment-len")
        batches = self.opt_batch, max(self.max_batch, PARITY_BATCH)
        built = contract if whole else dataclasses.replace(contract, output="hidden")
        _check_volume(built, batches[1])
        longest = contract.max_segment_len
        general = Shapes(*batches, contract.check_segment_len(self.opt_length), longest)
        if self.one_token_profile and general.opt_length > 1:
            return [general, Shapes(*batches, 1, 1)]
        return [general]


def profile_names() -> list[str]:
    return sorted(path.stem for path in resources.PROFILES.glob("*.json"))


def load_profile(profile: BuildProfile | Location = "default", **changes: Any) -> BuildProfile:
    """Returns a shipped profile by name, or a JSON file's, with those `changes` that aren't None."""
    stored = profile if isinstance(profile, BuildProfile) else _read(profile)
    given = {name: value for name, value in changes.items() if value is not None}
    # One batch size on its own moves the other out of its way.
    if "max_batch" in given:
        given.setdefault("opt_batch", max(1, min(stored.opt_batch, given["max_batch"])))
    elif "opt_batch" in given:
        given["max_batch"] = max(stored.max_batch, given["opt_batch"])
    return dataclasses.replace(stored, **given)


def _read(profile: Location) -> BuildProfile:
    path = resources.PROFILES / f"{profile}.json" if profile in profile_names() else Path(profile)
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise InputError(
            f"there is no profile {str(profile)!r}; give a JSON file or one of {', '.join(profile_names())}"
        )
    values, known = read_json(path), [field.name for field in dataclasses.fields(BuildProfile)]
    if unknown := sorted(set(values) - set(known)):
        raise InputError(f"{path} has an unknown key {unknown[0]!r}; use only {', '.join(known)}")
    try:
        return BuildProfile(**values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _check_volume(contract: Contract, max_batch: int) -> None:
    inputs, outputs = whole_io(contract)
    for spec in inputs + outputs:
        per_stream = math.prod(spec.sized(1, contract.max_segment_len))
        if max_batch * per_stream > MAX_ELEMENTS:
            most = MAX_ELEMENTS // per_stream
            remedy = f"give --max-batch {most} or less, or " if most >= PARITY_BATCH else ""
            raise InputError(
                f"at batch {max_batch}, {spec.name} would pass TensorRT's limit of 2^31 elements; "
                f"{remedy}export with shorter lengths"
            )
