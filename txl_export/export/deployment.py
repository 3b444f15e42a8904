"""The deployment form: the reference's function, rearranged for ring buffers and folded weights.

It shares only its weights with the reference, which is what makes parity between them worth checking.
Weights are arguments (`folding` makes them), so one traced layer serves for all layers. Products
run in the weights' type; norms, softmaxes and the residual stream stay in fp32.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from txl_export.config import ModelConfig

OPSET = 18

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Addresses:
    """This step's place in the ring, worked out once for all layers."""

    valid: Tensor  # [batch, length]: false for padding
    writes: Tensor  # ScatterND indices of each token's slot
    columns: Tensor  # [batch, heads, length, slots]: the position table's column for each pair


def address(
    config: ModelConfig, length: int, lengths: Tensor, seen: Tensor, memory: Tensor, w: Tensors
) -> Addresses:
    """Token p of a stream lies in slot p mod ring. Padding writes zeros to the slot after them."""
    batch, slots = memory.shape[0], memory.shape[-2]
    ring = torch.scalar_tensor(slots - 1, dtype=torch.int64)
    # Looking the steps up makes a segment that would overrun the ring an error in the runtime.
    t = w["steps"].index_select(0, torch.arange(length))
    valid = t < lengths
    slot = (seen % ring + t) % ring

    remembered = w["mem_len"] if config.zero_start else torch.minimum(seen, w["mem_len"])
    furthest = torch.minimum(remembered + t, w["max_distance"]).int()[..., None]
    key_slot = torch.arange(slots, dtype=torch.int32)
    distance = slot.int()[..., None] - key_slot
    distance = torch.where(distance < 0, distance + ring.int(), distance)
    visible = (distance <= furthest) & (key_slot < ring.int())
    columns = torch.where(visible, torch.minimum(distance, w["clamp"]), w["clamp"] + 1)

    rows, written = torch.arange(batch)[:, None], torch.where(valid, slot, ring)
    index = [rows, written]
    if memory.ndim == 4:
        index = [rows[..., None], torch.arange(config.n_heads), written[..., None]]
    writes = torch.stack(torch.broadcast_tensors(*index), dim=-1)
    return Addresses(valid, writes, columns[:, None].expand(-1, config.n_heads, -1, -1))


def embed(config: ModelConfig, tokens: Tensor, valid: Tensor, w: Tensors) -> Tensor:
    # ONNX wraps a negative index. Send it past the end instead, where a runtime reports it.
    tokens = torch.where(valid, torch.where(tokens < 0, config.vocab_size, tokens), 0)
    embedded = []
    for i, ids in enumerate(config.clusters):
        offsets = tokens.clamp(ids.start, ids.stop - 1 if i < len(config.cutoffs) else None)
        rows = F.embedding(offsets - ids.start, w[f"embed_table_{i}"])
        if f"embed_projection_{i}" in w:
            rows = (rows.flatten(0, 1) @ w[f"embed_projection_{i}"].T).unflatten(0, tokens.shape)
        embedded.append(rows.float())
    chosen = embedded[0]
    for cutoff, rows in zip(config.cutoffs, embedded[1:], strict=True):
        chosen = torch.where((tokens >= cutoff)[..., None], rows, chosen)
    return (chosen * config.d_model**0.5).flatten(0, 1)


