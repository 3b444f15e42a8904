"""The deployment form: the reference's layer, rearranged for ring buffers and folded weights.

It shares only its weights with the reference, which is what makes parity between them worth checking.
Products run in the weights' type. Norms, softmaxes, GELU, gates and the residual stream stay in fp32.
"""

import math

from txl_export.export.addresses import Addresses
from txl_export.export.symbol import FLOAT, Symbol, Symbols
from txl_export.export.weights import Weight
from txl_export.model import ModelConfig


def layer(
    config: ModelConfig, x: Symbol, memory: list[Symbol], at: Addresses, w: Symbols
) -> tuple[Symbol, list[Symbol]]:
    """One layer on [batch * length, d_model]; `memory` is [keys, values] or [hidden states]."""
    dtype = w["output"].dtype
    attended, memory = _attention(config, x * at.valid.reshape(-1, 1).to(FLOAT), memory, at, w)
    y = (attended.reshape(-1, config.d_attention) @ w["output"]).to(FLOAT)
    if "output_bias" not in w:
        x = _join(config, x, y, w, "attention", config.attention_relu)
    elif config.attention_relu or config.gated:
        x = _join(config, x, y + w["output_bias"], w, "attention", config.attention_relu)
    else:
        x = x + y + w["output_bias"]
    x = x if config.pre_norm else norm(config, x, w, "attention")

    rows = (norm(config, x, w, "feed_forward") if config.pre_norm else x).to(dtype)
    inner = activate(rows @ w["expand"] + w["expand_bias"], config.activation)
    y = (inner @ w["contract"] + w["contract_bias"]).to(FLOAT)
    x = _join(config, x, y, w, "feed_forward", config.feed_forward_relu)
    return x if config.pre_norm else norm(config, x, w, "feed_forward"), memory


def norm(config: ModelConfig, x: Symbol, w: Symbols, name: str) -> Symbol:
    affine = [w[key] for key in (f"{name}_norm_scale", f"{name}_norm_shift") if key in w]
    epsilon = float(config.norm_eps)
    return x.op("LayerNormalization", *affine, axis=-1, epsilon=epsilon, stash_type=1)


def activate(x: Symbol, activation: str) -> Symbol:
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
    """The stream x after a branch y."""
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


def _attention(
    config: ModelConfig, x: Symbol, memory: list[Symbol], at: Addresses, w: Symbols
) -> tuple[Symbol, list[Symbol]]:
    """The attended values, [batch, length, heads, d_head], and the memory. Padding is zero in x."""
    graph, dtype = x.graph, w["output"].dtype

    def attention_input(x: Symbol) -> Symbol:
        return (norm(config, x.to(FLOAT), w, "attention") if config.pre_norm else x).to(dtype)

    def write(ring: Symbol, states: Symbol) -> Symbol:
        # A runtime that is given one buffer for this node's input and output copies nothing.
        return ring.op("ScatterND", at.writes, states)

    projected = attention_input(x) @ w["project"] + w["project_bias"]
    projected = projected.reshape(at.batch, at.length, -1, config.d_head)
    if len(memory) == 1:
        states = write(memory[0], x.to(dtype).reshape(at.batch, at.length, config.d_model))
        context = attention_input(states.reshape(-1, config.d_model))
        keys, values = (
            (context @ w[name]).reshape(at.batch, at.slots, config.n_heads, config.d_head)
            for name in ("key", "value")
        )
        keys, values = keys.transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3)
        scores = _position_scores(config, projected, at, w["positions"])
        return _attend(projected, keys, values, scores), [states]

    # The plugin's fusion finds attention's inputs and output by their names.
    query, key, value = (
        part.named(f"{graph.scope}attention/{name}")
        for name, part in zip(("query", "key", "value"), projected.chunk(3, axis=2), strict=True)
    )
    keys, values = write(memory[0], key), write(memory[1], value)
    scores = _position_scores(config, query, at, w["positions"])
    attended = graph.fused_attention(query, keys, values, scores, config.n_heads) or _attend(
        query, keys.transpose(0, 1, 3, 2), values, scores
    )
    return attended.named(f"{graph.scope}attention/attended"), [keys, values]


def _position_scores(config: ModelConfig, query: Symbol, at: Addresses, table: Symbol) -> Symbol:
    """All of each pair's score but the product of query and key, [batch, heads, length, slots]."""
    assert isinstance(table.operand, Weight)
    _, rows, columns = table.operand.shape
    # A 1 after each query picks up the table's bias row, which also holds the mask. That saves
    # two passes over the scores.
    padding = [0] * 7 + [rows - config.d_head]
    by_distance = query.transpose(0, 2, 1, 3).op("Pad", padding, 1.0, mode="constant") @ table
    by_slot = by_distance.op("GatherElements", at.columns, axis=3)
    if at.other_type is None:
        return by_slot
    return by_slot + at.other_type.to(query.dtype) * by_distance.slice(3, columns - 1, columns)


def _attend(query: Symbol, keys: Symbol, values: Symbol, position_scores: Symbol) -> Symbol:
    """Keys are [batch, heads, d_head, slots], and values [batch, heads, slots, d_head]."""
    scores = query.transpose(0, 2, 1, 3) @ keys + position_scores
    weights = scores.to(FLOAT).op("Softmax", axis=-1)
    return (weights.to(values.dtype) @ values).transpose(0, 2, 1, 3)
