"""The operator's name, its operands, and the sizes that a kernel is compiled for."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import ONNX_TYPES
from txl_export.bundle.window import Window

NAMESPACE, NAME, VERSION = "txl", "RelativeAttention", "2"

# The ONNX node, the plugin and the kernel all take their operands in this order.
INPUTS = (
    "query",  # [batch, length, heads, d_head], with u and the scale applied
    "key",  # the same shape
    "value",  # the same shape
    "key_ring",  # [slots, heads, capacity, d_head]: the whole pool
    "value_ring",  # the same shape
    "positions",  # [heads, clamp + 1, d_head]: W_R R[distance]
    "position_bias",  # [heads, clamp + 1]: (v - u) . W_R R[distance], scaled
    "lengths",  # int64 [batch, 1]
    "seen",  # int64 [batch, 1]
    "slots",  # int64 [batch, 1]: each row's place in the rings; rows that share one spoil it for later
)
OUTPUTS = ("attended", "new_key_ring", "new_value_ring")
COUNTERS = ("lengths", "seen", "slots")
ALIASES = {"new_key_ring": "key_ring", "new_value_ring": "value_ring"}

OLDEST_SM = 80  # Triton gives older chips no tensor-core instructions
LARGEST_HEAD = 256


@dataclass(frozen=True)
class Geometry:
    """All whole numbers, so that they can be the node's attributes."""

    element_type: int
    heads: int
    d_head: int
    capacity: int
    mem_len: int
    window: int  # the greatest distance that a query sees
    clamp: int  # the greatest distance with an encoding of its own
    zero_start: int

    @classmethod
    def of(cls, contract: Contract) -> Geometry:
        config, window = contract.config, Window.of(contract)
        return cls(
            element_type=ONNX_TYPES[contract.memory_dtype],
            heads=config.n_heads,
            d_head=config.d_head,
            capacity=contract.capacity,
            mem_len=config.mem_len,
            window=window.furthest,
            clamp=window.clamp,
            zero_start=int(config.zero_start),
        )

    @property
    def dtype(self) -> str:
        return next(name for name, number in ONNX_TYPES.items() if number == self.element_type)

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def padded_head(self) -> int:
        """Tiles are powers of two, and a tensor-core product is at least 16 deep."""
        return max(16, 1 << (self.d_head - 1).bit_length())

    @property
    def slot_bytes(self) -> int:
        return self.heads * self.capacity * self.d_head * self.element_bytes

    def to_dict(self) -> dict[str, int]:
        return asdict(self)


def obstacle(contract: Contract, sm: int | None) -> str | None:
    """Why the kernel can't serve this bundle on this chip, if it can't."""
    if contract.memory != "kv":
        return "the kernel reads projected keys and values, and this bundle has --memory hidden"
    if contract.config.bidirectional:
        return "the kernel attends in one direction, and this model is bidirectional"
    if contract.config.token_types:
        return "the kernel has no term for token types, which this model has"
    if contract.config.d_head > LARGEST_HEAD:
        return f"the kernel takes heads up to {LARGEST_HEAD} wide, not {contract.config.d_head}"
    if sm is not None and sm < OLDEST_SM:
        return f"the kernel needs SM {OLDEST_SM} (Ampere) or later, not SM {sm}"
    return None
