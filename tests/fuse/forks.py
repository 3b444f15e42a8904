"""One attention layer, written in the many ways that forks write it, and exported by PyTorch."""

import dataclasses
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

HEADS, D_HEAD, REACH = 4, 6, 5
WIDTH = HEADS * D_HEAD


@dataclasses.dataclass(frozen=True)
class Style:
    shift: str = "pad"
    layout: str = "matmul"
    mask: str = "keys"
    window: int = 0
    causal: bool = False
    memory: bool = False
    whole_mask: bool = False  # `lengths` is a mask over the memory and the new tokens
    clamp: int = 0  # of the distances to earlier tokens
    key_heads: int = HEADS
    biases: bool = True
    position_bias: bool = False
    scale: str = "after"
    static: bool = False
    half: bool = False
    opset: int = 17


class Fork(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.query, self.position = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH, style.position_bias),
        )
        self.key_value = nn.Linear(WIDTH, 2 * style.key_heads * D_HEAD)
        self.u, self.v = (nn.Parameter(torch.randn(HEADS, D_HEAD)) for _ in range(2))
        self.learned = nn.Parameter(torch.randn(2 * REACH + 1, HEADS, D_HEAD))

    def forward(self, x, lengths, memory=None):
        style, context = self.style, x if memory is None else torch.cat([memory, x], 1)
        batch, length, keys = x.shape[0], x.shape[1], context.shape[1]
        distance = torch.arange(keys - length, keys)[:, None] - torch.arange(keys)
        q = self.query(x).view(batch, length, HEADS, D_HEAD)
        k, v = self.key_value(context).view(batch, keys, -1, D_HEAD).chunk(2, 2)
        if style.key_heads < HEADS:
            k, v = (y.repeat_interleave(HEADS // style.key_heads, 2) for y in (k, v))
        with_u, with_v = (q + self.u, q + self.v) if style.biases else (q, q)
        before, after = (0.3, 1) if style.scale == "before" else (1, 0.3)
        position = self.by_key(with_v, distance, keys)
        if style.layout == "einsum":
            scores = torch.einsum("ibnd,jbnd->ijbn", with_u.transpose(0, 1), k.transpose(0, 1))
            scores = (scores + position.permute(2, 3, 0, 1)) * 0.3
            weights = scores.masked_fill((distance < 0)[..., None, None], -1e30).softmax(1)
            return torch.einsum("ijbn,bjnd->ibnd", weights, v).transpose(0, 1).flatten(2)
        q, k, v = (y.transpose(1, 2) for y in (with_u * before, k, v))
        if style.layout == "heads-first":
            q, k, v, position = (y.transpose(0, 1).flatten(0, 1) for y in (q, k, v, position))
            weights = ((q @ k.transpose(1, 2) + position) * after).softmax(-1)
            return (weights @ v).view(HEADS, batch, length, D_HEAD).permute(1, 2, 0, 3).flatten(2)
        if style.layout == "folded":
            q, k, v = (y.reshape(batch * HEADS, -1, D_HEAD) for y in (q, k, v))
        scores = ((q @ k.transpose(-1, -2)).view(position.shape) + position * before) * after
        real = (
            lengths if style.whole_mask else torch.arange(keys) < (lengths + keys - length)[:, None]
        )
        weights = self.weights(scores, distance, real.bool())
        if style.layout == "folded":
            weights = weights.view(batch * HEADS, length, keys)
        return (weights @ v).view(batch, HEADS, length, D_HEAD).transpose(1, 2).flatten(2)

    def by_key(self, q, distance, keys):
        shift, (batch, length) = self.style.shift, q.shape[:2]
        if shift == "buckets":
            return (
                self.learned[distance.abs().clamp(max=REACH), :, 0]
                .permute(2, 0, 1)
                .expand(batch, -1, -1, -1)
            )
        if shift == "lookup":
            return torch.einsum(
                "bihd,ijhd->bhij", q, self.learned[distance.clamp(-REACH, REACH) + REACH]
            )
        if shift == "far-clamp":
            distance = distance.clamp(-100, 100)
        stop = -1 if shift in ("authors", "none") else -length
        places = torch.arange(keys - 1, stop, -1)[:, None]
        places = places.clamp(max=self.style.clamp) if self.style.clamp else places
        angles = places * torch.linspace(0.1, 2, WIDTH // 2)
        sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
        table = self.position(sinusoids.to(q.dtype)).view(-1, HEADS, D_HEAD)
        scores = q.transpose(1, 2) @ table.permute(1, 2, 0)
        if shift in ("gather", "far-clamp"):
            return scores.gather(3, (keys - 1 - distance).expand(batch, HEADS, -1, -1))
        if shift == "one-hot":
            chosen = (keys - 1 - distance)[..., None] == torch.arange(table.shape[0])
            return torch.einsum("bhip,ijp->bhij", scores, chosen.float())
        if shift == "slice":
            flat = F.pad(scores, (0, 1)).flatten(2)[..., length - 1 : -1]
            return flat.view(batch, HEADS, length, -1)[..., :keys]
        if shift == "none":
            return scores
        padded = F.pad(scores, (1, 0)).view(batch, HEADS, -1, length)
        return padded[:, :, 1:].reshape(scores.shape)[..., :keys]

    def weights(self, scores, distance, real):
        style, hidden = self.style, ~real[:, None, None]
        if style.mask in ("both", "zeroed"):
            hidden = hidden | hidden.transpose(2, 3)
        if style.mask == "chunks":
            chunk = torch.div(torch.arange(real.shape[1]), 3, rounding_mode="floor")
            hidden = hidden | (chunk[:, None] < chunk)
        hidden = hidden | (distance < 0) if style.causal else hidden
        hidden = hidden | (distance > style.window) if style.window else hidden
        if style.mask == "spelt-out":
            scores = scores.masked_fill(hidden, -torch.inf)
            powers = (scores - scores.amax(-1, keepdim=True)).exp()
            return powers / powers.sum(-1, keepdim=True)
        if style.mask == "added":
            return (scores + hidden.float() * -10_000).softmax(-1)
        weights = scores.masked_fill(hidden, -10_000).softmax(-1)
        return weights.masked_fill(hidden, 0) if style.mask == "zeroed" else weights


def inputs_for(style, batch, length, remembered=4):
    random, dtype = np.random.default_rng(length), np.float16 if style.half else np.float32
    inputs = {
        "x": random.standard_normal((batch, length, WIDTH)).astype(dtype),
        "lengths": np.linspace(length, (length + 1) // 2, batch).astype(np.int64),
    }
    if style.layout in ("einsum", "heads-first"):
        del inputs["lengths"]
    if style.whole_mask:
        keys = np.arange(remembered + length)
        inputs["lengths"] = (keys < inputs["lengths"][:, None] + remembered).astype(np.int64)
    if style.memory:
        inputs["memory"] = random.standard_normal((batch, remembered, WIDTH)).astype(dtype)
    return inputs


def export_fork(folder, remembered=4, **choices):
    """Gives the style, the model's path and the sample's."""
    style = Style(**choices)
    torch.manual_seed(0)
    sample, paths = (
        inputs_for(style, 2, 9, remembered),
        (folder / "model.onnx", folder / "sample.npz"),
    )
    given = {"lengths": np.zeros(2, np.int64)} | sample
    names = [name for name in ("x", "lengths", "memory") if name in given]
    axes = {
        "x": {0: "batch", 1: "length"},
        "lengths": {0: "batch", 1: "keys"} if style.whole_mask else {0: "batch"},
        "memory": {0: "batch", 1: "past"},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Fork(style).half() if style.half else Fork(style),
            tuple(torch.tensor(given[name]) for name in names),
            paths[0],
            input_names=names,
            dynamo=False,
            opset_version=style.opset,
            dynamic_axes=None if style.static else {name: axes[name] for name in names},
        )
    np.savez(paths[1], **sample)
    return style, *paths
