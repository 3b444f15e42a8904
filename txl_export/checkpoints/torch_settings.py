"""The settings that go with a training script's weights, wherever it left them."""

from dataclasses import dataclass

from txl_export.checkpoints.checkpoint import LengthsOrigin
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.settings import Options, Settings, settings_from
from txl_export.errors import InputError


@dataclass(frozen=True)
class Description:
    settings: Settings
    lengths: LengthsOrigin
    notes: tuple[str, ...]


def describe(contents: Contents, options: Options) -> Description:
    notes = []
    recorded = settings_from(fields_of(contents.extras.get("model_config")))
    recorded |= _module_settings(contents)
    if not recorded and options.config is None and contents.config:
        recorded = settings_from(contents.config)
        notes.append("The settings come from the config.json beside the weights.")
    settings = recorded | options.settings
    if "pre_norm" not in settings:
        notes.append(
            "A state dict doesn't show where the norms apply, so this assumes upstream's default; "
            "give --set pre_lnorm=true if it was trained with --pre_lnorm."
        )
    lengths = options.lengths("training" if "mem_len" in recorded else "unknown")
    return Description(settings, lengths, tuple(notes))


def _module_settings(contents: Contents) -> Settings:
    modules = contents.modules
    activation = modules.get("layers.0.pos_ff.CoreNet.1.")
    if activation and not activation.name.endswith(".ReLU"):
        raise InputError(
            f"{contents.path} has {activation.name[:80]!r} where Transformer-XL has ReLU; "
            "give a model with the paper's architecture"
        )
    model, embedding, attention, norm = (
        fields_of(modules.get(prefix))
        for prefix in ("", "word_emb.", "layers.0.dec_attn.", "layers.0.dec_attn.layer_norm.")
    )
    inner = {
        "cutoffs": embedding.get("cutoffs"),
        "div_val": embedding.get("div_val"),
        "pre_lnorm": attention.get("pre_lnorm"),
        "norm_eps": norm.get("eps"),
    }
    return settings_from(model) | settings_from(inner)
