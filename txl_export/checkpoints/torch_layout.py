"""The tensor names that the three PyTorch families inherit from the authors' model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from txl_export import limits
from txl_export.checkpoints import dense
from txl_export.checkpoints.body import Body, PartNames
from txl_export.checkpoints.claims import Claims, Plan, div_val_of
from txl_export.checkpoints.settings import Settings, build_config, refuse_other_schemes
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table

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
class Layout:
    """Where a family departs from the authors' names. A star stands for a number."""

    body: str = ""  # the prefix of all but the head
    input_table: str = "word_emb.emb_layers.*.weight"
    output_table: str = "crit.out_layers.*.weight"
    output_bias: str | None = "crit.out_layers.*.bias"
    omits_tied: bool = False  # a head tensor that is absent is the embedding's
    has_head: bool = True

    @property
    def parts(self) -> PartNames:
        return {part: self.body + name for part, name in PARTS.items()}

    def table(self, index: int) -> str:
        return self.input_table.replace("*", str(index))

    def head_table(self, index: int) -> str:
        return self.output_table.replace("*", str(index))

    def projection(self, index: int) -> str:
        return f"{self.body}word_emb.emb_projs.{index}"


def read_model(
    claims: Claims, layout: Layout, settings: Settings, parts: PartNames | None = None
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """The tensors fill in what `settings` doesn't say, and must agree with what it does."""
    layout, body = _mapped(claims, layout), Body(claims, parts or layout.parts)
    refuse_other_schemes(_scheme(claims, layout) | settings)
    sizes = body.sizes(settings)
    if claims.name_map.inputs is None:
        sizes |= _vocabulary_sizes(claims, layout, sizes["d_model"])
    settings = sizes | settings | dense.sizes(claims, settings)
    if "crit.cluster_weight" in claims and not settings.get("cutoffs"):
        raise InputError(
            "this model has an adaptive softmax whose cutoffs its tensors don't show; give "
            "--config, or --set cutoffs=[20000,40000,200000] with the ones it was trained with"
        )
    if not layout.has_head:
        settings |= {"tie_weights": True, "tie_projs": [True] * limits.MAX_CLUSTERS}
    config = build_config(_ties(claims, layout, build_config(settings)) | settings)
    plan = _claim_embedding(claims, layout, config)
    config, layers = body.claim(config)
    plan |= layers | dense.claim(claims, config)
    if config.has_softmax:
        plan |= _claim_head(claims, layout, config)
    return config, claims.read_all(plan, config)


def _mapped(claims: Claims, layout: Layout) -> Layout:
    """With the ends that the user's map names."""
    parts, changes = claims.name_map.parts, dict[str, Any]()

    def like_first(role: str, find: Callable[[str], str]) -> str:
        first = parts[role].replace("*", "0")
        return parts[role] + find(first).removeprefix(first) if "*" in parts[role] else find(first)

    if "embedding" in parts:
        changes["input_table"] = like_first("embedding", claims.weight_of)
    if "head" in parts:
        bias = like_first("head", claims.bias_of)
        changes["output_table"] = like_first("head", claims.weight_of)
        changes["output_bias"] = bias if bias.replace("*", "0") in claims else None
    if "head_bias" in parts:
        changes["output_bias"] = parts["head_bias"]
    has_head = (layout.has_head or "head" in parts) and claims.name_map.outputs is None
    return dataclasses.replace(layout, has_head=has_head, **changes)


def _scheme(claims: Claims, layout: Layout) -> Settings:
    """The other attention types and the sampled softmax, which show in the tensors' names."""
    learned = f"{layout.body}r_emb" in claims
    if f"{layout.body}layers.0.dec_attn.q_net.weight" in claims and not claims.name_map.parts:
        return {"attn_type": 3 if learned else 2}
    sampled = "out_layer.bias" in claims and "head" not in claims.name_map.parts
    return {"attn_type": int(learned), "sample_softmax": int(sampled)}


def _vocabulary_sizes(claims: Claims, layout: Layout, d_model: int) -> Settings:
    start, star, _ = layout.input_table.partition("*")
    tables = [
        claims.shape_of(layout.table(i), layout.head_table(i), rank=2)
        for i in range(max(1, claims.count(start)) if star else 1)
    ]
    *cutoffs, vocab_size = accumulate(rows for rows, _ in tables)
    div_val = div_val_of([width for _, width in tables])
    if div_val == 1 and tables[0][1] == d_model and layout.projection(0) in claims:
        div_val = 2  # with one cluster, a div_val above 1 does nothing but add the projection
    return {
        "vocab_size": vocab_size,
        "cutoffs": cutoffs,
        "d_embed": tables[0][1],
        "div_val": div_val,
    }


def _ties(claims: Claims, layout: Layout, config: ModelConfig) -> Settings:
    def tied(output: str, embedding: str) -> bool:
        return claims.same(output, embedding) if output in claims else layout.omits_tied

    return {
        "tie_weights": all(
            tied(layout.head_table(i), layout.table(i)) for i in range(len(config.tables))
        ),
        "tie_projs": [
            tied(f"crit.out_projs.{i}", layout.projection(config.table_of(i)))
            for i in range(len(config.clusters))
        ],
    }


def _claim_embedding(claims: Claims, layout: Layout, config: ModelConfig) -> Plan:
    plan = {}
    for i, ids in enumerate(config.tables):
        width = config.width_of(i)
        tied = [layout.head_table(i)] if config.tie_weights and layout.has_head else []
        plan[f"embedding.tables.{i}"] = claims.claim(
            layout.table(i), *tied, shape=(len(ids), width)
        )
        if config.embed_projections[i]:
            tied = [f"crit.shared_out_projs.{i}"] + [
                f"crit.out_projs.{cluster}"
                for cluster, kind in enumerate(config.output_projections)
                if kind == "tied" and config.table_of(cluster) == i
            ]
            plan[f"embedding.projections.{i}"] = claims.claim(
                layout.projection(i), *tied, shape=(config.d_model, width)
            )
    return plan


def _claim_head(claims: Claims, layout: Layout, config: ModelConfig) -> Plan:
    """All that isn't tied. Zeros stand in for a head, or a bias, that the model doesn't have."""
    plan: Plan = {}
    for name, shape in weight_table(config).items():
        scope, kind, index = f"{name}..".split(".")[:3]
        if scope == "softmax":
            theirs = {
                "tables": layout.output_table,
                "biases": layout.output_bias,
                "projections": "crit.out_projs.*",
            }.get(kind, f"crit.{kind}")
            plan[name] = partial(torch.zeros, shape)
            if layout.has_head and theirs:
                plan[name] = claims.claim(theirs.replace("*", index), shape=shape)
    return plan
