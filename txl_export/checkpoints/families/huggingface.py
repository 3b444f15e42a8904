"""transformers' TransfoXL classes, as release 4.37.2 runs them."""

from typing import Any

from txl_export import limits
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.recorded import describe, module_settings
from txl_export.checkpoints.settings import Options, Settings, settings_from
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import choose_tokenizer, hugging_face_vocabulary
from txl_export.errors import InputError

NAME = "huggingface"

# TransfoXLConfig's defaults, for the keys that no tensor's shape gives away.
_DEFAULTS = {"mem_len": 1600, "clamp_len": 1000, "same_length": True, "zero_start": True}
_NO_HEAD = (
    "This checkpoint has no language-model head: its hidden states are exact, but its "
    "probabilities come from an untrained stand-in."
)


def recognises(contents: Contents) -> bool:
    if contents.has("transformer.word_emb.") or contents.has("transformer.layers.0.dec_attn."):
        # Otherwise it is another family's model, in a wrapper that calls it "transformer".
        return not contents.has("transformer.crit.") and not contents.has(
            "transformer.word_emb.lut"
        )
    # Without its head, the model has the authors' names.
    if not contents.has("word_emb.emb_layers.") or contents.has("crit."):
        return False
    per_layer_biases = "layers.0.dec_attn.r_w_bias" in contents.tensors
    return per_layer_biases or contents.config.get("model_type") == "transfo-xl"


def load(contents: Contents, options: Options) -> Checkpoint:
    body = "transformer." if contents.has("transformer.") else ""
    layout = Layout(body, f"{body}{Layout.input_table}", has_head=contents.has("crit."))
    claims = Claims(contents)
    if recorded := contents.config if options.config is None else options.config:
        settings = _DEFAULTS | _recorded_settings(recorded, claims)
        if options.config is None:
            settings |= module_settings(contents, options, layout.parts, body)
    else:
        settings, lengths = describe(contents, options, _DEFAULTS, layout.parts, body)
        if lengths == "unknown":
            raise InputError(
                f"{contents.path} holds Hugging Face weights without their config.json; "
                "put it beside them, or give --config"
            )
        settings = _recorded_settings({}, claims) | settings if _omits_ties(claims) else settings
    if not layout.has_head:
        claims.ignore(r"score\.weight")  # a sequence classifier's
    config, weights = read_model(claims, layout, settings | options.overrides)
    has_head = layout.has_head or "head" in claims.name_map.parts
    return Checkpoint(
        config,
        weights,
        NAME,
        str(contents.path),
        "evaluation",
        choose_tokenizer(config, options, hugging_face_vocabulary(contents.folder), moses=True),
        notes=(_NO_HEAD,) if config.has_softmax and not has_head else (),
        has_head=has_head,
    )


def _omits_ties(claims: Claims) -> bool:
    return "crit.out_layers.0.weight" not in claims


def _recorded_settings(recorded: dict[str, Any], claims: Claims) -> Settings:
    """A file may leave tied tensors out, so the config has to say which they are."""
    if _omits_ties(claims):
        # 4.37.2 ignores this legacy key, so it only counts where both tensors were kept.
        recorded = {key: value for key, value in recorded.items() if key != "tie_weight"}
    settings = {"tie_weights": True} | settings_from(recorded)
    if "head" in claims.name_map.parts:  # its tensors show whether a fork's own head is tied
        del settings["tie_weights"]
    shares = bool(recorded.get("proj_share_all_but_first", True))
    return {"tie_projs": [False] + [shares] * limits.MAX_CLUSTERS} | settings
