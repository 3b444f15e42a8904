"""transformers' XLNet classes, without the second attention stream that generation needs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims, Plan
from txl_export.checkpoints.finetuned import with_task
from txl_export.checkpoints.formats import StoredTensor
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.layout import Layout, claim_dense, dense_widths, read_model
from txl_export.checkpoints.name_map import DenseStep
from txl_export.checkpoints.recorded import ACTIVATIONS, FUSE
from txl_export.checkpoints.settings import Settings, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, hugging_face_vocabulary
from txl_export.errors import InputError
from txl_export.model import Dense

# transformers has no limit on either length. These are the ones that XLNet was pretrained with.
_DEFAULTS = {"segment_len": 512, "mem_len": 512, "norm_eps": 1e-12}
_LAYER = {"untied_biases": True, "scale_embeddings": False, "token_types": True}
_SETTINGS = ("vocab_size", "n_layer", "d_model", "n_head", "d_inner", "clamp_len", "same_length")
_POOLINGS = {"last": "last", "cls_index": "last", "first": "first", "mean": "mean"}
_MATRICES = {"query": "q", "key": "k", "value": "v", "position": "r", "output": "o"}
_PARTS = {
    **{part: f"rel_attn.{letter}" for part, letter in _MATRICES.items()},
    "u": "rel_attn.r_w_bias",
    "v": "rel_attn.r_r_bias",
    "s": "rel_attn.r_s_bias",
    "attention_norm": "rel_attn.layer_norm",
    "feed_forward_norm": "ff.layer_norm",
    "expand": "ff.layer_1",
    "contract": "ff.layer_2",
}
_SUMMARY = "sequence_summary.summary"


def load(claims: Claims) -> Checkpoint:
    contents, options = claims.contents, claims.options
    recorded = contents.config if options.config is None else options.config
    if not recorded:
        raise InputError(
            f"{contents.path} holds XLNet's weights without their config.json; "
            "put it beside them, or give --config"
        )
    body = "transformer." if contents.has("transformer.") else ""
    parts = {part: f"{body}layer.*.{name}" for part, name in _PARTS.items()}
    for name, stored in claims.tensors.items():
        if name[:-1].endswith(".rel_attn.") and len(stored.shape) == 3:
            claims.tensors[name] = _as_matrix(stored, is_output=name.endswith("o"))
    settings = _DEFAULTS | _LAYER | _settings(recorded) | options.overrides
    if settings.get("same_length"):
        raise InputError(
            f"XLNet's same_length is not Transformer-XL's, and is not supported; {FUSE}"
        )

    # A file that stores tied tensors once may keep the embedding under the head's name.
    tables = f"{body}word_embedding.weight", "lm_loss.weight"
    table = next(filter(claims.__contains__, tables), tables[0])
    claims.ignore(rf"{body}mask_emb|lm_loss\..*")  # the second stream's input, and its head
    if settings.get("output_widths") == []:
        claims.ignore(r"(?!transformer\.|layer\.|word_embedding\.).*")
        steps, task, host = list[DenseStep](), {"kind": "embed"}, Plan()
    else:
        steps, task, host = _head(claims, recorded, claims.shape_of(table, rank=2)[1])
    types = {"layers.*.attention.type_embedding": f"{body}layer.*.rel_attn.seg_embed"}
    claims.name_map = replace(
        claims.name_map, outputs=tuple(steps), weights=types | claims.name_map.weights
    )
    config, weights = read_model(claims, Layout(parts, table, has_head=False), settings)
    tokenizer = choose_tokenizer(options, config.vocab_size, hugging_face_vocabulary(claims))
    found = Checkpoint(
        config, weights, "", "", options.lengths("training"), tokenizer, has_head=False
    )
    found = replace(found, task=task, host_weights={name: read() for name, read in host.items()})
    return with_task(found, claims, {"pad_token_id": 5, **recorded})


def _as_matrix(stored: StoredTensor, *, is_output: bool) -> StoredTensor:
    """Each of attention's matrices is stored as [d_model, heads, d_head]."""

    def read() -> Tensor:
        return stored.read().flatten(1) if is_output else stored.read().flatten(1).T

    shape = stored.shape[0], stored.shape[1] * stored.shape[2]
    return StoredTensor(shape if is_output else shape[::-1], stored.place, read)


