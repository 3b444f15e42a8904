"""The language models: the authors', NVIDIA's and transformers', and the music models made of them."""

import re
from dataclasses import replace
from typing import Any

from txl_export import limits
from txl_export.checkpoints import vocabulary
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.finetuned import with_task
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.layout import PARTS, Layout, read_model
from txl_export.checkpoints.name_map import DenseStep
from txl_export.checkpoints.recorded import Recorded, guesses, module_settings, recorded_settings
from txl_export.checkpoints.settings import Settings, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary, training_tokenizer
from txl_export.errors import InputError

_AUTHORS = {"reversed_clusters": True}
_TENSORFLOW = {"norm_eps": 1e-12, "inclusive_window": True, "zero_start": True, "pre_norm": False}
# TransfoXLConfig's defaults, for the keys that no tensor's shape gives away.
_HUGGING_FACE = {
    "mem_len": 1600,
    "clamp_len": 1000,
    "same_length": True,
    "zero_start": True,
    "pre_norm": False,
}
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
    has, vocab = contents.has, contents.extras.get("vocab")
    # Otherwise it is another family's model, in a wrapper that calls it "transformer".
    is_wrapped = has("transformer.crit.") or has("transformer.word_emb.lut")
    is_bare = has("word_emb.emb_layers.") and not has("crit.")  # with the authors' names
    families = {
        "remi": has("normal_embed/") and has("layer_0/rel_attn/layer_normalization"),
        "authors-tensorflow": has("r_w_bias") and has("layer_0/rel_attn/") and not has("seg_embed"),
        "huggingface": (
            not is_wrapped
            and (has("transformer.word_emb.") or has("transformer.layers.0.dec_attn."))
        )
        or (
            is_bare
            and (
                has("layers.0.dec_attn.r_w_bias")
                or contents.config.get("model_type") == "transfo-xl"
            )
        ),
        "remi-xl": has("word_emb.lut.") and has("linear_proj."),
        "nvidia": has("crit.out_layers_biases.")
        or ("model_config" in contents.extras and has("word_emb.emb_layers.")),
        "commu": has("crit.")
        and isinstance(vocab, Record)
        and vocab.name.endswith(".BaseVocab")
        and getattr(contents.tensors.get("crit.out_layers.0.bias"), "shape", None) == (729,),
        "authors-pytorch": has("word_emb.") or has("layers.0.dec_attn."),
    }
    return next((name for name, fits in families.items() if fits), None)


def authors_pytorch(claims: Claims) -> Checkpoint:
    """kimiyoung/transformer-xl, pytorch/: a pickled module, or its state dict. Also any fork."""
    if claims.options.corpus == "commu":
        return commu(claims)
    found = _read(claims, Layout(), recorded_settings(claims, _AUTHORS, PARTS))
    return replace(found, tokenizer=training_tokenizer(claims, found.config.vocab_size))


def nvidia(claims: Claims) -> Checkpoint:
    """NVIDIA/DeepLearningExamples: a training state that holds the config and the vocabulary too."""
    # The release of February 2020 renamed the head's tensors, and widened the window by one.
    layout = Layout(
        head_table="crit.out_layers_weights.*",
        head_bias="crit.out_layers_biases.*",
        omits_tied=True,
    )
    is_old = claims.contents.has("crit.out_layers.")
    recorded = recorded_settings(claims, _AUTHORS | {"inclusive_window": not is_old}, PARTS)
    found = _read(claims, Layout() if is_old else layout, recorded)
    if claims.contents.extras.get("vocab") is None:
        return replace(found, tokenizer=training_tokenizer(claims, found.config.vocab_size))
    return replace(
        found, tokenizer=choose_tokenizer(claims.options, found.config.vocab_size, claims.path)
    )


def commu(claims: Claims) -> Checkpoint:
    """POZAlabs/ComMU-code. Its checkpoints record no settings; these are those it generates with."""
    memory = claims.options.settings.get("mem_len", 4146)
    defaults = _AUTHORS | {"pre_norm": False, "mem_len": memory, "same_length": memory != 0}
    found = _read(claims, Layout(), recorded_settings(claims, defaults, PARTS))
    tokenizer = (
        choose_tokenizer(replace(claims.options, corpus="commu"), found.config.vocab_size, None)
        if not claims.options.vocab
        else training_tokenizer(claims, found.config.vocab_size)
    )
    return replace(found, lengths="evaluation", tokenizer=tokenizer)


