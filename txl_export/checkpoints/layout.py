"""Reads a model whose tensors a `FamilyLayout` names: its embedding or input layers, body and head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from txl_export import limits
from txl_export.checkpoints.body import BodyReader, PartNames
from txl_export.checkpoints.claims import Claims, Plan, Reader, joined
from txl_export.checkpoints.name_map import DenseStep
from txl_export.checkpoints.settings import Settings, build_config, refuse_other_schemes
from txl_export.errors import InputError
from txl_export.model import Dense, ModelConfig, weight_table

PARTS = {
    "qkv": "layers.*.dec_attn.qkv_net",
    "position": "layers.*.dec_attn.r_net",
    "output": "layers.*.dec_attn.o_net",
    "attention_norm": "layers.*.dec_attn.layer_norm",
    "expand": "layers.*.pos_ff.CoreNet.0",
    "contract": "layers.*.pos_ff.CoreNet.3",
    "feed_forward_norm": "layers.*.pos_ff.layer_norm",
    "u": "r_w_bias",
    "v": "r_r_bias",
    "layer_u": "layers.*.dec_attn.r_w_bias",
    "layer_v": "layers.*.dec_attn.r_r_bias",
}


@dataclass(frozen=True)
class FamilyLayout:
    """A family's tensor names. The defaults are the authors' in PyTorch; a star is a number."""

    parts: PartNames = field(default_factory=PARTS.copy)
    table: str = "word_emb.emb_layers.*.weight"
    projection: str = "word_emb.emb_projs.*"
    head_table: str = "crit.out_layers.*.weight"
    head_bias: str | None = "crit.out_layers.*.bias"
    head_projection: str = "crit.out_projs.*"
    cluster_weight: str = "crit.cluster_weight"
    cluster_bias: str = "crit.cluster_bias"
    omits_tied: bool = False  # a head tensor that is absent is the embedding's
    has_head: bool = True
    is_tensorflow: bool = False  # projections are transposed, and each cluster has its own biases


def read_model(
    claims: Claims, layout: FamilyLayout, settings: Settings
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """The tensors fill in what `settings` doesn't say, and must agree with what it does."""
    layout, body = _mapped(claims, layout), BodyReader(claims, layout.parts)
    refuse_other_schemes(_scheme(claims, layout) | settings)
    sizes = body.sizes(settings)
    if claims.name_map.inputs is None:
        sizes |= _vocabulary_sizes(claims, layout, sizes["d_model"])
    settings = sizes | settings | _dense_sizes(claims, settings)
    if layout.cluster_weight in claims and not settings.get("cutoffs"):
        raise InputError(
            "this model has an adaptive softmax whose cutoffs its tensors don't show; give "
            "--config, or --set cutoffs=[20000,40000,200000] with the ones it was trained with"
        )
    if not layout.has_head:
        settings |= {"tie_weights": True, "tie_projs": [True] * limits.MAX_CLUSTERS}
    config = build_config(_ties(claims, layout, build_config(settings)) | settings)
    plan = _claim_embedding(claims, layout, config) | _claim_softmax(claims, layout, config)
    config, layers = body.claim(config)
    plan |= claim_dense(claims, "inputs.", claims.name_map.inputs or (), config.input_layers)
    plan |= claim_dense(claims, "outputs.", claims.name_map.outputs or (), config.output_layers)
    return config, claims.read_all(plan | layers, config)


def claim_dense(claims: Claims, end: str, steps: Sequence[DenseStep], layers: list[Dense]) -> Plan:
    plan: Plan = {}
    for i, (step, dense) in enumerate(zip(steps, layers, strict=False)):
        widths, apart = dense_widths(claims, step), step.continues_branches
        sources = dense_widths(claims, steps[i - 1]) if apart else [dense.inputs] * len(widths)
        weights, biases = [], list[Reader]()
        for layer, width, source in zip(step.layers, widths, sources, strict=True):
            weights.append(claims.claim(claims.weight_of(layer), shape=(width, source)))
            bias, zeros = claims.bias_of(layer), partial(torch.zeros, width)
            biases.append(claims.claim(bias, shape=[width]) if bias in claims else zeros)
        weight = partial(_diagonal, weights) if apart else joined(weights, dense.outputs, -1)
        plan |= {f"{end}{i}.weight": weight, f"{end}{i}.bias": joined(biases, -1)}
    return plan


