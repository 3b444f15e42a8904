"""kimiyoung/transformer-xl, tf/: the paper's published models. All sizes come from the shapes."""

from functools import partial
from itertools import accumulate

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims, Plan, claim_layers, div_val_of, joined
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.settings import Options, Settings, build_config
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary
from txl_export.config import ModelConfig
from txl_export.errors import InputError
from txl_export.reference.attention import inverse_frequencies

NAME = "authors-tensorflow"

_CONVENTIONS = {"norm_eps": 1e-12, "inclusive_window": True, "zero_start": True}
_TRAINING_STATE = r".*/Adam(_\d+)?|(.*/)?(beta[12]_power|global_step)(_\d+)?"
_EMBEDDING = "transformer/adaptive_embed/"
_SOFTMAX = "transformer/adaptive_softmax/"
_LAYERS = "transformer/layer_"
_LAYER = {
    "attention.qkv": "/rel_attn/qkv/kernel",
    "attention.position.weight": "/rel_attn/r/kernel",
    "attention.output.weight": "/rel_attn/o/kernel",
    "norm.weight": "/rel_attn/LayerNorm/gamma",
    "norm.bias": "/rel_attn/LayerNorm/beta",
    "feed_forward.expand.weight": "/ff/layer_1/kernel",
    "feed_forward.expand.bias": "/ff/layer_1/bias",
    "feed_forward.contract.weight": "/ff/layer_2/kernel",
    "feed_forward.contract.bias": "/ff/layer_2/bias",
    "feed_forward.norm.weight": "/ff/LayerNorm/gamma",
    "feed_forward.norm.bias": "/ff/LayerNorm/beta",
}
_BIASES = {"content_bias": "transformer/r_w_bias", "position_bias": "transformer/r_r_bias"}


def recognises(contents: Contents) -> bool:
    return contents.has(_EMBEDDING) or contents.has(_LAYERS)


def load(contents: Contents, options: Options) -> Checkpoint:
    claims = Claims(contents)
    claims.ignore(_TRAINING_STATE)
    config = build_config(_CONVENTIONS | _sizes(claims) | options.settings)
    if not config.tie_weights:
        raise InputError("TensorFlow checkpoints always tie their weights; remove tie_weights")
    plan = _claim_embedding(claims, config) | _claim_head(claims, config)
    plan |= claim_layers(claims, config, _LAYERS, _LAYER, transposed=True)
    heads = (config.n_heads, config.d_head)
    shape = (config.n_layers, *heads) if config.untied_biases else heads
    for ours, theirs in _BIASES.items():
        plan[ours] = joined([claims.claim(theirs, shape=shape)], -1, *heads)
    plan["inv_freq"] = partial(inverse_frequencies, config.d_model)
    weights = claims.read_all(plan, config)
    tokenizer = choose_tokenizer(config, options, find_vocabulary(contents.path.parent))
    lengths = options.lengths("unknown")
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)


def _table_scopes(claims: Claims) -> list[str]:
    n_tables = claims.count(f"{_EMBEDDING}cutoff_")
    return [f"{_EMBEDDING}cutoff_{i}/" for i in range(n_tables)] or [_EMBEDDING]


def _sizes(claims: Claims) -> Settings:
    scopes = _table_scopes(claims)
    tables = [claims.shape_of(f"{scope}lookup_table", rank=2) for scope in scopes]
    n_clusters = max(claims.count(f"{_SOFTMAX}cutoff_"), len(tables))
    if n_clusters == len(tables):
        cluster_sizes = [rows for rows, _ in tables]
    else:  # one table for all clusters, whose biases show where they are cut
        cluster_sizes = [claims.shape_of(_bias(i), rank=1)[0] for i in range(n_clusters)]
    d_model, d_inner = claims.shape_of(f"{_LAYERS}0/ff/layer_1/kernel", rank=2)
    untied = len(claims.shape_of(_BIASES["content_bias"])) == 3
    *_, n_heads, d_head = claims.shape_of(_BIASES["content_bias"], rank=2 + untied)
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
            "own" if _projection(i) in claims else inherited[i] for i in range(n_clusters)
        ],
        "n_layers": claims.count(_LAYERS),
        "d_model": d_model,
        "d_inner": d_inner,
        "n_heads": n_heads,
        "d_head": d_head,
        "untied_biases": untied,
    }


def _claim_embedding(claims: Claims, config: ModelConfig) -> Plan:
    plan = {}
    for i, ids in enumerate(config.tables):
        scope = _EMBEDDING if config.div_val == 1 else f"{_EMBEDDING}cutoff_{i}/"
        width = config.width_of(i)
        plan[f"embedding.tables.{i}"] = claims.claim(
            f"{scope}lookup_table", shape=(len(ids), width)
        )
        if config.embed_projections[i]:
            plan[f"embedding.projections.{i}"] = claims.claim(
                f"{scope}proj_W", shape=(config.d_model, width), transposed=True
            )
    return plan


def _claim_head(claims: Claims, config: ModelConfig) -> Plan:
    if not config.cutoffs:
        return {"softmax.biases.0": claims.claim(f"{_SOFTMAX}bias", shape=[config.vocab_size])}
    biases = [claims.claim(_bias(i), shape=[len(ids)]) for i, ids in enumerate(config.clusters)]
    if config.div_val == 1:
        biases = [joined(biases, -1)]
    plan = {f"softmax.biases.{i}": bias for i, bias in enumerate(biases)}
    for i, kind in enumerate(config.output_projections):
        if kind == "own":
            plan[f"softmax.projections.{i}"] = claims.claim(
                _projection(i), shape=(config.d_model, config.width_of(i)), transposed=True
            )
    n_tails, scope = len(config.cutoffs), f"{_SOFTMAX}cutoff_0/"
    return plan | {
        "softmax.cluster_weight": claims.claim(
            f"{scope}cluster_W", shape=(n_tails, config.d_embed)
        ),
        "softmax.cluster_bias": claims.claim(f"{scope}cluster_b", shape=[n_tails]),
    }


def _bias(cluster: int) -> str:
    return f"{_SOFTMAX}cutoff_{cluster}/b"


def _projection(cluster: int) -> str:
    return f"{_SOFTMAX}cutoff_{cluster}/proj"
