"""kimiyoung/transformer-xl, tf/: the paper's published models. All sizes come from the shapes."""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from txl_export.checkpoints import torch_layout
from txl_export.checkpoints.body import Body, PartNames
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims, Plan, div_val_of, joined
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.recorded import describe
from txl_export.checkpoints.settings import Options, Settings, build_config
from txl_export.checkpoints.vocabulary import training_tokenizer
from txl_export.errors import InputError
from txl_export.model import ModelConfig

NAME = "authors-tensorflow"

CONVENTIONS = {"norm_eps": 1e-12, "inclusive_window": True, "zero_start": True, "pre_norm": False}
PARTS = {
    "qkv": "layer_*/rel_attn/qkv",
    "position": "layer_*/rel_attn/r",
    "output": "layer_*/rel_attn/o",
    "attention_norm": "layer_*/rel_attn/LayerNorm",
    "expand": "layer_*/ff/layer_1",
    "contract": "layer_*/ff/layer_2",
    "feed_forward_norm": "layer_*/ff/LayerNorm",
    "u": "r_w_bias",
    "v": "r_r_bias",
}


@dataclass(frozen=True)
class Scopes:
    embedding: str = "adaptive_embed/"
    softmax: str = "adaptive_softmax/"


def recognises(contents: Contents) -> bool:
    has_layers = "r_w_bias" in contents.tensors and contents.has("layer_0/rel_attn/")
    return has_layers and "seg_embed" not in contents.tensors


def load(contents: Contents, options: Options) -> Checkpoint:
    settings, lengths = describe(contents, options, CONVENTIONS, trust_config=False)
    config, weights = read_model(contents, settings, PARTS, Scopes())
    tokenizer = training_tokenizer(config, options, contents.folder)
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)


def read_model(
    contents: Contents, settings: Settings, parts: PartNames, scopes: Scopes
) -> tuple[ModelConfig, dict[str, Tensor]]:
    claims = Claims(contents)
    if claims.name_map.has_ends:
        table = f"{scopes.embedding}lookup_table"
        layout = torch_layout.Layout("", table, table, f"{scopes.softmax}bias")
        return torch_layout.read_model(claims, layout, settings, parts)
    body = Body(claims, parts)
    sizes = body.sizes(settings)
    config = build_config(sizes | _sizes(claims, scopes, sizes["d_model"]) | settings)
    if not config.tie_weights:
        raise InputError("TensorFlow checkpoints always tie their weights; remove tie_weights")
    plan = _claim_embedding(claims, scopes.embedding, config)
    plan |= _claim_head(claims, scopes.softmax, config)
    config, layers = body.claim(config)
    return config, claims.read_all(plan | layers, config)


def _sizes(claims: Claims, ends: Scopes, d_model: int) -> Settings:
    n_tables = claims.count(f"{ends.embedding}cutoff_")
    scopes = [f"{ends.embedding}cutoff_{i}/" for i in range(n_tables)] or [ends.embedding]
    tables = [claims.shape_of(f"{scope}lookup_table", rank=2) for scope in scopes]
    n_clusters = max(claims.count(f"{ends.softmax}cutoff_"), len(tables))
    if n_clusters == len(tables):
        cluster_sizes = [rows for rows, _ in tables]
    else:  # one table for all clusters, whose biases show where they are cut
        cluster_sizes = [
            claims.shape_of(f"{ends.softmax}cutoff_{i}/b", rank=1)[0] for i in range(n_clusters)
        ]
    projected = [
        f"{scope}proj_W" in claims or width != d_model
        for scope, (_, width) in zip(scopes, tables, strict=True)
    ]
    # A cluster with no projection of its own uses its table's, if that has one.
    inherited = ["tied" if p else "none" for p in projected] * n_clusters
    return {
        "vocab_size": sum(rows for rows, _ in tables),
        "cutoffs": list(accumulate(cluster_sizes[:-1])),
        "d_embed": tables[0][1],
        "div_val": div_val_of([width for _, width in tables]),
        "embed_projections": projected,
        "output_projections": [
            "own" if f"{ends.softmax}cutoff_{i}/proj" in claims else inherited[i]
            for i in range(n_clusters)
        ],
    }


def _claim_embedding(claims: Claims, embedding: str, config: ModelConfig) -> Plan:
    plan = {}
    for i, ids in enumerate(config.tables):
        scope = embedding if config.div_val == 1 else f"{embedding}cutoff_{i}/"
        width = config.width_of(i)
        plan[f"embedding.tables.{i}"] = claims.claim(
            f"{scope}lookup_table", shape=(len(ids), width)
        )
        if config.embed_projections[i]:
            plan[f"embedding.projections.{i}"] = claims.claim(
                f"{scope}proj_W", shape=(config.d_model, width), transposed=True
            )
    return plan


def _claim_head(claims: Claims, softmax: str, config: ModelConfig) -> Plan:
    if not config.cutoffs:
        return {"softmax.biases.0": claims.claim(f"{softmax}bias", shape=[config.vocab_size])}
    biases = [
        claims.claim(f"{softmax}cutoff_{i}/b", shape=[len(ids)])
        for i, ids in enumerate(config.clusters)
    ]
    if config.div_val == 1:
        biases = [joined(biases, -1)]
    plan = {f"softmax.biases.{i}": bias for i, bias in enumerate(biases)}
    for i, kind in enumerate(config.output_projections):
        if kind == "own":
            plan[f"softmax.projections.{i}"] = claims.claim(
                f"{softmax}cutoff_{i}/proj",
                shape=(config.d_model, config.width_of(i)),
                transposed=True,
            )
    n_tails, scope = len(config.cutoffs), f"{softmax}cutoff_0/"
    return plan | {
        "softmax.cluster_weight": claims.claim(
            f"{scope}cluster_W", shape=(n_tails, config.d_embed)
        ),
        "softmax.cluster_bias": claims.claim(f"{scope}cluster_b", shape=[n_tails]),
    }
