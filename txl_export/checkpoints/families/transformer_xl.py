"""The language models: the authors', NVIDIA's and transformers', and the music models made of them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.finetuned import with_task, without_config
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.layout import PARTS, FamilyLayout, read_model
from txl_export.checkpoints.name_map import DenseStep
from txl_export.checkpoints.recorded import Recorded, guesses, module_settings, recorded_settings
from txl_export.checkpoints.settings import Settings, settings_from
from txl_export.checkpoints.vocabulary import (
    EVENT_FILES,
    choose_tokenizer,
    find_vocabulary,
    hugging_face_vocabulary,
    near,
    training_tokenizer,
)

_AUTHORS = {"reversed_clusters": True}
_TENSORFLOW = {"norm_eps": 1e-12, "inclusive_window": True, "zero_start": True, "pre_norm": False}
# TransfoXLConfig's defaults, for the keys that no tensor's shape gives away.
_HUGGING_FACE = {"mem_len": 1600, "clamp_len": 1000, "same_length": True, "zero_start": True}
_HUGGING_FACE |= {"pre_norm": False}
_TENSORFLOW_PARTS = {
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


def family_of(contents: Contents) -> str | None:
    """The first that fits wins, since the authors' names are the others' ancestors."""
    has, extras = contents.has, contents.extras
    if has("normal_embed/") and has("layer_0/rel_attn/layer_normalization"):
        return "remi"
    if has("r_w_bias") and has("layer_0/rel_attn/") and not has("seg_embed"):
        return "authors-tensorflow"
    if has("transformer.word_emb.") or has("transformer.layers.0.dec_attn."):
        # Another family's model may be in a wrapper that calls it "transformer".
        is_wrapped = has("transformer.crit.") or has("transformer.word_emb.lut")
        return None if is_wrapped else "huggingface"
    is_bare = has("word_emb.emb_layers.") and not has("crit.")  # and so has the authors' names
    is_untied = has("layers.0.dec_attn.r_w_bias")
    if is_bare and (is_untied or contents.config.get("model_type") == "transfo-xl"):
        return "huggingface"
    if has("word_emb.lut.") and has("linear_proj."):
        return "remi-xl"
    vocab, bias = extras.get("vocab"), contents.tensors.get("crit.out_layers.0.bias")
    has_base_vocab = isinstance(vocab, Record) and vocab.name.endswith(".BaseVocab")
    if has_base_vocab and bias and bias.shape == (729,):
        return "commu"
    if has("crit.out_layers_biases.") or ("model_config" in extras and has("word_emb.emb_layers.")):
        return "nvidia"
    return "authors-pytorch" if has("word_emb.") or has("layers.0.dec_attn.") else None


def authors_pytorch(claims: Claims) -> Checkpoint:
    """kimiyoung/transformer-xl, pytorch/: a pickled module, or its state dict. Also any fork."""
    if claims.options.corpus == "commu":
        return commu(claims)
    return _read(claims, FamilyLayout(), recorded_settings(claims, _AUTHORS, PARTS))


def nvidia(claims: Claims) -> Checkpoint:
    """NVIDIA/DeepLearningExamples: a training state that holds the config and the vocabulary too."""
    # The release of February 2020 renamed the head's tensors, and widened the window by one.
    table, bias = "crit.out_layers_weights.*", "crit.out_layers_biases.*"
    is_old = claims.contents.has("crit.out_layers.")
    layout = (
        FamilyLayout()
        if is_old
        else FamilyLayout(head_table=table, head_bias=bias, omits_tied=True)
    )
    recorded = recorded_settings(claims, _AUTHORS | {"inclusive_window": not is_old}, PARTS)
    has_vocabulary = claims.contents.extras.get("vocab") is not None
    return _read(claims, layout, recorded, claims.path if has_vocabulary else None)


def commu(claims: Claims) -> Checkpoint:
    """POZAlabs/ComMU-code. Its checkpoints record no settings; these are those it generates with."""
    memory = claims.options.settings.get("mem_len", 4146)
    defaults = _AUTHORS | {"pre_norm": False, "mem_len": memory, "same_length": memory != 0}
    if not claims.options.vocab:
        claims.options = replace(claims.options, corpus="commu")
    recorded = recorded_settings(claims, defaults, PARTS)
    return _read(claims, FamilyLayout(), recorded._replace(lengths="evaluation"))


def remi_xl(claims: Claims) -> Checkpoint:
    """YatingMusic/compound-word-transformer: the paper's layer between plain, untied ends."""
    # The defaults are those of its config.yml, for a file that has lost its "model_setting".
    recorded = recorded_settings(claims, {"pre_norm": True, "same_length": True}, PARTS)
    for unused in ("d_embed", "div_val"):
        recorded.settings.pop(unused, None)
    if recorded.lengths == "training":  # which it also generates with
        recorded = recorded._replace(lengths="evaluation")
    head = "linear_proj"
    layout = FamilyLayout(
        table="word_emb.lut.weight", head_table=f"{head}.weight", head_bias=f"{head}.bias"
    )
    events = find_vocabulary(EVENT_FILES, *near(claims.contents.folder))
    return _read(claims, layout, recorded, events)


def authors_tensorflow(claims: Claims) -> Checkpoint:
    """kimiyoung/transformer-xl, tf/: the paper's published models."""
    recorded = recorded_settings(claims, _TENSORFLOW, _TENSORFLOW_PARTS)
    return _read(claims, _tensorflow_layout(claims, "adaptive", {}), recorded)


