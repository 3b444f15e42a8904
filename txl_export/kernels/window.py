"""Which keys a query sees, and which position encoding each distance gets."""

from __future__ import annotations

from dataclasses import dataclass

from txl_export.bundle.contract import Contract


@dataclass(frozen=True)
class Window:
    """The graphs and both kernels take these numbers from here."""

    furthest: int  # the greatest distance that any query sees
    clamp: int  # the greatest distance with an encoding of its own

    @classmethod
    def of(cls, contract: Contract) -> Window:
        config = contract.config
        furthest = config.reach + (0 if config.same_length else contract.max_segment_len - 1)
        return cls(furthest, min(config.clamp_len, furthest) if config.clamp_len > 0 else furthest)
