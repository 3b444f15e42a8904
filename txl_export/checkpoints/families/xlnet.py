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
from txl_export.checkpoints.finetuned import with_task, without_config
from txl_export.checkpoints.formats import StoredTensor
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.layout import FamilyLayout, claim_dense, dense_widths, read_model
from txl_export.checkpoints.name_map import DenseStep
from txl_export.checkpoints.recorded import ACTIVATIONS, FUSE
from txl_export.checkpoints.settings import Settings, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, hugging_face_vocabulary
from txl_export.errors import InputError
from txl_export.model import Dense
from txl_export.model.config import pools_exactly

# transformers has no limit on either length. These are the ones that XLNet was pretrained with.
_DEFAULTS = {"segment_len": 512, "mem_len": 512, "norm_eps": 1e-12}
_LAYER = {"untied_biases": True, "scale_embeddings": False, "token_types": True}
_SETTINGS = ("n_layer", "d_model", "n_head", "d_inner", "clamp_len", "same_length")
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
        raise without_config(claims)
    body = "transformer." if contents.has("transformer.") else ""
    parts = {part: f"{body}layer.*.{name}" for part, name in _PARTS.items()}
    for name, stored in claims.tensors.items():
        if name[:-1].endswith(".rel_attn.") and len(stored.shape) == 3:
            claims.tensors[name] = _as_matrix(stored, is_output=name.endswith("o"))
    settings = _DEFAULTS | _LAYER | _settings(recorded) | options.overrides
    if settings.get("same_length"):
        raise InputError(f"XLNet's same_length is not Transformer-XL's; {FUSE}")

    # A file that stores tied tensors once may keep the embedding under the head's name.
    tables = f"{body}word_embedding.weight", "lm_loss.weight"
    table = next(filter(claims.__contains__, tables), tables[0])
    claims.ignore(rf"{body}mask_emb|lm_loss\..*")  # the second stream's input, and its head
    claims.used.add(f"{body}mask_emb")  # every XLNet has it, so it is no news
    if is_bare := settings.get("output_widths") == []:
        claims.ignore(r"(?!transformer\.|layer\.|word_embedding\.).*")
    d_model = claims.shape_of(table, rank=2)[1]
    steps, task = ([], {"kind": "embed"}) if is_bare else _head(claims, recorded, d_model)
    task = task | {key: value for key, value in claims.name_map.task.items() if key == "pooling"}
    host = _beam_head(claims, d_model, settings["norm_eps"]) if "beams" in task else Plan()
    if not pools_exactly(task.get("pooling"), [step.activation for step in steps]):
        widths = [d_model, *(sum(dense_widths(claims, step)) for step in steps)]
        host = claim_dense(claims, "", steps, [Dense(*pair, "none") for pair in pairwise(widths)])
        steps, task = [], task | {"steps": [step.activation for step in steps]}
    types = {"layers.*.attention.type_embedding": f"{body}layer.*.rel_attn.seg_embed"}
    names = claims.name_map
    claims.name_map = replace(names, outputs=tuple(steps), weights=types | names.weights)
    model = read_model(claims, FamilyLayout(parts, table, has_head=False), settings)
    found = claims.checkpoint(
        model,
        options.lengths("training"),
        tokenizer=choose_tokenizer(options, model[0].vocab_size, hugging_face_vocabulary(claims)),
        has_head=False,
        task=task,
        host_weights={name: read() for name, read in host.items()},
    )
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
) -> tuple[list[DenseStep], dict[str, Any]]:
    """Returns the head's dense layers, and its task."""
    if (own := claims.name_map.outputs) is not None:
        return list(own), {"kind": "other" if own else "embed"}
    if "start_logits.dense.weight" in claims:
        return [], {"kind": "answer", "beams": recorded.get("start_n_top", 5)}
    if "qa_outputs.weight" in claims:
        return [DenseStep(("qa_outputs",))], {"kind": "answer"}
    if "classifier.weight" in claims and _is_tagger(claims, recorded):
        return [DenseStep(("classifier",))], {"kind": "tag"}
    if "logits_proj.weight" not in claims:
        return [], {"kind": "embed"}
    known = ACTIVATIONS | {"tanh": "tanh", "None": "none", "": "none"}
    steps = [DenseStep((_SUMMARY,), _choice(recorded, "summary_activation", "tanh", known))]
    if not recorded.get("summary_use_proj", True):  # its activation still applies
        identity = StoredTensor((d_model, d_model), _SUMMARY, partial(torch.eye, d_model))
        claims.tensors.setdefault(f"{_SUMMARY}.weight", identity)
        steps = [step for step in steps if step.activation != "none"]
    pooling = _choice(recorded, "summary_type", "last", _POOLINGS)
    return [*steps, DenseStep(("logits_proj",))], {"kind": "classify", "pooling": pooling}


def _is_tagger(claims: Claims, recorded: Mapping[str, Any]) -> bool:
    """Many people also call a head of their own "classifier", so the name alone shows nothing."""
    module = claims.contents.modules.get("")
    if "TokenClassification" in f"{recorded.get('architectures')} {module and module.name}":
        return True
    has_labels = len(fields_of(recorded.get("id2label"))) == claims.shape_of("classifier.weight")[0]
    return has_labels and "pytorch-lightning_version" not in claims.contents.extras


def _beam_head(claims: Claims, d: int, epsilon: float) -> Plan:
    shapes: dict[str, tuple[int, ...]] = {
        "start_logits.dense": (1, d),
        "end_logits.LayerNorm": (d,),
    }
    for head in ("end_logits", "answer_class"):
        shapes |= {f"{head}.dense_0": (d, 2 * d), f"{head}.dense_1": (1, d)}
    plan: Plan = {"epsilon": partial(torch.tensor, [epsilon])}
    for layer, shape in shapes.items():
        plan[f"{layer}.weight"] = claims.claim(f"{layer}.weight", shape=shape)
        if layer != "answer_class.dense_1":
            plan[f"{layer}.bias"] = claims.claim(f"{layer}.bias", shape=shape[:1])
    return plan


def _choice(recorded: Mapping[str, Any], key: str, default: str, known: Mapping[str, Any]) -> Any:
    if (value := str(recorded.get(key, default))) not in known:
        raise InputError(f"XLNet's {key} {value!r:.40} is not supported; {FUSE}")
    return known[value]
