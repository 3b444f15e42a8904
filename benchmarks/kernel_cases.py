"""Operands for the attention kernel, and its formula written out in float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from txl_export.bundle import Contract
from txl_export.config import ModelConfig
from txl_export.plugin.geometry import Geometry

Operands = dict[str, Tensor]

# Absolute, on outputs of about 1. bf16 has three fewer bits than fp16.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


def geometry_of(config: ModelConfig, precision: str, max_length: int | None = None) -> Geometry:
    return Geometry.of(Contract(config, max_length or config.segment_len, "kv", precision))  # type: ignore[arg-type]


def random_operands(
    geometry: Geometry, length: int, lengths: Sequence[int], seen: Sequence[int], seed: int = 0
) -> Operands:
    """Each term of a score has a standard deviation near 1."""
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, geometry.dtype)

    def noise(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    batch, heads, d_head = len(lengths), geometry.heads, geometry.d_head
    return {
        "query": noise(batch, length, heads, d_head, scale=d_head**-0.5),
        "key": noise(batch, length, heads, d_head),
        "value": noise(batch, length, heads, d_head),
        "key_ring": noise(batch, heads, geometry.capacity, d_head),
        "value_ring": noise(batch, heads, geometry.capacity, d_head),
        "positions": noise(heads, geometry.clamp + 1, d_head),
        "position_bias": noise(heads, geometry.clamp + 1),
        "lengths": torch.tensor(lengths)[:, None],
        "seen": torch.tensor(seen)[:, None],
    }


def expected_outputs(geometry: Geometry, operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """The attended values and both new rings, one query at a time, by positions in the stream."""
    x = {name: tensor.cpu().double() for name, tensor in operands.items()}
    attended, ring = torch.zeros_like(x["query"]), geometry.capacity - 1
    keys, values = x["key_ring"].clone(), x["value_ring"].clone()
    for row in range(len(attended)):
        seen = int(operands["seen"][row])
        first = seen - geometry.mem_len if geometry.zero_start else max(0, seen - geometry.mem_len)
        for i in range(int(operands["lengths"][row])):
            now, q = seen + i, x["query"][row, i, :, :, None]
            keys[row, :, now % ring] = x["key"][row, i]
            values[row, :, now % ring] = x["value"][row, i]
            visible = torch.arange(max(first, now - geometry.window), now + 1)
            distance = (now - visible).clamp(max=geometry.clamp)
            scores = (keys[row][:, visible % ring] + x["positions"][:, distance]) @ q
            weights = (scores[..., 0] + x["position_bias"][:, distance]).softmax(-1)
            attended[row, i] = (weights[:, None] @ values[row][:, visible % ring])[:, 0]
    return attended, keys, values
