"""transformers' TransfoXL classes, as release 4.37.2 runs them."""

from typing import Any

from txl_export import limits
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.settings import Options, Settings, settings_from
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary
from txl_export.errors import InputError

NAME = "huggingface"

# TransfoXLConfig's defaults, for the keys that no tensor's shape gives away.
_DEFAULTS = {"mem_len": 1600, "clamp_len": 1000, "same_length": True, "zero_start": True}
_VOCABULARIES = ("vocab.txt", "vocab.pkl", "vocab.bin")  # in the order that its tokenizer prefers
_NO_HEAD = (
    "This checkpoint has no language-model head: its hidden states are exact, but its "
    "probabilities come from an untrained stand-in."
)


def recognises(contents: Contents) -> bool:
    if contents.has("transformer.word_emb.") or contents.has("transformer.layers.0.dec_attn."):
        return True
    # Without its head, the model has the authors' names.
    if not contents.has("word_emb.") or contents.has("crit.") or contents.modules:
        return False
    per_layer_biases = "layers.0.dec_attn.r_w_bias" in contents.tensors
    return per_layer_biases or contents.config.get("model_type") == "transfo-xl"


def load(contents: Contents, options: Options) -> Checkpoint:
    recorded = contents.config if options.config is None else options.config
    if not recorded and "mem_len" not in options.overrides:
        raise InputError(
            f"{contents.path} holds Hugging Face weights without their config.json; "
            "put it beside them, or give --config"
        )
    layout = Layout(
        body="transformer." if contents.has("transformer.") else "",
        has_head=contents.has("crit."),
    )
    claims = Claims(contents)
    settings = _DEFAULTS | _recorded_settings(recorded, claims) | options.overrides
    if not layout.has_head:
        claims.ignore(r"score\.weight")  # a sequence classifier's
        settings |= {"tie_weights": True, "tie_projs": [True] * limits.MAX_CLUSTERS}
    config, weights = read_model(claims, layout, settings)
    vocabulary = find_vocabulary(contents.path.parent, _VOCABULARIES, nearby=False)
    return Checkpoint(
        config,
        weights,
        NAME,
        str(contents.path),
        "evaluation",
        choose_tokenizer(config, options, vocabulary, moses=True),
        notes=() if layout.has_head else (_NO_HEAD,),
        has_head=layout.has_head,
    )


def _recorded_settings(recorded: dict[str, Any], claims: Claims) -> Settings:
    """A file may leave tied tensors out, so the config has to say which they are."""
    if "crit.out_layers.0.weight" not in claims:
        # 4.37.2 ignores this legacy key, so it only counts where both tensors were kept.
        recorded = {key: value for key, value in recorded.items() if key != "tie_weight"}
    settings = {"tie_weights": True} | settings_from(recorded)
    shares = bool(recorded.get("proj_share_all_but_first", True))
    return {"tie_projs": [False] + [shares] * limits.MAX_CLUSTERS} | settings
