"""The verdict on the user's own outputs, and the search for settings that would give them."""

from __future__ import annotations

import heapq
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

import numpy as np

import txl_export as txl
from txl_export.backends import Backend
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.model import Activation, ModelConfig, weight_table
from txl_export.parity.against import OwnOutputs

Changes = dict[str, Any]

OWN_TOLERANCE = 1e-4
_SWITCHES = "pre_norm final_norm scale_embeddings attention_relu feed_forward_relu zero_start "
_SWITCHES += "same_length inclusive_window reversed_clusters"
_EPSILONS, _PUBLISHED_CLAMPS = (1e-5, 1e-6, 1e-12, 1e-3, 1e-4), {400, 820, 1000}
# Single changes are all tried. The first two bound the search among combinations.
_MOST_TRIALS, _MOST_SECONDS, _MOST_ANSWERS = 400, 60, 3


@dataclass
class Agreement:
    """Says how the reference or a backend compared with what the user's own code gave."""

    name: str  # the file's, or the module's
    kind: str  # "losses" or "outputs"
    positions: int
    gap: str | None  # what a match leaves unchecked
    judged: str  # "the reference", or a backend's name
    measure: str  # "largest" or "RMS"
    error: float
    tolerance: float
    remedy: str | None = None  # after a miss
    settings: list[Changes] = field(default_factory=list)  # sets of changes that each match

    @classmethod
    def of(cls, own: OwnOutputs, config: ModelConfig, *verdict: Any) -> Agreement:
        needed, gap = config.mem_len + 2 * own.segment_len + 1, None
        if config.mem_len and own.length - own.segment_len <= config.mem_len:
            gap = f"rows of under {needed:,} tokens don't check the whole memory"
        kind = "outputs" if own.targets is None else "losses"
        return cls(own.name, kind, int(own.known.any(-1).sum()), gap, *verdict)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def summary(self) -> str:
        subject, error = f"the {self.kind} of {self.name}", f"{self.measure} error {self.error:.1e}"
        if not self.passed:
            return f"{self.judged} misses {subject}: {error} is over {self.tolerance:.2g}; {self.remedy}"
        gap = f"; {self.gap}" if self.gap else ""
        return f"{self.judged} matches {subject}: {error} over {self.positions:,} positions{gap}"

    def to_dict(self) -> dict[str, Any]:
        flags = list(map(_as_flags, self.settings))
        return {"passed": self.passed, "summary": self.summary, **asdict(self), "flags": flags}


def judge_reference(
    checkpoint: txl.Checkpoint, contract: Contract, own: OwnOutputs, *, search: bool = True
) -> Agreement:
    """Runs in fp32, whatever the bundle's precision, so that rounding can't hide a wrong setting."""
    from txl_export.model.reference import TransformerXL
    from txl_export.parity.live import as_backend

    start, tolerance = checkpoint.config, (own.tolerance or OWN_TOLERANCE) * own.scale
    longest = max(start.segment_len, own.segment_len)

    def reference(config: ModelConfig) -> Backend:
        weights = {name: checkpoint.weights[name] for name in weight_table(config)}
        model = TransformerXL.from_weights(config, weights)
        return as_backend(model, replace(contract, config=config, max_segment_len=longest))

    def run_trial(config: ModelConfig) -> _Trial | None:
        has_weights = weight_table(config).keys() <= checkpoint.weights.keys()
        return _try(reference(config), own, row, tolerance) if has_weights else None

    errors = own.errors(got := own.run(reference(start)))
    found = Agreement.of(own, start, "the reference", "largest", float(errors.max()), tolerance)
    row = int(errors.max(axis=(1, 2)).argmax())
    if found.passed or not search:
        return found
    found.remedy = _slip_in_recording(own, got, tolerance)
    found.settings = [] if found.remedy else _search(start, own, run_trial)
    if found.settings:
        flags = ", or with ".join(map(_as_flags, found.settings))
        found.remedy = f"they match if you export with {flags}"
    found.remedy = found.remedy or (
        f"no setting that was tried matches, and row {row} first misses at position "
        f"{(errors[row].max(axis=-1) > tolerance).argmax()}; check that both have the same weights "
        "and segment length, and that your code ran in eval mode and in float32"
    )
    return found


def judge_backend(backend: Backend, own: OwnOutputs, tolerance: float, alone: bool) -> Agreement:
    """Uses parity's own measure and tolerance. `alone`: the reference couldn't be judged first."""
    backend.contract.check_segment_len(own.segment_len)
    error = math.sqrt(np.square(own.errors(own.run(backend))[own.known], dtype=np.float64).mean())
    exact = own.tolerance or OWN_TOLERANCE
    allowed = max(tolerance, exact) * max(own.scale, float(own.values[own.known].std()))
    found = Agreement.of(own, backend.contract.config, backend.name, "RMS", error, allowed)
    found.remedy = "the reference matches, so try another backend or a higher precision"
    if alone:
        found.remedy = "to search for the setting, run this with torch and --checkpoint"
    if alone and tolerance > exact:
        found.gap = "without the checkpoint, rounding this coarse can hide a wrong setting"
    return found