def dense_widths(claims: Claims, step: DenseStep) -> list[int]:
    return [claims.shape_of(claims.weight_of(layer), rank=2)[0] for layer in step.layers]


def _diagonal(blocks: list[Reader]) -> Tensor:
    return torch.block_diag(*(read() for read in blocks))


def _dense_sizes(claims: Claims, settings: Settings) -> Settings:
    names, found = claims.name_map, Settings()
    for end, steps in (("input", names.inputs), ("output", names.outputs)):
        if steps:
            found[f"{end}_widths"] = [sum(dense_widths(claims, step)) for step in steps]
            found[f"{end}_activations"] = [step.activation for step in steps]
    if names.inputs is not None:
        found |= {"vocab_size": 0, "cutoffs": []}
    if names.inputs:
        first = claims.shape_of(claims.weight_of(names.inputs[0].layers[0]), rank=2)[1]
        side = settings.get("side_inputs", 0) if len(names.inputs) > 1 else 0
        found["d_input"] = first + side if isinstance(side, int) else first
    if names.outputs and names.output_names:
        found["output_names"] = list(names.output_names)
        found["output_sizes"] = dense_widths(claims, names.outputs[-1])
    return found


def _mapped(claims: Claims, layout: FamilyLayout) -> FamilyLayout:
    """Returns the layout with the ends that the user's map names."""
    parts, changes = claims.name_map.parts, dict[str, Any]()

    def like_first(role: str, find: Callable[[str], str]) -> str:
        first = parts[role].replace("*", "0")
        return parts[role] + find(first).removeprefix(first) if "*" in parts[role] else find(first)

    if "embedding" in parts:
        changes["table"] = like_first("embedding", claims.weight_of)
    if "head" in parts:
        bias = like_first("head", claims.bias_of)
        changes["head_table"] = like_first("head", claims.weight_of)
        changes["head_bias"] = bias if bias.replace("*", "0") in claims else None
    if "head_bias" in parts:
        changes["head_bias"] = parts["head_bias"]
    has_head = (layout.has_head or "head" in parts) and claims.name_map.outputs is None
    return replace(layout, has_head=has_head, **changes)


def _scheme(claims: Claims, layout: FamilyLayout) -> Settings:
    """The other attention types and the sampled softmax show in the tensors' names."""
    body = layout.table.partition("word_emb")[0]
    learned = f"{body}r_emb" in claims
    if f"{body}layers.0.dec_attn.q_net.weight" in claims and not claims.name_map.parts:
        return {"attn_type": 3 if learned else 2}
    sampled = "out_layer.bias" in claims and "head" not in claims.name_map.parts
    return {"attn_type": int(learned), "sample_softmax": int(sampled)}


def _vocabulary_sizes(claims: Claims, layout: FamilyLayout, d_model: int) -> Settings:
    names = layout.table, layout.head_table  # a file may keep either of two that are tied
    count = max(1, *(claims.count(name.partition("*")[0]) * ("*" in name) for name in names))
    tables = [claims.shape_of(*(_nth(name, i) for name in names), rank=2) for i in range(count)]
    (*cutoffs, vocab_size), widths = accumulate(rows for rows, _ in tables), [w for _, w in tables]
    sizes = {
        "vocab_size": vocab_size,
        "cutoffs": cutoffs,
        "d_embed": widths[0],
        "div_val": _div_val(widths),
    }
    projected = [_nth(layout.projection, i) in claims or w != d_model for i, w in enumerate(widths)]
    if not layout.is_tensorflow:
        # With one cluster, a div_val above 1 does nothing but add the projection.
        return sizes | {"div_val": 2} if widths == [d_model] and projected[0] else sizes
    start, star, _ = str(layout.head_bias).partition("*")
    if star and claims.count(start) > count:  # one table, whose biases show where it is cut
        count = claims.count(start)
        rows = [claims.shape_of(_nth(str(layout.head_bias), i), rank=1)[0] for i in range(count)]
        sizes["cutoffs"] = list(accumulate(rows[:-1]))
    # A cluster with no projection of its own uses its table's, if that has one.
    inherited = ["tied" if p else "none" for p in projected] * count
    own = [
        "own" if _nth(layout.head_projection, i) in claims else inherited[i] for i in range(count)
    ]
    return sizes | {"embed_projections": projected, "output_projections": own}