def remi(claims: Claims) -> Checkpoint:
    """YatingMusic/remi and slSeanWU/jazz_transformer: the authors' TensorFlow model, in Keras."""
    # The port gave the second feed-forward layer a ReLU, and took Keras's epsilon. Both projects
    # fix the lengths in their code. Keras numbers its norms as they are made.
    fixed = {"feed_forward_relu": True, "norm_eps": 1e-3, "segment_len": 512, "mem_len": 512}
    norms: dict[str, Any] = {}
    for part, scope in (("attention_norm", "rel_attn"), ("feed_forward_norm", "ff")):
        pattern = re.compile(rf"(layer_(\d{{1,3}})/{scope}/layer_normalization(_\d+)?)/gamma")
        if found := {int(m[2]): m[1] for m in map(pattern.fullmatch, claims.tensors) if m}:
            norms[part] = [found[layer] for layer in sorted(found)]
    recorded = Recorded(_TENSORFLOW | fixed | claims.options.settings, "evaluation", ())
    folder = claims.contents.folder  # the Jazz Transformer's is ckpt/, beside pickles/
    events = find_vocabulary(EVENT_FILES, folder, folder.parent / "pickles")
    return _read(claims, _tensorflow_layout(claims, "normal", norms), recorded, events)


def hugging_face(claims: Claims) -> Checkpoint:
    """transformers' TransfoXL classes, as release 4.37.2 runs them."""
    contents, options = claims.contents, claims.options
    body = "transformer." if contents.has("transformer.") else ""
    parts, has_head = {part: body + name for part, name in PARTS.items()}, contents.has("crit.")
    if config := contents.config if options.config is None else options.config:
        stated = _configured(config, claims)
        stated |= module_settings(claims, parts, body) if options.config is None else {}
        stated |= options.overrides
        settings, guessed = _HUGGING_FACE | stated, guesses(claims, _HUGGING_FACE, stated)
    else:
        settings, lengths, guessed = recorded_settings(claims, _HUGGING_FACE, parts, body)
        if lengths == "unknown":
            raise without_config(claims)
        if "crit.out_layers.0.weight" not in claims:
            settings = _configured({}, claims) | settings
    task = {"kind": "other" if claims.name_map.outputs else "embed"}
    if options.overrides.get("output_widths") == []:
        claims.ignore(r"score\.weight")
    elif "score.weight" in claims and claims.name_map.outputs is None:
        claims.name_map = replace(claims.name_map, outputs=(DenseStep(("score",)),))
        task = {"kind": "classify", "pooling": "last"}
    layout = FamilyLayout(
        parts, body + FamilyLayout.table, body + FamilyLayout.projection, has_head=has_head
    )
    model, vocabulary = read_model(claims, layout, settings), hugging_face_vocabulary(claims)
    tokenizer = choose_tokenizer(options, model[0].vocab_size, vocabulary, moses=True)
    found = claims.checkpoint(model, "evaluation", tokenizer=tokenizer, guessed=guessed)
    if has_head or "head" in claims.name_map.parts:
        return found
    return with_task(replace(found, has_head=False, task=task), claims, config)


def _read(
    claims: Claims, layout: FamilyLayout, recorded: Recorded, own: Path | None = None
) -> Checkpoint:
    """Without a vocabulary of its `own`, it looks where training scripts keep one."""
    model = read_model(claims, layout, recorded.settings)
    size, options = model[0].vocab_size, claims.options
    tokenizer = choose_tokenizer(options, size, own) if own else training_tokenizer(claims, size)
    return claims.checkpoint(model, recorded.lengths, tokenizer=tokenizer, guessed=recorded.guessed)


def _tensorflow_layout(claims: Claims, kind: str, norms: dict[str, Any]) -> FamilyLayout:
    embedding, softmax = f"{kind}_embed/", f"{kind}_softmax/"
    scope = embedding + "cutoff_*/" * claims.contents.has(f"{embedding}cutoff_")
    return FamilyLayout(
        _TENSORFLOW_PARTS | norms,
        table=f"{scope}lookup_table",
        projection=f"{scope}proj_W",
        head_table=f"{scope}lookup_table",  # the output weights are always tied
        head_bias=softmax + ("cutoff_*/b" if claims.contents.has(f"{softmax}cutoff_") else "bias"),
        head_projection=f"{softmax}cutoff_*/proj",
        cluster_weight=f"{softmax}cutoff_0/cluster_W",
        cluster_bias=f"{softmax}cutoff_0/cluster_b",
        is_tensorflow=True,
    )


def _configured(config: dict[str, Any], claims: Claims) -> Settings:
    """A file may leave tied tensors out, so the config has to say which they are."""
    if "crit.out_layers.0.weight" not in claims:
        # 4.37.2 ignores this legacy key, so it only counts where both tensors were kept.
        config = {key: value for key, value in config.items() if key != "tie_weight"}
    settings = {"tie_weights": True} | settings_from(config)
    if "head" in claims.name_map.parts:  # its tensors show whether a fork's own head is tied
        del settings["tie_weights"]
    shares = bool(config.get("proj_share_all_but_first", True))
    return {"tie_projs": [False] + [shares] * limits.MAX_CLUSTERS} | settings