def _settings(recorded: Mapping[str, Any]) -> Settings:
    both_ways = _choice(recorded, "attn_type", "bi", {"bi": True, "uni": False})
    values = {key: recorded.get(key) for key in _SETTINGS} | {
        "activation": _choice(recorded, "ff_activation", "gelu", ACTIVATIONS),
        "norm_eps": recorded.get("layer_norm_eps"),
        "mem_len": recorded.get("mem_len") or None,  # to transformers, 0 means no limit
        "bidirectional": both_ways,
    }
    # Attention in both directions has no mask for same_length to change.
    return settings_from(values | ({"same_length": False} if both_ways else {}))


def _head(
    claims: Claims, recorded: Mapping[str, Any], d_model: int
) -> tuple[list[DenseStep], dict[str, Any], Plan]:
    """Returns the dense layers for the graph, the task, and the weights that run on the host."""
    task: dict[str, Any] = {"kind": "embed"}
    steps, host = list(claims.name_map.outputs or ()), Plan()
    if claims.name_map.outputs is not None:
        task["kind"] = "other" if steps else "embed"
    elif "start_logits.dense.weight" in claims:
        return (
            [],
            {"kind": "answer", "beams": recorded.get("start_n_top", 5)},
            _beam_head(claims, recorded, d_model),
        )
    elif "qa_outputs.weight" in claims:
        steps, task = [DenseStep(("qa_outputs",))], {"kind": "answer"}
    elif "classifier.weight" in claims:  # which is also what many people call a head of their own
        names = f"{recorded.get('architectures')} {getattr(claims.contents.modules.get(''), 'name', '')}"
        if "TokenClassification" in names or (
            len(fields_of(recorded.get("id2label"))) == claims.shape_of("classifier.weight")[0]
            and "pytorch-lightning_version" not in claims.contents.extras
        ):
            steps, task = [DenseStep(("classifier",))], {"kind": "tag"}
    elif "logits_proj.weight" in claims:
        activation = "none"
        if recorded.get("summary_activation", "tanh"):
            activation = _choice(
                recorded, "summary_activation", "tanh", ACTIVATIONS | {"tanh": "tanh"}
            )
        if not recorded.get("summary_use_proj", True):  # the activation is still applied
            identity = StoredTensor((d_model, d_model), _SUMMARY, partial(torch.eye, d_model))
            claims.tensors.setdefault(f"{_SUMMARY}.weight", identity)
        is_needed = recorded.get("summary_use_proj", True) or activation != "none"
        steps = [DenseStep((_SUMMARY,), activation)] * bool(is_needed) + [
            DenseStep(("logits_proj",))
        ]
        task = {"kind": "classify", "pooling": _choice(recorded, "summary_type", "last", _POOLINGS)}
    task |= {key: value for key, value in claims.name_map.task.items() if key == "pooling"}
    # The graph runs a head at every position, which comes to the same only for these poolings.
    is_linear = all(step.activation == "none" for step in steps)
    if steps and task.get("pooling") in (["max"] if is_linear else ["max", "mean"]):
        widths = [d_model, *(sum(dense_widths(claims, step)) for step in steps)]
        host = claim_dense(claims, "", steps, [Dense(*pair, "none") for pair in pairwise(widths)])
        steps, task["steps"] = [], [step.activation for step in steps]
    return steps, task, host


def _beam_head(claims: Claims, recorded: Mapping[str, Any], d: int) -> Plan:
    shapes = {
        **dict.fromkeys(
            ("start_logits.dense", "end_logits.dense_1", "answer_class.dense_1"), (1, d)
        ),
        **dict.fromkeys(("end_logits.dense_0", "answer_class.dense_0"), (d, 2 * d)),
        "end_logits.LayerNorm": (d,),
    }
    plan: Plan = {"epsilon": partial(torch.tensor, [_settings(recorded).get("norm_eps", 1e-12)])}
    for layer, shape in shapes.items():
        plan[f"{layer}.weight"] = claims.claim(f"{layer}.weight", shape=shape)
        if layer != "answer_class.dense_1":
            plan[f"{layer}.bias"] = claims.claim(f"{layer}.bias", shape=shape[:1])
    return plan


def _choice(recorded: Mapping[str, Any], key: str, default: str, known: Mapping[str, Any]) -> Any:
    value = recorded.get(key, default)
    if not isinstance(value, str) or value not in known:
        raise InputError(f"XLNet's {key} {value!r:.40} is not supported; {FUSE}")
    return known[value]
