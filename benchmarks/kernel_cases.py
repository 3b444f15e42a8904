"""Operands for the attention kernel, and its formula written out in float64."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from txl_export.bundle import Contract
from txl_export.bundle.operator import Geometry
from txl_export.model import ModelConfig

Operands = dict[str, Tensor]

# Absolute, on outputs of about 1. bf16 has three fewer bits than fp16.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


def geometry_of(config: ModelConfig, precision: str, max_length: int | None = None) -> Geometry:
    return Geometry.of(Contract(config, max_length or config.segment_len, "kv", precision))  # type: ignore[arg-type]


def random_operands(
    geometry: Geometry, length: int, lengths: Sequence[int], seen: Sequence[int], seed: int = 0
) -> Operands:
    """Each term of a score has a standard deviation near 1. Rows lie backwards in a larger pool."""
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, geometry.dtype)

    def noise(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    batch, heads, d_head = len(lengths), geometry.heads, geometry.d_head
    return {
        "query": noise(batch, length, heads, d_head, scale=d_head**-0.5),
        "key": noise(batch, length, heads, d_head),
        "value": noise(batch, length, heads, d_head),
        "key_ring": noise(batch + 1, heads, geometry.capacity, d_head),
        "value_ring": noise(batch + 1, heads, geometry.capacity, d_head),
        "positions": noise(heads, geometry.clamp + 1, d_head),
        "position_bias": noise(heads, geometry.clamp + 1),
        "lengths": torch.tensor(lengths)[:, None],
        "seen": torch.tensor(seen)[:, None],
        "slots": torch.arange(batch, 0, -1)[:, None],
    }


def expected_outputs(geometry: Geometry, operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """The attended values and both new rings, one query at a time, by positions in the stream."""
    x = {name: tensor.cpu().double() for name, tensor in operands.items()}
    attended, ring = torch.zeros_like(x["query"]), geometry.capacity - 1
    keys, values = x["key_ring"].clone(), x["value_ring"].clone()
    for row in range(len(attended)):
        seen, slot = int(operands["seen"][row]), int(operands["slots"][row])
        first = seen - geometry.mem_len if geometry.zero_start else max(0, seen - geometry.mem_len)
        for i in range(int(operands["lengths"][row])):
            now, q = seen + i, x["query"][row, i, :, :, None]
            keys[slot, :, now % ring] = x["key"][row, i]
            values[slot, :, now % ring] = x["value"][row, i]
            visible = torch.arange(max(first, now - geometry.window), now + 1)
            distance = (now - visible).clamp(max=geometry.clamp)
            scores = (keys[slot][:, visible % ring] + x["positions"][:, distance]) @ q
            weights = (scores[..., 0] + x["position_bias"][:, distance]).softmax(-1)
            attended[row, i] = (weights[:, None] @ values[slot][:, visible % ring])[:, 0]
    return attended, keys, values


def small_geometry(precision: str = "fp16", max_length: int = 8, **changes: Any) -> Geometry:
    sizes = {"vocab_size": 2, "n_layers": 1, "d_model": 2, "n_heads": 2, "d_head": 16, "d_inner": 1}
    config = ModelConfig(**{**sizes, "segment_len": 1, **changes})
    return geometry_of(config, precision, max_length)


def random_case(seed: int, precision: str) -> tuple[Geometry, Operands, int]:
    """A geometry, operands, and a number of multiprocessors that decides which kernel runs."""
    draw = random.Random(seed)
    length = draw.choice([1, 1, 5, 17, 33, 64, 70, 130])
    mem_len = draw.choice([0, 1, 7, 31, 64, 100, 200])
    shape = small_geometry(
        precision,
        max_length=length + draw.choice([0, 0, 9]),
        d_head=(41, 64, 80, 128, 8)[seed % 5],
        n_heads=draw.choice([1, 2]),
        mem_len=mem_len,
        clamp_len=draw.choice([-1, 1, 20, 50, 90]),
        same_length=mem_len > 0 and draw.random() < 0.5,
        inclusive_window=draw.random() < 0.5,
        zero_start=draw.random() < 0.25,
    )
    lengths = [length, draw.randint(0, length)]
    ages = [0, mem_len // 2, shape.capacity - 2, draw.randrange(10**4), 2**31 - 3, 2**40 + 1]
    operands = random_operands(shape, length, lengths, draw.sample(ages, 2), seed)
    return shape, poisoned(shape, operands), draw.choice([1, 108])


def poisoned(shape: Geometry, operands: Operands) -> Operands:
    """NaN in all that must not be read: padding, and slots that no query may see."""
    ring = shape.capacity - 1
    for row, (length, seen) in enumerate(zip(operands["lengths"], operands["seen"], strict=True)):
        remembered = shape.mem_len if shape.zero_start else min(int(seen), shape.mem_len)
        unseen = torch.ones(shape.capacity, dtype=torch.bool)
        unseen[(seen - 1 - torch.arange(min(remembered, shape.window))) % ring] = False
        for name in ("key_ring", "value_ring"):
            operands[name][int(operands["slots"][row]), :, unseen] = torch.nan
        for name in ("query", "key", "value"):
            operands[name][row, int(length) :] = torch.nan
    return operands


def assert_matches_formula(
    geometry: Geometry, operands: Operands, attend: Callable[[Operands], Tensor]
) -> None:
    """`attend` returns the attended values, and writes the rings of the operands that it gets."""
    attended, *rings = expected_outputs(geometry, operands)
    got = attend(operands).cpu().double()
    torch.testing.assert_close(got, attended, rtol=0, atol=TOLERANCES[geometry.dtype])
    for name, ring in zip(("key_ring", "value_ring"), rings, strict=True):
        got = operands[name].cpu().double()
        torch.testing.assert_close(got, ring, rtol=0, atol=0, equal_nan=True)
