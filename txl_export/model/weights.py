"""The name and shape of every weight that a description calls for."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from txl_export.model.config import Dense, ModelConfig

Shapes = dict[str, tuple[int, ...]]


def weight_table(config: ModelConfig) -> Shapes:
    """As the reference model names and orders them. Matrices are [outputs, inputs]."""
    biases = (config.n_layers if config.untied_biases else 1, config.n_heads, config.d_head)
    shapes: Shapes = {"content_bias": biases, "position_bias": biases}
    if config.token_types:
        shapes["type_bias"] = biases
    shapes["inv_freq"] = (config.d_model // 2,)
    shapes |= _within("embedding", _embedding(config)) | _chain("inputs", config.input_layers)
    layer = _layer(config)
    for index in range(config.n_layers):
        shapes |= _within(f"layers.{index}", layer)
    if config.final_norm:
        shapes |= _norm("final_norm", config)
    if config.has_softmax:
        shapes |= _within("softmax", _softmax(config))
    return shapes | _chain("outputs", config.output_layers)


def _layer(config: ModelConfig) -> Shapes:
    d_model, d_attention = config.d_model, config.d_attention
    types: Shapes = {"attention.type_embedding": (2, config.n_heads, config.d_head)}
    gate = {
        **_linear("branch", d_model, 3 * d_model),
        **_linear("stream", d_model, 2 * d_model, bias=False),
        **_linear("reset", d_model, d_model, bias=False),
    }
    return {
        **(types if config.token_types else {}),
        **_linear("attention.query", d_model, d_attention, bias=False),
        **_linear("attention.key_value", d_model, 2 * d_attention, bias=False),
        **_linear("attention.position", d_model, d_attention, bias=False),
        **_linear("attention.output", d_attention, d_model, bias=config.attention_bias),
        **_norm("norm", config),
        **(_within("gate", gate) if config.gated else {}),
        **_linear("feed_forward.expand", d_model, config.d_inner),
        **_linear("feed_forward.contract", config.d_inner, d_model),
        **_norm("feed_forward.norm", config),
        **(_within("feed_forward.gate", gate) if config.gated else {}),
    }


def _embedding(config: ModelConfig) -> Shapes:
    return _tables(config) | _projections(config, list(config.embed_projections))


def _softmax(config: ModelConfig) -> Shapes:
    tails = len(config.cutoffs)
    totals: Shapes = {"cluster_weight": (tails, config.d_embed), "cluster_bias": (tails,)}
    return {
        **(totals if tails else {}),
        **({} if config.tie_weights else _tables(config)),
        **{f"biases.{i}": (len(ids),) for i, ids in enumerate(config.tables)},
        **_projections(config, [kind == "own" for kind in config.output_projections]),
    }


def _tables(config: ModelConfig) -> Shapes:
    return {f"tables.{i}": (len(ids), config.width_of(i)) for i, ids in enumerate(config.tables)}


def _projections(config: ModelConfig, present: list[bool]) -> Shapes:
    return {
        f"projections.{i}": (config.d_model, config.width_of(i)) for i, p in enumerate(present) if p
    }


def _chain(name: str, layers: list[Dense]) -> Shapes:
    shapes: Shapes = {}
    for index, dense in enumerate(layers):
        shapes |= _linear(f"{name}.{index}", dense.inputs, dense.outputs)
    return shapes


def _linear(name: str, inputs: int, outputs: int, *, bias: bool = True) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


def _norm(name: str, config: ModelConfig) -> Shapes:
    return {f"{name}.weight": (config.d_model,), f"{name}.bias": (config.d_model,)}


def _within(scope: str, shapes: Shapes) -> Shapes:
    return {f"{scope}.{name}": shape for name, shape in shapes.items()}
