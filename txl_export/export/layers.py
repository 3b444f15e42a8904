"""The deployment form: the reference's layer, rearranged for ring buffers and folded weights.

It shares only its weights with the reference, which is what makes parity between them worth checking.
Products run in the weights' type. Norms, softmaxes, GELU, gates and the residual stream stay in fp32.
"""

import math
from typing import Protocol

from txl_export.bundle import files
from txl_export.bundle.weights import Weights
from txl_export.export.symbol import FLOAT, Symbol, Symbols, concat, where
from txl_export.model import Dense, ModelConfig


class Attention(Protocol):
    """The part of a layer that differs between graphs: where its keys and values are kept."""

    batch: Symbol
    length: Symbol
    valid: Symbol  # [batch, length]: false for padding that may hold anything

    def __call__(self, index: int, x: Symbol, w: Symbols) -> Symbol:
        """Returns a layer's attended values, [batch, length, ...], for its input."""


def forward(config: ModelConfig, segment: Symbol, attention: Attention, weights: Weights) -> Symbol:
    """Returns the hidden states, [batch * length, hidden_width], for ids or for vectors."""
    graph, at = segment.graph, attention
    shared = graph.weights(weights.shared)
    if segment.dtype == FLOAT:
        rows = where(at.valid.unsqueeze(2), segment, 0.0).reshape(-1, config.input_width)
        x = _chain(rows, config.input_layers, shared, "input")
    else:
        x = _embed(config, segment, at, shared).reshape(-1, config.d_model)
    for index, stored in enumerate(weights.layers):
        graph.scope, w = files.layer_scope(index), graph.weights(stored)
        x = _layer(config, x, attention(index, x, w), w)
    graph.scope = "head/"
    x = norm(config, x, shared, "final") if config.final_norm else x
    return _chain(x, config.output_layers, shared, "output")


def _layer(config: ModelConfig, x: Symbol, attended: Symbol, w: Symbols) -> Symbol:
    """Returns a layer's output, from its input [batch * length, d_model] and its attention."""
    dtype = w["output"].dtype
    y = (attended.reshape(-1, config.d_attention) @ w["output"]).to(FLOAT)
    if "output_bias" not in w:
        x = _join(config, x, y, w, "attention", config.attention_relu)
    elif config.attention_relu or config.gated:
        x = _join(config, x, y + w["output_bias"], w, "attention", config.attention_relu)
    else:
        x = x + y + w["output_bias"]
    x = x if config.pre_norm else norm(config, x, w, "attention")

    rows = (norm(config, x, w, "feed_forward") if config.pre_norm else x).to(dtype)
    inner = _activate(rows @ w["expand"] + w["expand_bias"], config.activation)
    y = (inner @ w["contract"] + w["contract_bias"]).to(FLOAT)
    x = _join(config, x, y, w, "feed_forward", config.feed_forward_relu)
    return x if config.pre_norm else norm(config, x, w, "feed_forward")


def norm(config: ModelConfig, x: Symbol, w: Symbols, name: str) -> Symbol:
    affine = [w[key] for key in (f"{name}_norm_scale", f"{name}_norm_shift") if key in w]
    epsilon = float(config.norm_eps)
    return x.op("LayerNormalization", *affine, axis=-1, epsilon=epsilon, stash_type=1)


