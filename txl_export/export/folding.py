"""The deployment form's weights: all that can be computed before the first token arrives."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.bundle.contract import Contract
from txl_export.bundle.window import MASKED_SCORE, Window
from txl_export.model.reference import TransformerXL
from txl_export.model.reference.blocks import Gate
from txl_export.model.reference.model import Layer

Tensors = dict[str, Tensor]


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


def fold_ends(model: TransformerXL) -> Tensors:
    """The final norm, and the dense layers before and after the body, as [inputs, outputs]."""
    weights: Tensors = {}
    if isinstance(norm := model.final_norm, nn.LayerNorm):
        weights |= {"final_norm_scale": norm.weight, "final_norm_shift": norm.bias}
    for end, chain in (("input", model.inputs), ("output", model.outputs)):
        for i, dense in enumerate(chain):
            assert isinstance(dense, nn.Linear)
            weights |= {f"{end}_{i}": dense.weight.T, f"{end}_{i}_bias": dense.bias}
    return weights


def fold_layer(model: TransformerXL, index: int, contract: Contract) -> Tensors:
    """Matrices are [inputs, outputs]. Queries carry u and the 1/sqrt(d_head) scale.

    `output_bias` is added to attention's output before any ReLU or gate. A gate's `branch` has
    columns for r, z and h, its `stream` for r and z, and its `reset` multiplies r * x.
    """
    config, layer = model.config, model.layers[index]
    assert isinstance(layer, Layer)
    attention, feed_forward = layer.attention, layer.feed_forward
    u, _ = model.biases_of(index)
    scale = config.d_head**-0.5
    key, value = attention.key_value.weight.chunk(2)
    query, query_bias = attention.query.weight * scale, u.flatten() * scale
    weights = {
        "positions": _position_table(model, index, contract),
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
    if config.attention_bias:
        weights["output_bias"] = attention.output.bias + weights.get("output_bias", 0)
    for name, gate in (("attention", layer.gate), ("feed_forward", feed_forward.gate)):
        if isinstance(gate, Gate):
            weights |= {
                f"{name}_gate_branch": gate.branch.weight.T,
                f"{name}_gate_branch_bias": gate.branch.bias,
                f"{name}_gate_stream": gate.stream.weight.T,
                f"{name}_gate_reset": gate.reset.weight.T,
            }
    if contract.memory == "hidden":
        return weights | {
            "project": query.T,
            "project_bias": query_bias,
            "key": key.T,
            "value": value.T,
        }
    project_bias = F.pad(query_bias, (0, 2 * config.d_attention))
    return weights | {"project": torch.cat([query, key, value]).T, "project_bias": project_bias}


def _position_table(model: TransformerXL, index: int, contract: Contract) -> Tensor:
    """[heads, d_head + 1, columns]: distance d's column is W_R R[d], then (v - u) . W_R R[d].

    The columns are distances 0 to clamp, a key that may not be seen, distances -1 to -ahead, and
    with token types another type's score less the same type's (see `bundle.window`).
    """
    config, window, layer = model.config, Window.of(contract), model.layers[index]
    assert isinstance(layer, Layer)
    u, v = model.biases_of(index)

    def with_bias_row(columns: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([columns, ((bias - u) * config.d_head**-0.5)[:, None] @ columns], dim=1)

    def encoded(distances: Tensor) -> Tensor:
        # fp32 angles, as upstream computes them: far away, their rounding is part of the model.
        angles = distances[None] * model.inv_freq[:, None]
        columns = layer.attention.position.weight @ torch.cat([angles.sin(), angles.cos()])
        return with_bias_row(columns.unflatten(0, u.shape), v)

    unseen = torch.zeros(config.n_heads, config.d_head + 1, 1)
    unseen[:, -1] = MASKED_SCORE
    parts = [encoded(torch.arange(window.clamp + 1.0)), unseen]
    if window.ahead:
        parts.append(encoded(-torch.arange(1.0, window.ahead + 1)))
    if config.token_types:
        # Softmax ignores what all of a query's keys share, so the same type can score 0.
        same, other = layer.attention.type_embedding
        parts.append(with_bias_row((other - same)[..., None], model.type_bias_of(index)))
    table = torch.cat(parts, dim=-1)
    # Tensor cores want half-precision products whose inner size is a multiple of 8.
    padding = 0 if contract.memory_dtype == "float32" else -table.shape[1] % 8
    return F.pad(table, (0, 0, 0, padding))