def layer(
    config: ModelConfig, x: Tensor, memory: list[Tensor], at: Addresses, w: Tensors
) -> Tensors:
    """One layer on [batch * length, d_model]; `memory` is [keys, values] or [hidden states]."""
    dtype, heads, segment = w["output"].dtype, (config.n_heads, config.d_head), at.valid.shape

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(
            x, x.shape[-1:], w[f"{name}_scale"], w.get(f"{name}_shift"), config.norm_eps
        )

    def attention_input(x: Tensor) -> Tensor:
        return (norm(x.float(), "attention_norm") if config.pre_norm else x).to(dtype)

    unpadded = x * at.valid.reshape(-1, 1).float()
    rows = attention_input(unpadded)
    projected = (rows @ w["project"] + w["project_bias"]).view(*segment, -1, config.d_head)
    if len(memory) == 2:
        named = dict(zip(("query", "key", "value"), projected.chunk(3, dim=2), strict=True))
        keys = named["new_memory_0"] = _write(memory[0], at.writes, named["key"])
        values = named["new_memory_1"] = _write(memory[1], at.writes, named["value"])
    else:
        states = _write(memory[0], at.writes, unpadded.to(dtype).unflatten(0, segment))
        context = attention_input(states.flatten(0, 1))
        keys, values = (
            (context @ w[name]).view(*states.shape[:2], *heads).transpose(1, 2)
            for name in ("key", "value")
        )
        named = {"query": projected, "new_memory_0": states}
    named |= attend(named["query"], keys, values, w["positions"], at.columns)

    x = x + (named["attended"].reshape(-1, config.d_attention) @ w["output"]).float()
    x = x + w["output_bias"] if config.pre_norm else norm(x, "attention_norm")
    rows = (norm(x, "feed_forward_norm") if config.pre_norm else x).to(dtype)
    inner = (rows @ w["expand"] + w["expand_bias"]).relu()
    x = x + (inner @ w["contract"] + w["contract_bias"]).float()
    x = x if config.pre_norm else norm(x, "feed_forward_norm")
    return named | {"layer_output": x}


def attend(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, columns: Tensor
) -> Tensors:
    """Relative attention over a ring. The query and the result are [batch, length, heads, d_head]."""
    query = query.transpose(1, 2)
    # A 1 after each query picks up the table's bias row, which also holds the mask. That saves
    # two passes over the scores.
    by_distance = F.pad(query, (0, positions.shape[1] - query.shape[-1]), value=1.0) @ positions
    by_slot = torch.onnx.ops.symbolic(
        "::GatherElements", (by_distance, columns), {"axis": 3},
        dtype=query.dtype, shape=columns.shape, version=OPSET,
    )  # fmt: skip
    weights = (query @ keys.mT + by_slot).float().softmax(dim=-1)
    attended = (weights.to(values.dtype) @ values).transpose(1, 2)
    return {"position_scores": by_slot, "attended": attended}


def cluster(index: int, hidden: Tensor, w: Tensors) -> Tensor:
    """Log-probabilities within a cluster, for [rows, d_model]. The head ends with the tails' totals."""
    hidden = hidden.to(w[f"head_table_{index}"].dtype)
    if f"head_projection_{index}" in w:
        hidden = hidden @ w[f"head_projection_{index}"]
    logits = F.linear(hidden, w[f"head_table_{index}"], w[f"head_bias_{index}"])
    if index == 0 and "tails_table" in w:
        logits = torch.cat([logits, F.linear(hidden, w["tails_table"], w["tails_bias"])], dim=-1)
    return logits.float().log_softmax(dim=-1)


def distribution(config: ModelConfig, rows: Tensor, segment: torch.Size, w: Tensors) -> Tensor:
    """Log-probabilities of the whole vocabulary, [batch, length, vocab_size], for [rows, d_model]."""
    # The parts are reshaped, not the whole: a runtime copies a reshape that is a graph's output.
    head, *tails = (cluster(i, rows, w).unflatten(0, segment) for i in range(len(config.clusters)))
    if not tails:
        return head
    shortlist = config.cutoffs[0]
    tails = [tail + head[..., shortlist + i : shortlist + i + 1] for i, tail in enumerate(tails)]
    return torch.cat([head[..., :shortlist], *tails], dim=-1)


def _write(memory: Tensor, indices: Tensor, states: Tensor) -> Tensor:
    """A runtime that is given one buffer for this node's input and output copies nothing."""
    return torch.onnx.ops.symbolic(
        "::ScatterND",
        (memory, indices, states),
        dtype=memory.dtype,
        shape=memory.shape,
        version=OPSET,
    )