def remi_xl(claims: Claims) -> Checkpoint:
    """YatingMusic/compound-word-transformer: the paper's layer between plain, untied ends."""
    # The defaults are those of its config.yml, for a file that has lost its "model_setting".
    recorded = recorded_settings(claims, {"pre_norm": True, "same_length": True}, PARTS)
    for unused in ("d_embed", "div_val"):
        recorded.settings.pop(unused, None)
    layout = Layout(
        table="word_emb.lut.weight", head_table="linear_proj.weight", head_bias="linear_proj.bias"
    )
    found = _read(claims, layout, recorded)
    events = find_vocabulary(vocabulary.EVENT_FILES, *vocabulary.near(claims.contents.folder))
    tokenizer = choose_tokenizer(claims.options, found.config.vocab_size, events)
    # It generates with the lengths that it trained with.
    return replace(
        found,
        tokenizer=tokenizer,
        lengths="unknown" if found.lengths == "unknown" else "evaluation",
    )


def authors_tensorflow(claims: Claims) -> Checkpoint:
    """kimiyoung/transformer-xl, tf/: the paper's published models."""
    recorded = recorded_settings(claims, _TENSORFLOW, _TENSORFLOW_PARTS)
    found = _read(claims, _tensorflow_layout(claims, "adaptive", {}), recorded)
    return replace(found, tokenizer=training_tokenizer(claims, found.config.vocab_size))


def remi(claims: Claims) -> Checkpoint:
    """YatingMusic/remi and slSeanWU/jazz_transformer: the authors' TensorFlow model, in Keras."""
    # The port gave the second feed-forward layer a ReLU, and took Keras's epsilon. Both projects
    # fix the lengths in their code. Keras numbers its norms as they are made.
    fixed = {"feed_forward_relu": True, "norm_eps": 1e-3, "segment_len": 512, "mem_len": 512}
    norms: dict[str, Any] = {}
    for part, scope in (("attention_norm", "rel_attn"), ("feed_forward_norm", "ff")):
        pattern = re.compile(rf"(layer_(\d{{1,3}})/{scope}/layer_normalization(_\d+)?)/gamma")
        matches = sorted(
            filter(None, map(pattern.fullmatch, claims.tensors)), key=lambda m: int(m[2])
        )
        norms |= {part: [match[1] for match in matches]} if matches else {}
    recorded = Recorded(_TENSORFLOW | fixed | claims.options.settings, "evaluation", ())
    found, folder = (
        _read(claims, _tensorflow_layout(claims, "normal", norms), recorded),
        claims.contents.folder,
    )
    # The Jazz Transformer keeps its events in pickles/, beside ckpt/.
    events = find_vocabulary(vocabulary.EVENT_FILES, folder, folder.parent / "pickles")
    return replace(
        found, tokenizer=choose_tokenizer(claims.options, found.config.vocab_size, events)
    )


def hugging_face(claims: Claims) -> Checkpoint:
    """transformers' TransfoXL classes, as release 4.37.2 runs them."""
    contents, options = claims.contents, claims.options
    body = "transformer." if contents.has("transformer.") else ""
    parts = {part: body + name for part, name in PARTS.items()}
    layout = Layout(
        parts, body + Layout.table, body + Layout.projection, has_head=contents.has("crit.")
    )
    if config := contents.config if options.config is None else options.config:
        stated = _configured(config, claims)
        stated |= module_settings(claims, parts, body) if options.config is None else {}
        stated |= options.overrides
        recorded = Recorded(
            _HUGGING_FACE | stated, "evaluation", guesses(claims, _HUGGING_FACE, stated)
        )
    else:
        settings, lengths, guessed = recorded_settings(claims, _HUGGING_FACE, parts, body)
        if lengths == "unknown":
            raise InputError(
                f"{contents.path} holds Hugging Face weights without their config.json; "
                "put it beside them, or give --config"
            )
        ties = {} if "crit.out_layers.0.weight" in claims else _configured({}, claims)
        recorded = Recorded(ties | settings, "evaluation", guessed)
    task = {"kind": "other" if claims.name_map.outputs else "embed"}
    if options.overrides.get("output_widths") == []:
        claims.ignore(r"score\.weight")
    elif "score.weight" in claims and claims.name_map.outputs is None:
        claims.name_map = replace(claims.name_map, outputs=(DenseStep(("score",)),))
        task = {"kind": "classify", "pooling": "last"}
    found, own = _read(claims, layout, recorded), vocabulary.hugging_face_vocabulary(claims)
    found = replace(
        found, tokenizer=choose_tokenizer(options, found.config.vocab_size, own, moses=True)
    )
    if layout.has_head or "head" in claims.name_map.parts:
        return found
    return with_task(replace(found, has_head=False, task=task), claims, config)


def _read(claims: Claims, layout: Layout, recorded: Recorded) -> Checkpoint:
    config, weights = read_model(claims, layout, recorded.settings)
    return Checkpoint(config, weights, "", "", recorded.lengths, guessed=recorded.guessed)


def _tensorflow_layout(claims: Claims, kind: str, norms: dict[str, Any]) -> Layout:
    embedding, softmax = f"{kind}_embed/", f"{kind}_softmax/"
    scope = embedding + "cutoff_*/" * claims.contents.has(f"{embedding}cutoff_")
    return Layout(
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
