"""The tensor names that the three PyTorch families inherit from the authors' model."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from txl_export.checkpoints.claims import Claims, Plan, claim_layers, div_val_of, joined
from txl_export.checkpoints.settings import Settings, build_config, refuse_other_schemes
from txl_export.config import ModelConfig
from txl_export.errors import InputError

_LAYER = {
    "attention.qkv": ".dec_attn.qkv_net.weight",
    "attention.position.weight": ".dec_attn.r_net.weight",
    "attention.output.weight": ".dec_attn.o_net.weight",
    "norm.weight": ".dec_attn.layer_norm.weight",
    "norm.bias": ".dec_attn.layer_norm.bias",
    "feed_forward.expand.weight": ".pos_ff.CoreNet.0.weight",
    "feed_forward.expand.bias": ".pos_ff.CoreNet.0.bias",
    "feed_forward.contract.weight": ".pos_ff.CoreNet.3.weight",
    "feed_forward.contract.bias": ".pos_ff.CoreNet.3.bias",
    "feed_forward.norm.weight": ".pos_ff.layer_norm.weight",
    "feed_forward.norm.bias": ".pos_ff.layer_norm.bias",
}
_BIASES = {"content_bias": "r_w_bias", "position_bias": "r_r_bias"}


@dataclass(frozen=True)
class Layout:
    """Where a family departs from the authors' names."""

    body: str = ""  # the prefix of all but the head
    output_table: str = "crit.out_layers.{}.weight"
    output_bias: str = "crit.out_layers.{}.bias"
    omits_tied: bool = False  # a head tensor that is absent is the embedding's
    has_head: bool = True

    def table(self, index: int) -> str:
        return f"{self.body}word_emb.emb_layers.{index}.weight"

    def projection(self, index: int) -> str:
        return f"{self.body}word_emb.emb_projs.{index}"

    def bias(self, name: str, layer: int) -> str:
        return f"{self.body}layers.{layer}.dec_attn.{name}"


def read_model(
    claims: Claims, layout: Layout, settings: Settings
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """The tensors fill in what `settings` doesn't say, and must agree with what it does."""
    refuse_other_schemes(_scheme(claims, layout) | settings)
    settings = _sizes(claims, layout) | settings
    if "crit.cluster_weight" in claims and not settings.get("cutoffs"):
        raise InputError(
            "this model has an adaptive softmax whose cutoffs its tensors don't show; give "
            "--config, or --set cutoffs=[20000,40000,200000] with the ones it was trained with"
        )
    config = build_config(_ties(claims, layout, build_config(settings)) | settings)
    plan = _claim_embedding(claims, layout, config)
    plan |= claim_layers(claims, config, f"{layout.body}layers.", _LAYER, transposed=False)
    plan |= _claim_positions(claims, layout, config)
    plan |= _claim_head(claims, layout, config) if layout.has_head else _blank_head(config)
    return config, claims.read_all(plan, config)


def _scheme(claims: Claims, layout: Layout) -> Settings:
    """The other attention types and the sampled softmax, which show in the tensors' names."""
    learned = f"{layout.body}r_emb" in claims
    if f"{layout.body}layers.0.dec_attn.q_net.weight" in claims:
        return {"attn_type": 3 if learned else 2}
    return {"attn_type": int(learned), "sample_softmax": int("out_layer.bias" in claims)}


def _sizes(claims: Claims, layout: Layout) -> Settings:
    n_tables = max(1, claims.count(f"{layout.body}word_emb.emb_layers."))
    tables = [
        claims.shape_of(layout.table(i), layout.output_table.format(i), rank=2)
        for i in range(n_tables)
    ]
    *cutoffs, vocab_size = accumulate(rows for rows, _ in tables)
    expand = _LAYER["feed_forward.expand.weight"]
    d_inner, d_model = claims.shape_of(f"{layout.body}layers.0{expand}", rank=2)
    shared, first = f"{layout.body}r_w_bias", layout.bias("r_w_bias", 0)
    n_heads, d_head = claims.shape_of(shared, first, rank=2)
    div_val = div_val_of([width for _, width in tables])
    if div_val == 1 and tables[0][1] == d_model and layout.projection(0) in claims:
        div_val = 2  # with one cluster, a div_val above 1 does nothing but add the projection
    return {
        "vocab_size": vocab_size,
        "cutoffs": cutoffs,
        "d_embed": tables[0][1],
        "div_val": div_val,
        "n_layers": claims.count(f"{layout.body}layers."),
        "d_model": d_model,
        "d_inner": d_inner,
        "n_heads": n_heads,
        "d_head": d_head,
        "untied_biases": shared not in claims,
    }


def _ties(claims: Claims, layout: Layout, config: ModelConfig) -> Settings:
    def tied(output: str, embedding: str) -> bool:
        return claims.same(output, embedding) if output in claims else layout.omits_tied

    return {
        "tie_weights": all(
            tied(layout.output_table.format(i), layout.table(i)) for i in range(len(config.tables))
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
        tied = [layout.output_table.format(i)] if config.tie_weights else []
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


def _claim_positions(claims: Claims, layout: Layout, config: ModelConfig) -> Plan:
    shape = (config.n_heads, config.d_head)
    plan = {"inv_freq": claims.claim(f"{layout.body}pos_emb.inv_freq", shape=[config.d_model // 2])}
    for ours, theirs in _BIASES.items():
        per_layer = [layout.bias(theirs, layer) for layer in range(config.n_layers)]
        if config.untied_biases:
            readers = [claims.claim(name, shape=shape) for name in per_layer]
        else:
            readers = [claims.claim(layout.body + theirs, *per_layer, shape=shape)]
        plan[ours] = joined(readers, -1, *shape)
    return plan


def _claim_head(claims: Claims, layout: Layout, config: ModelConfig) -> Plan:
    return {
        f"softmax.{ours}": claims.claim(theirs, shape=shape)
        for ours, theirs, shape in _head_tensors(layout, config)
    }


def _blank_head(config: ModelConfig) -> Plan:
    return {
        f"softmax.{ours}": partial(torch.zeros, shape)
        for ours, _, shape in _head_tensors(Layout(), config)
    }


def _head_tensors(layout: Layout, config: ModelConfig) -> list[tuple[str, str, tuple[int, ...]]]:
    """The reference's name, the family's name and the shape of all that isn't tied."""
    found: list[tuple[str, str, tuple[int, ...]]] = []
    for i, ids in enumerate(config.tables):
        found.append((f"biases.{i}", layout.output_bias.format(i), (len(ids),)))
        if not config.tie_weights:
            shape = (len(ids), config.width_of(i))
            found.append((f"tables.{i}", layout.output_table.format(i), shape))
    for i, kind in enumerate(config.output_projections):
        if kind == "own":
            shape = (config.d_model, config.width_of(i))
            found.append((f"projections.{i}", f"crit.out_projs.{i}", shape))
    if n_tails := len(config.cutoffs):
        found.append(("cluster_weight", "crit.cluster_weight", (n_tails, config.d_embed)))
        found.append(("cluster_bias", "crit.cluster_bias", (n_tails,)))
    return found