def _activate(x: Symbol, activation: str) -> Symbol:
    """Opset 18 has no GELU. These are the spellings that runtimes fuse."""
    if activation in ("none", "relu", "tanh"):
        return x if activation == "none" else x.op(activation.capitalize())
    wide = x.to(FLOAT)
    if activation == "gelu":
        curve = wide.op("Div", math.sqrt(2)).op("Erf")
    else:
        curve = ((wide + wide.op("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh")
    return (wide * 0.5 * (curve + 1)).to(x.dtype)


def _join(config: ModelConfig, x: Symbol, y: Symbol, w: Symbols, name: str, relu: bool) -> Symbol:
    """Returns the stream x after a branch y."""
    y = y.op("Relu") if relu else y
    if not config.gated:
        return x + y

    def product(rows: Symbol, part: str) -> Symbol:
        matrix = w[f"{name}_gate_{part}"]
        return (rows.to(matrix.dtype) @ matrix).to(FLOAT)

    d = config.d_model
    from_branch = product(y, "branch") + w[f"{name}_gate_branch_bias"]
    r, z = (from_branch.slice(1, 0, 2 * d) + product(x, "stream")).op("Sigmoid").chunk(2, axis=1)
    h = (from_branch.slice(1, 2 * d, 3 * d) + product(r * x, "reset")).op("Tanh")
    return x + z * (h - x)


def cluster(index: int, hidden: Symbol, w: Symbols) -> Symbol:
    """Returns log-probabilities within a cluster, for [rows, d_model]. The head ends with the tails' totals."""
    hidden = hidden.to(w[f"head_table_{index}"].dtype)
    if f"head_projection_{index}" in w:
        hidden = hidden @ w[f"head_projection_{index}"]
    logits = hidden.op("Gemm", w[f"head_table_{index}"], w[f"head_bias_{index}"], transB=1)
    if index == 0 and "tails_table" in w:
        tails = hidden.op("Gemm", w["tails_table"], w["tails_bias"], transB=1)
        logits = concat([logits, tails], axis=-1)
    return logits.to(FLOAT).op("LogSoftmax", axis=-1)


def cluster_width(config: ModelConfig, index: int) -> int:
    return len(config.clusters[index]) + (0 if index else len(config.cutoffs))


def distribution(config: ModelConfig, rows: Symbol, at: Attention, w: Symbols) -> Symbol:
    """Returns log-probabilities of all ids, [batch, length, vocab_size], for [rows, d_model]."""
    # The parts are reshaped, not their union: a runtime copies a reshape that is a graph's output.
    head, *tails = (
        cluster(i, rows, w).reshape(at.batch, at.length, cluster_width(config, i))
        for i in range(len(config.clusters))
    )
    if not tails:
        return head
    shortlist = config.cutoffs[0]
    tails = [tail + head.slice(2, shortlist + i, shortlist + i + 1) for i, tail in enumerate(tails)]
    return concat([head.slice(2, 0, shortlist), *tails], axis=-1)


def _embed(config: ModelConfig, tokens: Symbol, at: Attention, w: Symbols) -> Symbol:
    # ONNX wraps a negative index. Send it past the end instead, where a runtime reports it.
    tokens = where(at.valid, where(tokens < 0, tokens.like(config.vocab_size), tokens), 0)
    embedded = []
    for i, ids in enumerate(config.clusters):
        offsets = tokens.op("Clip", ids.start, *([ids.stop - 1] if i < len(config.cutoffs) else []))
        rows = w[f"embed_table_{i}"].op("Gather", offsets - ids.start if i else offsets, axis=0)
        if f"embed_projection_{i}" in w:
            rows = rows.reshape(-1, config.width_of(i)) @ w[f"embed_projection_{i}"].transpose(1, 0)
            rows = rows.reshape(at.batch, at.length, config.d_model)
        embedded.append(rows.to(FLOAT))
    chosen = embedded[0]
    for cutoff, rows in zip(config.cutoffs, embedded[1:], strict=True):
        chosen = where((tokens >= cutoff).unsqueeze(2), rows, chosen)
    return chosen * config.d_model**0.5 if config.scale_embeddings else chosen


def _chain(rows: Symbol, layers: list[Dense], w: Symbols, end: str) -> Symbol:
    side = layers[-1].side if len(layers) > 1 else 0
    x = rows.slice(1, 0, layers[0].inputs) if side else rows
    for i, dense in enumerate(layers):
        if side and dense.side:
            x = concat([x, rows.slice(1, layers[0].inputs, layers[0].inputs + side)], axis=1)
        x = _activate(x @ w[f"{end}_{i}"] + w[f"{end}_{i}_bias"], dense.activation)
    return x
