"""The result of a parity run, and the tolerances that decide it."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from numpy.typing import NDArray

from txl_export.bundle import Memory
from txl_export.bundle.memory import Ints
from txl_export.tasks import TableComparison

# On relative errors. fp32's is far above rounding, and far below a wrong convention. The next three
# are 32 roundings, to allow for errors that add up over a few hundred operations: of 2^-11, 2^-8,
# and 2^-7 since int8 weights lie within 64 of zero. int4's is under the error of a state that is
# missing (1) or unrelated (1.4).
TOLERANCES = {"fp32": 1e-4, "fp16": 0.016, "bf16": 0.125, "int8": 0.25, "int4": 0.9}
# For a memory that is kept in a coarser format than the bundle's. Its int8 uses all 8 bits.
MEMORY_TOLERANCES = {"fp32": 1e-4, "fp16": 0.016, "bf16": 0.125, "int8": 0.125}
# In nats for each token: about what raises perplexity by 1%.
DIVERGENCE_LIMIT = 0.01


@dataclass(frozen=True)
class Errors:
    """Relative errors are near 1.4 for unrelated values. NaN means that something wasn't finite."""

    max_abs: float  # in nats, for log-probabilities
    output: float  # RMS error over the standard deviation of the reference's outputs
    memory: list[float]  # for each layer, the worst state's RMS error over the memory's RMS
    top1: float  # the share of positions at which both favour the same token


@dataclass(frozen=True)
class Divergence:
    """From the reference with the same rounded weights, on text that the model finds likely."""

    nats: float  # KL for each token; without a vocabulary, the mean squared relative error
    limit: float
    top1: float
    tokens: int
    worst_segment: int

    @property
    def passed(self) -> bool:
        return self.nats <= self.limit


@dataclass(frozen=True)
class SegmentResult:
    index: int
    lengths: list[int]
    drift: Errors  # the backend on its own memory
    one_step: Errors | None  # the backend on the reference's memory


@dataclass(frozen=True)
class Failure:
    """The first miss, with what it takes to run that step again."""

    segment: int
    kind: str  # "one-step", "drift", or "divergence", whose segments are the likely text's
    layer: int | None  # None: the memories are right and the output is not
    error: float
    tolerance: float
    memories: Callable[[], list[Memory]] = field(repr=False)
    inputs: NDArray[Any] = field(repr=False)
    lengths: Ints = field(repr=False)
    expected: Callable[[], dict[str, NDArray[Any]]] = field(repr=False)
    token_types: Ints | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Agreement:
    """How the reference or a backend compared with what the user's own code gave."""

    name: str  # the file's, or the module's
    kind: str  # "losses" or "outputs"
    judged: str  # "the reference", or a backend's name
    measure: str  # "largest" or "RMS"
    error: float
    tolerance: float
    positions: int
    gap: str | None = None  # what a match leaves unchecked
    remedy: str | None = None  # after a miss
    settings: list[dict[str, Any]] = field(default_factory=list)  # sets of changes that each match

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
        flags = list(map(as_flags, self.settings))
        return {"passed": self.passed, "summary": self.summary, **asdict(self), "flags": flags}


def as_flags(changes: dict[str, Any]) -> str:
    """The lengths have flags of their own, which win over --set."""

    def flag(name: str, value: Any) -> str:
        if name == "same_length":
            return "--same-length" if value else "--no-same-length"
        if name in ("mem_len", "clamp_len"):
            return f"--{name.replace('_', '-')} {value}"
        return f"--set {name}={value if isinstance(value, str) else json.dumps(value)}"

    return " ".join(flag(*change) for change in changes.items())


@dataclass(frozen=True)
class ParityReport:
    """How one backend compared with the reference. `passed` also covers the `others`."""

    backend: str
    device: str
    precision: str
    reference: str  # "eager" or "recorded"
    reference_detail: str
    tolerance: float
    turnovers: float | None
    random_weights: bool
    segments: list[SegmentResult]
    failure: Failure | None
    reference_nll: float | None
    backend_nll: float | None
    memory_precision: str | None = None
    files: list[str] = field(default_factory=list)  # those of the bundle that the backend ran
    tokens: int = 0  # how many the losses are a mean of
    text_tokens: int | None = None  # those of a given text, after its first
    text_covered: int | None = None  # how many of those are among `tokens`
    divergence: Divergence | None = None
    against: list[Agreement] = field(default_factory=list)
    assumed: str | None = None  # the settings that nothing checked, if there is no `against`
    notes: list[str] = field(default_factory=list)
    table: TableComparison | None = None
    others: list["ParityReport"] = field(default_factory=list)  # the bundle's other forms

    @property
    def passed(self) -> bool:
        return (
            self.failure is None
            and all(a.passed for a in self.against)
            and all(o.passed for o in self.others)
        )

    @property
    def max_abs_error(self) -> float:
        errors = [segment.drift.max_abs for segment in self.segments]
        return math.nan if any(map(math.isnan, errors)) else max(errors)

    @property
    def perplexity_change(self) -> float | None:
        """As a share of the reference's perplexity."""
        if self.reference_nll is None or self.backend_nll is None:
            return None
        return math.expm1(min(self.backend_nll - self.reference_nll, 700))

    @property
    def summary(self) -> str:
        if missed := [agreement for agreement in self.against if not agreement.passed]:
            return f"FAILED: {missed[0].summary}"
        if (failure := self.failure) is None:
            refills = (
                ""
                if self.turnovers is None
                else f", refilling the memory {self.turnovers:.1f} times"
            )
            return (
                f"passed against the {self.reference} reference: largest error "
                f"{self.max_abs_error:.1e} over {len(self.segments)} segments{refills}"
            )
        if failure.kind == "divergence":
            return (
                f"FAILED against the {self.reference} reference, with the same rounded weights, on "
                f"likely text: divergence {failure.error:.2g} is over {failure.tolerance:.2g}"
            )
        place = (
            "the last layer's output"
            if failure.layer is None
            else f"layer {failure.layer}'s memory"
        )
        miss = f"{failure.kind} error {failure.error:.1e} is over {self.tolerance:g}"
        return (
            f"FAILED against the {self.reference} reference at segment {failure.segment}, in {place}: "
            f"{'a value is NaN' if math.isnan(failure.error) else miss}"
        )

    def to_dict(self) -> dict[str, Any]:
        derived = "passed", "summary", "max_abs_error", "perplexity_change"
        failure = self.failure and {
            k: getattr(self.failure, k) for k in ("segment", "layer", "kind", "error")
        }
        return {name: getattr(self, name) for name in (*derived, *vars(self))} | {
            "failure": failure,
            "divergence": self.divergence and asdict(self.divergence),
            "table": self.table and asdict(self.table),
            "against": [agreement.to_dict() for agreement in self.against],
            "segments": [asdict(segment) for segment in self.segments],
            "others": [other.to_dict() for other in self.others],
        }