def assumptions(config: ModelConfig) -> str:
    """Lists the settings that no weight shows, but for the lengths."""
    names = ["activation", "pre_norm", "norm_eps", "zero_start"]
    names += ["scale_embeddings"] * bool(config.vocab_size)
    names += ["inclusive_window"] * config.same_length
    names += ["reversed_clusters"] * (len(config.cutoffs) > 1)
    names += [name for name in ("attention_relu", "feed_forward_relu") if getattr(config, name)]
    return _as_flags({name: getattr(config, name) for name in names}).replace("--set ", "")


def _as_flags(changes: Changes) -> str:
    """The lengths have flags of their own, which win over --set."""

    def flag(name: str, value: Any) -> str:
        if name == "same_length":
            return "--same-length" if value else "--no-same-length"
        if name in ("mem_len", "clamp_len"):
            return f"--{name.replace('_', '-')} {value}"
        return f"--set {name}={value if isinstance(value, str) else json.dumps(value)}"

    return " ".join(flag(*change) for change in changes.items())


def _slip_in_recording(own: OwnOutputs, got: Floats, tolerance: float) -> str | None:
    if own.targets is None:
        return None
    theirs = own.values
    slips = {
        "its nll holds log-probabilities; negate them": (got, -theirs),
        "its nll is in bits; multiply it by ln 2": (got, theirs * math.log(2)),
        "it has the same losses in another order; give the adaptive softmax keep_order=True, and "
        "store them row by row": (np.sort(got, axis=None), np.sort(theirs, axis=None)),
    }
    return next((s for s, (a, b) in slips.items() if np.abs(a - b).max() <= tolerance), None)


@dataclass(frozen=True, order=True)
class _Trial:
    """Nearer sorts first: a later first miss, and then a smaller error in that segment."""

    segments_left: int
    log_error: float
    first_miss: int = field(compare=False)
    config: ModelConfig = field(compare=False)


def _try(backend: Backend, own: OwnOutputs, first_row: int, tolerance: float) -> _Trial:
    """Stops at the first miss, so that most trials cost a single segment."""
    left, logs = -(-own.length // own.segment_len) * len(own.values), list[float]()
    for row in dict.fromkeys([first_row, *range(len(own.values))]):
        for span, got in own.segments(backend, row):
            errors = own.errors(got, (row, span)).max(axis=-1)
            logs.append(float(np.log(errors + tolerance / 100).mean()))
            if (misses := errors > tolerance).any():
                position = span.start + int(misses.argmax())
                return _Trial(left - len(logs) + 1, logs[-1], position, backend.contract.config)
    return _Trial(0, float(np.mean(logs)), own.length, backend.contract.config)


def _search(
    start: ModelConfig, own: OwnOutputs, run: Callable[[ModelConfig], _Trial | None]
) -> list[Changes]:
    """Returns the smallest sets of changes that match, going on from the nearest trial so far."""

    def changes(config: ModelConfig) -> Changes:
        return {k: value for k, value in vars(config).items() if value != getattr(start, k)}

    def needed(config: ModelConfig) -> Changes:
        for name in changes(config):
            for without in _variants(config, {name: [getattr(start, name)]}):
                if (trial := run(without)) and not trial.segments_left:
                    config = without
        return changes(config)

    deadline, tried = time.monotonic() + _MOST_SECONDS, {start}
    nearest = list(filter(None, [run(start)]))
    while nearest and len(tried) < _MOST_TRIALS and time.monotonic() < deadline:
        last = heapq.heappop(nearest)
        for config in _variants(last.config, _choices(last, own)):
            if config not in tried and (trial := run(config)):
                tried.add(config)
                heapq.heappush(nearest, trial)
        if matches := sorted(t for t in nearest if not t.segments_left)[:_MOST_ANSWERS]:
            answers = [needed(match.config) for match in matches]
            fewest = min(map(len, answers))
            return [a for i, a in enumerate(answers) if len(a) == fewest and a not in answers[:i]]
    return []


def _choices(trial: _Trial, own: OwnOutputs) -> Changes:
    """Returns the values worth trying for each setting."""
    config, lengths = trial.config, set[int]()
    # A length that is too long in our settings first shows just past the user's own. With a zero
    # start it shows at once, so the first miss says nothing of it.
    for at in [trial.first_miss] + [config.mem_len] * config.zero_start:
        lengths |= {at // 2, *range(at - min(own.segment_len, 8), at + 3)}
        lengths |= {at - at % unit for unit in (own.segment_len, 10, 16, 100, 128)}
    lengths = {n for n in lengths if n > 0}
    farthest = own.length + config.mem_len * config.zero_start
    is_encoder = own.targets is None and not config.has_softmax
    switches = _SWITCHES.split() + ["bidirectional"] * is_encoder
    return {name: [not getattr(config, name)] for name in switches} | {
        "activation": get_args(Activation),
        "norm_eps": _EPSILONS,
        "clamp_len": sorted(n for n in {-1} | lengths | _PUBLISHED_CLAMPS if n < farthest),
        "mem_len": sorted({0, *lengths, 2 * config.mem_len, own.length}),
    }


def _variants(config: ModelConfig, choices: Changes) -> Iterator[ModelConfig]:
    for name, values in choices.items():
        for value in values:
            with suppress(InputError):  # such as same_length with no memory
                yield replace(config, **{name: value})
