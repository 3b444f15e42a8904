"""`txl::RelativeAttention`: its operands, and the attributes that a kernel is compiled for.

Each row has `length` queries, which are the last `length` of its `keys` tokens. For one head, the
score of a query on a key that lies d tokens before it is

    query . key + query . positions[p] + position_bias[p],    p = ahead + d, kept within the table

and with token types, the same two terms at the table's last row are added for a key whose type
isn't the query's. The caller folds u and the scale into `query`, and v - u into `position_bias`.
A query sees the keys with d <= window, and in one direction only those with d >= 0. One that sees
no key gives zeros.

With a `capacity`, the operator also keeps a memory. The keys before the first query then come from
rings, where token t of a stream is at position t mod (capacity - 1) and has type 0, and the keys
and values that are given, one for each query, are written there.
"""

from __future__ import annotations

from dataclasses import dataclass

from txl_export.bundle.contract import Contract
from txl_export.bundle.window import Window

NAMESPACE, NAME, VERSION = "txl", "RelativeAttention", "3"

# A node has those of these that its attributes call for, in this order.
_ALWAYS = (
    "query",  # [batch, length, heads, d_head]
    "key",  # [batch, keys, key_heads, d_head]
    "value",  # the same shape
    "positions",  # [heads, rows, d_head], by rising distance
    "position_bias",  # [heads, rows]
)
_OPTIONAL = ("key_mask", "token_types", "score_bias")
_WITH_MEMORY = (
    "key_ring",  # [slots, key_heads, capacity, d_head]: the memories of a whole pool of streams
    "value_ring",  # the same shape
    "lengths",  # [batch, 1]: how many of a row's tokens are real; padding follows, and gives zeros
    "seen",  # [batch, 1]: how many tokens each row's stream has read
    "slots",  # [batch, 1]: where in the rings each row's stream is
)
_WHOLE_NUMBERS = ("key_mask", "token_types", "lengths", "seen", "slots")

SAMPLE_SHAPES = "txl.sample_shapes"  # in a fused file's metadata: the inputs that it was checked on
UNLIMITED = 2**30
FOLLOWS_LENGTH = -1


@dataclass(frozen=True)
class AttentionSpec:
    """The operator's attributes. Batch, length, keys and the table's rows may change in each run."""

    dtype: str
    heads: int
    key_heads: int  # each serves heads / key_heads neighbouring heads of the query
    d_head: int
    two_way: bool = False
    window: int = UNLIMITED
    ahead: int = 0  # the table's rows for later keys; with FOLLOWS_LENGTH, length - 1
    key_mask: bool = False  # an input [batch, keys], which is 0 for a key that nobody sees
    sees_itself: bool = False  # but for the query that is the same token, as in XLNet
    token_types: bool = False  # an input [batch, keys]
    score_bias: bool = False  # an input [batch, 1, length, keys], which is added to the scores
    capacity: int = 0
    mem_len: int = 0  # a query sees this many of its stream's earlier tokens, if it has read them
    zero_start: bool = False  # or even if it hasn't

    @classmethod
    def of(cls, contract: Contract) -> AttentionSpec:
        """Returns the operator for a bundle's layers, over rings of keys and values."""
        config, window = contract.config, Window.of(contract)
        return cls(
            dtype=contract.memory_dtype,
            heads=config.n_heads,
            key_heads=config.n_heads,
            d_head=config.d_head,
            two_way=config.bidirectional,
            window=window.furthest,
            ahead=window.ahead,
            token_types=config.token_types,
            capacity=contract.capacity,
            mem_len=config.mem_len,
            zero_start=config.zero_start,
        )

    @property
    def inputs(self) -> dict[str, str]:
        """The name and type of each input, in order."""
        names = [*_ALWAYS, *(name for name in _OPTIONAL if getattr(self, name))]
        names += _WITH_MEMORY if self.capacity else ()
        return {name: "int64" if name in _WHOLE_NUMBERS else self.dtype for name in names}

    @property
    def outputs(self) -> dict[str, str]:
        """The name of each output, in order, and of the input whose shape and type it has."""
        rings = {"new_key_ring": "key_ring", "new_value_ring": "value_ring"}
        return {"attended": "query"} | (rings if self.capacity else {})


def table_rows(contract: Contract) -> list[int]:
    """Returns the columns of a bundle's position table that are the operator's rows."""
    window = Window.of(contract)
    later = range(window.clamp + 1 + window.ahead, window.clamp + 1, -1)
    return [*later, *range(window.clamp + 1), *[-1] * contract.config.token_types]