def _div_val(widths: Sequence[int]) -> int:
    """Returns the divisor that narrows the first table's width to each of the others'."""
    if len(widths) == 1:
        return 1
    # Rounding down lets several fit, and all that fit describe the same model. If none fits, the
    # nearest leads to an error that names the misshapen table.
    divisors = range(min(max(widths[0] // widths[1], 2), limits.MAX_WIDTH), 1, -1)
    fitting = (d for d in divisors if all(w == widths[0] // d**i for i, w in enumerate(widths)))
    return next(fitting, divisors[0])


def _ties(claims: Claims, layout: FamilyLayout, config: ModelConfig) -> Settings:
    def tied(output: str, embedding: str) -> bool:
        if output not in claims:
            return layout.omits_tied
        return embedding not in claims or claims.same(output, embedding)

    tables = [
        (_nth(layout.head_table, i), _nth(layout.table, i)) for i in range(len(config.tables))
    ]
    projections = [
        tied(_nth(layout.head_projection, i), _nth(layout.projection, config.table_of(i)))
        for i in range(len(config.clusters))
    ]
    return {"tie_weights": all(tied(*pair) for pair in tables), "tie_projs": projections}


def _claim_embedding(claims: Claims, layout: FamilyLayout, config: ModelConfig) -> Plan:
    plan = {}
    for i, ids in enumerate(config.tables):
        width, tied = config.width_of(i), [_nth(layout.head_table, i)] * config.tie_weights
        names = [_nth(layout.table, i), *tied * layout.has_head]
        plan[f"embedding.tables.{i}"] = claims.claim(*names, shape=(len(ids), width))
        if config.embed_projections[i]:
            names = [_nth(layout.projection, i), f"crit.shared_out_projs.{i}"] + [
                _nth(layout.head_projection, cluster)
                for cluster, kind in enumerate(config.output_projections)
                if kind == "tied" and config.table_of(cluster) == i
            ]
            plan[f"embedding.projections.{i}"] = claims.claim(
                *names, shape=(config.d_model, width), transposed=layout.is_tensorflow
            )
    return plan


def _claim_softmax(claims: Claims, layout: FamilyLayout, config: ModelConfig) -> Plan:
    """Claims all that isn't tied. Zeros stand in for a head, or a bias, that the model lacks."""
    names: dict[str, Any] = vars(layout) | {"tables": layout.head_table, "biases": layout.head_bias}
    names["projections"], plan = layout.head_projection, Plan()
    for name, shape in weight_table(config).items():
        scope, kind, index = f"{name}..".split(".")[:3]
        if scope != "softmax":
            continue
        if not layout.has_head or not names[kind]:
            plan[name] = partial(torch.zeros, shape)
        elif kind == "biases" and layout.is_tensorflow and config.div_val == 1:
            clusters = enumerate(config.clusters)
            each = [claims.claim(_nth(names[kind], i), shape=[len(ids)]) for i, ids in clusters]
            plan[name] = joined(each, -1)
        else:
            transposed = kind == "projections" and layout.is_tensorflow
            plan[name] = claims.claim(_nth(names[kind], index), shape=shape, transposed=transposed)
    return plan


def _nth(name: str, number: int | str) -> str:
    return name.replace("*", str(number))
