"""Seeded random shapes for the kernel, on the CPU and on a GPU."""

import random

import torch

from benchmarks.kernel_cases import geometry_of, random_operands
from txl_export.config import ModelConfig


def geometry(precision="fp16", max_length=8, **changes):
    sizes = {"vocab_size": 2, "n_layers": 1, "d_model": 2, "n_heads": 2, "d_head": 16, "d_inner": 1}
    config = ModelConfig(**{**sizes, "segment_len": 1, **changes})
    return geometry_of(config, precision, max_length)


def random_case(seed, precision):
    """A geometry, operands, and a number of multiprocessors that decides which kernel runs."""
    draw = random.Random(seed)
    length = draw.choice([1, 1, 5, 17, 33, 64, 70, 130])
    mem_len = draw.choice([0, 1, 7, 31, 64, 100, 200])
    shape = geometry(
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


def poisoned(shape, operands):
    """NaN in all that must not be read: padding, and slots that no query may see."""
    ring = shape.capacity - 1
    for row, (length, seen) in enumerate(zip(operands["lengths"], operands["seen"], strict=True)):
        remembered = shape.mem_len if shape.zero_start else min(int(seen), shape.mem_len)
        unseen = torch.ones(shape.capacity, dtype=torch.bool)
        unseen[(seen - 1 - torch.arange(min(remembered, shape.window))) % ring] = False
        for name in ("key_ring", "value_ring"):
            operands[name][row, :, unseen] = torch.nan
        for name in ("query", "key", "value"):
            operands[name][row, int(length) :] = torch.nan
    return operands
