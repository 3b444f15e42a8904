"""transformers' XLNet classes, as release 4.37.2 runs them, without the second attention stream."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims, Plan, Reader, joined
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.settings import Options, Settings, build_config, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, hugging_face_vocabulary
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.model.reference.attention import inverse_frequencies

NAME = "xlnet"

# transformers has no limit on either length. These are the ones that XLNet was trained for.
_DEFAULTS = {"segment_len": 512, "mem_len": 512, "norm_eps": 1e-12}
_LAYER = {"untied_biases": True, "scale_embeddings": False, "token_types": True}
_SETTINGS = ("vocab_size", "n_layer", "d_model", "n_head", "d_inner", "clamp_len", "same_length")
_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_POOLINGS = {"last": "last", "cls_index": "last", "first": "first", "mean": "mean"}
_HEADS = {"logits_proj": "classify", "classifier": "tag", "qa_outputs": "answer"}
_SUMMARY = "sequence_summary.summary"
_BIASES = {"content_bias": "r_w_bias", "position_bias": "r_r_bias", "type_bias": "r_s_bias"}
_AS_THEY_ARE = {
    "attention.type_embedding": "rel_attn.seg_embed",
    **{
        f"{ours}.{part}": f"{theirs}.{part}"
        for part in ("weight", "bias")
        for ours, theirs in (
            ("norm", "rel_attn.layer_norm"),
            ("feed_forward.expand", "ff.layer_1"),
            ("feed_forward.contract", "ff.layer_2"),
            ("feed_forward.norm", "ff.layer_norm"),
        )
    },
}
_NOTES = {
    "reuse_len": "reuse_len is for pretraining's overlapping segments; here memory keeps every token.",
    "bi_data": "bi_data is for pretraining's reversed rows; here every row is read forwards.",
}

Head = list[tuple[str, str]]  # each dense layer's name in the file, and its activation


def recognises(contents: Contents) -> bool:
    return any(f"{body}layer.0.rel_attn.q" in contents.tensors for body in ("transformer.", ""))


def load(contents: Contents, options: Options) -> Checkpoint:
    recorded = contents.config if options.config is None else options.config
    if not recorded:
        raise InputError(
            f"{contents.path} holds XLNet's weights without their config.json; "
            "put it beside them, or give --config"
        )
    claims = Claims(contents)
    body = "transformer." if contents.has("transformer.") else ""
    bare = options.overrides.get("output_widths") == []
    head, task = ([], {"kind": "embed"}) if bare else _head(claims, recorded)
    ends = {
        "output_widths": [claims.shape_of(f"{name}.weight", rank=2)[0] for name, _ in head],
        "output_activations": [activation for _, activation in head],
    }
    settings = _DEFAULTS | _LAYER | _sizes(claims, body) | _settings(recorded) | ends
    config = build_config(settings | options.overrides)
    if config.same_length:
        raise InputError(
            "XLNet's same_length is not Transformer-XL's, and is not supported; "
            "give --set same_length=false to run these weights without it"
        )
    if task["kind"] == "classify" and config.hidden_width == 1:
        task["kind"] = "regress"
    if task["kind"] in ("classify", "classify_many", "tag"):
        task["labels"] = _labels(recorded, config.hidden_width)
    if type(pad_id := recorded.get("pad_token_id", 5)) is int:
        task["pad_id"] = pad_id

    claims.ignore(rf"{body}mask_emb|lm_loss\..*")  # the second stream's input, and its head
    if bare:
        claims.ignore(r"(?!transformer\.|layer\.|word_embedding\.).*")
    tokenizer = choose_tokenizer(config, options, hugging_face_vocabulary(contents.folder))
    return Checkpoint(
        config,
        claims.read_all(_plan(claims, config, body, head), config),
        NAME,
        str(contents.path),
        "evaluation",
        tokenizer,
        notes=tuple(note for key, note in _NOTES.items() if recorded.get(key) not in (None, 0, -1)),
        has_head=False,
        task=task,
    )


def _sizes(claims: Claims, body: str) -> Settings:
    d_model, n_heads, d_head = claims.shape_of(f"{body}layer.0.rel_attn.q", rank=3)
    return {
        "vocab_size": claims.shape_of(f"{body}word_embedding.weight", rank=2)[0],
        "n_layers": claims.count(f"{body}layer."),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": d_head,
        "d_inner": claims.shape_of(f"{body}layer.0.ff.layer_1.weight", rank=2)[0],
    }


def _settings(recorded: Mapping[str, Any]) -> Settings:
    both_ways = _choice(recorded, "attn_type", "bi", {"bi": True, "uni": False})
    values = {key: recorded.get(key) for key in _SETTINGS} | {
        "activation": _choice(recorded, "ff_activation", "gelu", _ACTIVATIONS),
        "norm_eps": recorded.get("layer_norm_eps"),
        "mem_len": recorded.get("mem_len") or None,  # to transformers, 0 means no limit
        "bidirectional": both_ways,
    }
    # Attention in both directions has no mask for same_length to change.
    return settings_from(values | ({"same_length": False} if both_ways else {}))


def _head(claims: Claims, recorded: Mapping[str, Any]) -> tuple[Head, dict[str, Any]]:
    if "start_logits.dense.weight" in claims:
        raise InputError(
            "XLNetForQuestionAnswering's beam-search head is not supported; give a model with "
            "the simple head, or give --set output_widths=[] for its hidden states"
        )
    name = next((name for name in _HEADS if f"{name}.weight" in claims), None)
    if name is None:
        return [], {"kind": "embed"}
    if _HEADS[name] != "classify":
        return [(name, "none")], {"kind": _HEADS[name]}
    pooling = _choice(recorded, "summary_type", "last", _POOLINGS)
    activation = "none"
    if recorded.get("summary_activation", "tanh"):
        activation = _choice(recorded, "summary_activation", "tanh", _ACTIVATIONS)
    # The head runs at every position and is pooled afterwards, which a mean allows if it is linear.
    if activation != "none" and (pooling == "mean" or f"{_SUMMARY}.weight" not in claims):
        cause = "summary_type 'mean'" if pooling == "mean" else "summary_use_proj false"
        raise InputError(
            f"a classifier with {cause} and a summary_activation is not supported; "
            "give --set output_widths=[] for its hidden states"
        )
    summary = [(_SUMMARY, activation)] if f"{_SUMMARY}.weight" in claims else []
    task = {"kind": "classify", "pooling": pooling}
    return [*summary, (name, "none")], task | _problem(recorded)


def _problem(recorded: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {"regression": "regress", "multi_label_classification": "classify_many"}
    kind = kinds.get(str(recorded.get("problem_type")))
    return {"kind": kind} if kind else {}


def _labels(recorded: Mapping[str, Any], count: int) -> list[str]:
    names = recorded.get("id2label")
    by_id = {str(i): name for i, name in names.items()} if isinstance(names, dict) else {}
    return [str(by_id.get(str(i), f"LABEL_{i}")) for i in range(count)]


def _choice(recorded: Mapping[str, Any], key: str, default: str, known: Mapping[str, Any]) -> Any:
    value = recorded.get(key, default)
    if not isinstance(value, str) or value not in known:
        raise InputError(
            f"XLNet's {key} {value!r:.40} is not supported; give a model with one of {', '.join(known)}"
        )
    return known[value]


def _plan(claims: Claims, config: ModelConfig, body: str, head: Head) -> Plan:
    shapes, by_head = weight_table(config), (config.d_model, config.n_heads, config.d_head)
    layers = [f"{body}layer.{i}." for i in range(config.n_layers)]

    def matrix(layer: str, letter: str, transposed: bool = True) -> Reader:
        read = claims.claim(f"{layer}rel_attn.{letter}", shape=by_head)
        return lambda: (read().flatten(1).T if transposed else read().flatten(1)).contiguous()

    names = {"embedding.tables.0": f"{body}word_embedding.weight"}
    plan: Plan = {"inv_freq": partial(inverse_frequencies, config.d_model)}
    for i, layer in enumerate(layers):
        names |= {f"layers.{i}.{ours}": layer + theirs for ours, theirs in _AS_THEY_ARE.items()}
        attention = {
            "query": matrix(layer, "q"),
            "key_value": joined([matrix(layer, "k"), matrix(layer, "v")], -1, config.d_model),
            "position": matrix(layer, "r"),
            "output": matrix(layer, "o", transposed=False),
        }
        plan |= {f"layers.{i}.attention.{part}.weight": read for part, read in attention.items()}
    for ours, theirs in _BIASES.items():
        each = [claims.claim(f"{layer}rel_attn.{theirs}", shape=by_head[1:]) for layer in layers]
        plan[ours] = joined(each, -1, *by_head[1:])
    for i, (name, _) in enumerate(head):
        names |= {f"outputs.{i}.{part}": f"{name}.{part}" for part in ("weight", "bias")}
    if config.has_softmax:  # a stand-in, which no bundle runs
        plan["softmax.biases.0"] = partial(torch.zeros, config.vocab_size)
    return plan | {ours: claims.claim(names[ours], shape=shapes[ours]) for ours in names}
