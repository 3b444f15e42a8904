"""Operands for the attention operator, its formula in float64, and a check of one against the other."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from txl_export.backends.cuda.attention import Program
from txl_export.backends.cuda.device import Device
from txl_export.bundle.operator import FOLLOWS_LENGTH, UNLIMITED, AttentionSpec

Operands = dict[str, Tensor]
# Queues the operator, given each operand's address and shape, a workspace and a stream.
Enqueue = Callable[[dict[str, int], dict[str, Any], int, int], None]

# Absolute, on outputs of about 1. bf16 has three fewer bits than fp16.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


@dataclass(frozen=True)
class Case:
    spec: AttentionSpec
    length: int
    lengths: Sequence[int]  # each row's real queries, or without rings the keys that its mask shows
    seen: Sequence[int] = ()  # each row's tokens so far
    earlier: int = 0  # without rings, the keys before the first query
    distances: int = 30  # the table's rows from distance 0 up

    def operands(self, seed: int = 0) -> Operands:
        """Each term of a score has a standard deviation near 1. Rows lie backwards in a larger pool."""
        spec, generator = self.spec, torch.Generator().manual_seed(seed)

        def noise(*shape: int, scale: float = 1.0) -> Tensor:
            return (scale * torch.randn(shape, generator=generator)).to(getattr(torch, spec.dtype))

        batch, n_keys, d_head = len(self.lengths), self.earlier + self.length, spec.d_head
        rows = _origin(spec, self.length) + self.distances + spec.token_types
        lengths = torch.tensor(self.lengths)[:, None]
        x = {
            "query": noise(batch, self.length, spec.heads, d_head, scale=d_head**-0.5),
            "key": noise(batch, n_keys, spec.key_heads, d_head),
            "value": noise(batch, n_keys, spec.key_heads, d_head),
            "positions": noise(spec.heads, rows, d_head),
            "position_bias": noise(spec.heads, rows),
            "key_mask": (torch.arange(n_keys).flip(0) < lengths).long(),
            "token_types": torch.randint(3, (batch, n_keys), generator=generator),
            "score_bias": noise(batch, 1, self.length, n_keys),
            "key_ring": noise(batch + 1, spec.key_heads, spec.capacity, d_head),
            "value_ring": noise(batch + 1, spec.key_heads, spec.capacity, d_head),
            "lengths": lengths,
            "seen": torch.tensor(self.seen)[:, None],
            "slots": torch.arange(batch, 0, -1)[:, None],
        }
        if spec.score_bias:  # as a mask, in which the first query's keys are all equally unlikely
            bias = x["score_bias"]
            bias[bias < -1] = -torch.inf
            bias[..., 0] = 0
            bias[:, :, 0] = torch.finfo(bias.dtype).min
        return _poisoned(spec, {name: x[name] for name in spec.inputs})


def _origin(spec: AttentionSpec, length: int) -> int:
    return length - 1 if spec.ahead == FOLLOWS_LENGTH else spec.ahead


def _remembered(spec: AttentionSpec, seen: int) -> int:
    return spec.mem_len if spec.zero_start else min(seen, spec.mem_len)


def _poisoned(spec: AttentionSpec, x: Operands) -> Operands:
    """Puts NaN in all that must not be read: padding, and what no query may see."""
    if spec.key_mask and not spec.sees_itself:
        x["key"][x["key_mask"] == 0] = x["value"][x["key_mask"] == 0] = torch.nan
    for row in range(len(x["query"]) if spec.capacity else 0):
        seen, unseen = int(x["seen"][row]), torch.ones(spec.capacity, dtype=torch.bool)
        reach = min(_remembered(spec, seen), spec.window)
        unseen[(seen - 1 - torch.arange(reach)) % (spec.capacity - 1)] = False
        for name in ("key_ring", "value_ring"):
            x[name][int(x["slots"][row]), :, unseen] = torch.nan
        for name in ("query", "key", "value"):
            x[name][row, int(x["lengths"][row]) :] = torch.nan
    return x


def expected_outputs(spec: AttentionSpec, operands: Operands) -> Operands:
    """Returns the operator's outputs, with each row's keys put in time order and all scores formed."""
    x = {k: t.double() if t.is_floating_point() else t for k, t in operands.items()}
    outputs = {name: x[like].clone() for name, like in spec.outputs.items()}
    length, group = x["query"].shape[1], spec.heads // spec.key_heads
    last = x["positions"].shape[1] - 1 - spec.token_types
    for row in range(len(x["query"])):
        count = int(x["lengths"][row]) if spec.capacity else length
        tokens, n_given = {}, count if spec.capacity else None
        for name in ("key", "value"):
            tokens[name] = x[name][row, :n_given].transpose(0, 1)
            if spec.capacity:
                seen, slot, ring = int(x["seen"][row]), int(x["slots"][row]), spec.capacity - 1
                outputs[f"new_{name}_ring"][slot][:, (seen + torch.arange(count)) % ring] = tokens[
                    name
                ]
                memory = (seen + torch.arange(-_remembered(spec, seen), 0)) % ring
                tokens[name] = torch.cat([x[f"{name}_ring"][slot][:, memory], tokens[name]], 1)
        keys, values = (t.nan_to_num().repeat_interleave(group, 0) for t in tokens.values())
        times = torch.arange(keys.shape[1])
        own, q = times[len(times) - count :], x["query"][row, :count].transpose(0, 1)
        distance = own[:, None] - times
        by_row = q @ x["positions"].mT + x["position_bias"][:, None]
        rows = (distance + _origin(spec, length)).clamp(0, last)
        scores = q @ keys.mT + by_row.gather(2, rows.expand(spec.heads, -1, -1))
        visible = (distance <= spec.window) & ((distance >= 0) | spec.two_way)
        if spec.token_types:
            given = x["token_types"][row, :n_given]
            types = torch.cat([torch.zeros(len(times) - len(given)), given])
            scores += (types[own, None] != types) * by_row[..., -1:]
        if spec.score_bias:
            scores += x["score_bias"][row]
        if spec.key_mask:
            visible &= (x["key_mask"][row] != 0) | ((distance == 0) & spec.sees_itself)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
        outputs["attended"][row] = 0
        outputs["attended"][row, :count] = (weights @ values).transpose(0, 1)
    return outputs


def run(
    device: Device,
    program: Program,
    x: Operands,
    enqueue: Enqueue | None = None,
    in_place: bool = True,
) -> Operands:
    """Returns the operator's outputs. Its workspace starts full of junk, as TensorRT's does."""
    with device.in_use():
        buffers = {name: device.store(t.view(torch.uint8).numpy()) for name, t in x.items()}
        for name, like in program.outputs.items():
            junk = np.full(buffers[like].n_bytes, 0xFF, np.uint8)
            buffers[name] = buffers[like] if in_place and like != "query" else device.store(junk)
        workspace = device.store(np.full(program.workspace_bytes, 0xFF, np.uint8))
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in x.items()}
        (enqueue or program.enqueue)(addresses, shapes, workspace.address, device.stream)
        raw = {name: device.download(np.uint8, buffers[name]) for name in program.outputs}
    return {
        name: torch.from_numpy(raw[name]).view(x[like].dtype).view(x[like].shape)
        for name, like in program.outputs.items()
    }


def assert_matches_formula(spec: AttentionSpec, operands: Operands, outputs: Operands) -> None:
    for name, wanted in expected_outputs(spec, operands).items():
        tolerance, is_ring = TOLERANCES[spec.dtype], name != "attended"
        torch.testing.assert_close(
            outputs[name].double(),
            wanted,
            rtol=0,
            atol=0 if is_ring else tolerance,
            equal_nan=is_ring,
        )


def random_case(seed: int) -> Case:
    """Returns a case of the operator. Any 15 seeds in a row pair each type with each head size."""
    rng = random.Random(seed)
    length, two_way = rng.choice([1, 1, 5, 17, 33, 64, 70, 130]), rng.random() < 0.4
    heads, key_heads = rng.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
    spec = AttentionSpec(
        list(TOLERANCES)[seed % 3],
        heads,
        key_heads,
        d_head=(41, 64, 80, 128, 8)[seed % 5],
        two_way=two_way,
        ahead=rng.choice([FOLLOWS_LENGTH, 3, 40]) if two_way else 0,
        token_types=rng.random() < 0.3,
    )
    memory, distances = rng.choice([0, 1, 7, 31, 64, 100, 200]), rng.choice([2, 21, 51, 91, 400])
    if memory and not two_way and rng.random() < 0.5:
        spec = replace(spec, window=memory - rng.choice([0, 1]))
    if rng.random() < 0.35:
        masks = rng.random() < 0.7
        spec = replace(spec, key_mask=masks, sees_itself=masks and rng.random() < 0.5)
        spec = replace(spec, score_bias=not masks and seed % 3 != 1 and spec.window == UNLIMITED)
        shown = [memory + length, rng.randint(0, memory + length)]
        return Case(spec, length, shown, earlier=memory, distances=distances)
    capacity = min(memory, spec.window) + length + rng.choice([1, 1, 10])
    spec = replace(spec, capacity=capacity, mem_len=memory, zero_start=rng.random() < 0.25)
    ages = [0, memory // 2, capacity - 2, rng.randrange(10**4), 2**31 - 3, 2**40 + 1]
    lengths = [length, rng.randint(0, length)]
    return Case(spec, length, lengths, rng.sample(ages, 2), distances=distances)
