"""Which keys a query sees, and which column of the position table scores each of them.

A key's distance is the query's position less its own. The table's columns are, in order:

    0 .. clamp                  distances 0, 1, .. clamp, which also serves all greater ones
    clamp + 1                   a key that may not be seen
    clamp + 2 .. clamp + 1 + ahead    distances -1, -2, .. -ahead, which also serves all lesser ones
    the last, with token types  added for a key whose type isn't the query's; memory has type 0

In one direction `ahead` is 0. In both, a query sees its row's segment up to the row's length.
"""

from __future__ import annotations

from dataclasses import dataclass

from txl_export.bundle.contract import Contract

# Far below any real score, yet finite in fp16 when one is added to it.
MASKED_SCORE = -30_000.0


@dataclass(frozen=True)
class Window:
    """The graphs and both kernels take these numbers from here."""

    furthest: int  # the greatest distance that any query sees
    clamp: int  # the greatest distance with an encoding of its own
    ahead: int = 0  # the same for later keys, whose distances are negative

    @classmethod
    def of(cls, contract: Contract) -> Window:
        config = contract.config
        furthest = config.reach + (0 if config.same_length else contract.max_segment_len - 1)
        clamp = min(config.clamp_len, furthest) if config.clamp_len > 0 else furthest
        ahead = min(clamp, contract.max_segment_len - 1) if config.bidirectional else 0
        return cls(furthest, clamp, ahead)
