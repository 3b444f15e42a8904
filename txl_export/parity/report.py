"""The result of a parity run, and the tolerances that decide it."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from txl_export.parity.agreement import Agreement
from txl_export.parity.compare import Divergence, Failure, SegmentResult
from txl_export.tasks import TableComparison

# On relative errors. fp32's is far above rounding, and far below a wrong convention. The next three
# are 32 roundings, to allow for errors that add up over a few hundred operations: of 2^-11, 2^-8,
# and 2^-7 since int8 weights lie within 64 of zero. int4's is under the error of a state that is
# missing (1) or unrelated (1.4).
TOLERANCES = {"fp32": 1e-4, "fp16": 0.016, "bf16": 0.125, "int8": 0.25, "int4": 0.9}
# For a memory that is kept in a coarser format than the bundle's. Its int8 uses all 8 bits.
MEMORY_TOLERANCES = {"fp32": 1e-4, "fp16": 0.016, "bf16": 0.125, "int8": 0.125}
DIVERGENCE_LIMIT = 0.01  # in nats for each token: about what raises perplexity by 1%


@dataclass(kw_only=True)
class ParityReport:
    """Says how one backend compared with the reference, and holds the bundle's `others`."""

    backend: str
    device: str
    precision: str
    memory_precision: str | None
    files: list[str]  # those of the bundle that the backend ran
    random_weights: bool
    reference: str  # "eager" or "recorded"
    reference_detail: str
    tolerance: float
    turnovers: float | None
    segments: list[SegmentResult]
    failure: Failure | None
    reference_nll: float | None
    backend_nll: float | None
    tokens: int  # how many those losses are a mean of
    text_tokens: int | None = None  # those of a given text, after its first
    text_covered: int | None = None  # how many of those are among `tokens`
    unknown: int = 0  # the text's words that the vocabulary lacks
    divergence: Divergence | None = None
    against: list[Agreement] = field(default_factory=list)
    assumed: str | None = None  # the settings that nothing checked, if there is no `against`
    notes: list[str] = field(default_factory=list)
    table: TableComparison | None = None
    others: list[ParityReport] = field(default_factory=list)  # the bundle's other forms

    @property
    def passed(self) -> bool:
        """Says whether every check passed, here and in the `others`."""
        matched = all(agreement.passed for agreement in self.against)
        return not self.failure and matched and all(other.passed for other in self.others)

    @property
    def max_abs_error(self) -> float:
        """Gives the largest error in any output, with the backend on its own memory."""
        errors = [segment.drift.max_abs for segment in self.segments]
        return math.nan if any(map(math.isnan, errors)) else max(errors)

    @property
    def perplexity_change(self) -> float | None:
        """Gives the rise in perplexity, as a share of the reference's."""
        if self.reference_nll is None or self.backend_nll is None:
            return None
        return math.expm1(min(self.backend_nll - self.reference_nll, 700))

    @property
    def summary(self) -> str:
        """Gives the verdict in one line."""
        against, miss = f"against the {self.reference} reference", self.failure
        if missed := [agreement for agreement in self.against if not agreement.passed]:
            return f"FAILED: {missed[0].summary}"
        if miss is None:
            error = f"largest error {self.max_abs_error:.1e} over {len(self.segments)} segments"
            refills = f", refilling the memory {self.turnovers:.1f} times" if self.turnovers else ""
            return f"passed {against}: {error}{refills}"
        if miss.kind == "divergence":
            error = f"divergence {miss.error:.2g} is over {miss.tolerance:.2g}"
            return f"FAILED {against}, with the same rounded weights, on likely text: {error}"
        place = "the last layer's output" if miss.layer is None else f"layer {miss.layer}'s memory"
        error = f"{miss.kind} error {miss.error:.1e} is over {self.tolerance:g}"
        error = "a value is NaN" if math.isnan(miss.error) else error
        return f"FAILED {against} at segment {miss.segment}, in {place}: {error}"

    def to_dict(self) -> dict[str, Any]:
        """Returns what `parity --json` prints."""
        derived, miss = ("passed", "summary", "max_abs_error", "perplexity_change"), self.failure
        return {name: getattr(self, name) for name in (*derived, *vars(self))} | {
            "failure": miss and {k: vars(miss)[k] for k in ("segment", "layer", "kind", "error")},
            "divergence": self.divergence and asdict(self.divergence),
            "table": self.table and asdict(self.table),
            "against": [agreement.to_dict() for agreement in self.against],
            "segments": [asdict(segment) for segment in self.segments],
            "others": [other.to_dict() for other in self.others],
        }
