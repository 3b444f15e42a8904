"""The deployment form's weights: all that can be computed before the first token arrives."""

import torch
from torch import Tensor
from torch.nn import functional as F

from txl_export.bundle.contract import Contract
from txl_export.export.deployment import Tensors
from txl_export.kernels.window import Window
from txl_export.reference import TransformerXL
from txl_export.reference.model import Layer

# Far below any real score, yet finite in fp16 when one is added to it.
MASKED_SCORE = -30_000.0


def fold_lengths(contract: Contract) -> Tensors:
    return {
        "steps": torch.arange(contract.max_segment_len),
        "mem_len": torch.tensor([contract.config.mem_len]),
        "max_distance": torch.tensor([Window.of(contract).furthest]),
        "clamp": torch.tensor([Window.of(contract).clamp], dtype=torch.int32),
    }


def fold_embedding(model: TransformerXL) -> Tensors:
    config, weights = model.config, {}
    for i, ids in enumerate(config.clusters):
        table = config.table_of(i)
        start = ids.start - config.tables[table].start
        weights[f"embed_table_{i}"] = model.embedding.tables[str(table)][start : start + len(ids)]
        if config.embed_projections[table]:
            weights[f"embed_projection_{i}"] = model.embedding.projections[str(table)]
    return weights


def fold_head(model: TransformerXL) -> Tensors:
    config, softmax, weights = model.config, model.softmax, {}
    for i in range(len(config.clusters)):
        weights[f"head_table_{i}"], weights[f"head_bias_{i}"], projection = softmax.weights_of(i)
        if projection is not None:
            weights[f"head_projection_{i}"] = projection
    if config.cutoffs:
        for name, tensor in (
            ("tails_table", softmax.cluster_weight),
            ("tails_bias", softmax.cluster_bias),
        ):
            weights[name] = tensor.flip(0) if config.reversed_clusters else tensor
    return weights


def fold_layer(model: TransformerXL, index: int, contract: Contract) -> Tensors:
    """Matrices are [inputs, outputs]. Queries carry u and the 1/sqrt(d_head) scale."""
    config, layer = model.config, model.layers[index]
    assert isinstance(layer, Layer)
    attention, feed_forward = layer.attention, layer.feed_forward
    u, v = model.biases_of(index)
    scale = config.d_head**-0.5
    key, value = attention.key_value.weight.chunk(2)
    query, query_bias = attention.query.weight * scale, u.flatten() * scale
    weights = {
        "positions": _position_table(
            attention.position.weight, model.inv_freq, (v - u) * scale, contract
        ),
        "output": attention.output.weight.T,
        "attention_norm_scale": layer.norm.weight,
        "expand": feed_forward.expand.weight.T,
        "expand_bias": feed_forward.expand.bias,
        "contract": feed_forward.contract.weight.T,
        "contract_bias": feed_forward.contract.bias,
        "feed_forward_norm_scale": feed_forward.norm.weight,
        "feed_forward_norm_shift": feed_forward.norm.bias,
    }
    if config.pre_norm:
        # Without the norm's shift, a zero state has a zero key and value, so zeros are a fresh
        # memory. The shift adds one vector to all keys, which softmax ignores, and one to all
        # values, which comes out of their weighted mean unchanged.
        query_bias = query_bias + query @ layer.norm.bias
        weights["output_bias"] = attention.output.weight @ (value @ layer.norm.bias)
    else:
        weights["attention_norm_shift"] = layer.norm.bias
    if contract.memory == "hidden":
        return weights | {
            "project": query.T,
            "project_bias": query_bias,
            "key": key.T,
            "value": value.T,
        }
    project_bias = F.pad(query_bias, (0, 2 * config.d_attention))
    return weights | {"project": torch.cat([query, key, value]).T, "project_bias": project_bias}


def _position_table(
    projection: Tensor, inv_freq: Tensor, bias: Tensor, contract: Contract
) -> Tensor:
    """[heads, d_head + 1, distances + 1]: column d is W_R R[d], then (v - u) . W_R R[d].

    The last column scores a key that may not be seen.
    """
    # fp32 angles, as upstream computes them: at long distances their rounding is part of the model.
    angles = torch.arange(Window.of(contract).clamp + 1.0)[None] * inv_freq[:, None]
    table = (projection @ torch.cat([angles.sin(), angles.cos()])).unflatten(0, bias.shape)
    table = F.pad(torch.cat([table, bias[:, None] @ table], dim=1), (0, 1))
    table[:, -1, -1] = MASKED_SCORE
    # Tensor cores want half-precision products whose inner size is a multiple of 8.
    padding = 0 if contract.memory_dtype == "float32" else -table.shape[1] % 8
    return F.pad(table, (0, 0, 0, padding))
