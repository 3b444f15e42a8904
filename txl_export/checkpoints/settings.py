"""Settings under any upstream's names, merged into one config."""

import dataclasses
import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from txl_export.checkpoints.checkpoint import LengthsOrigin
from txl_export.checkpoints.formats.pickles import fields_of, python_value
from txl_export.errors import InputError
from txl_export.model import ModelConfig

Settings = dict[str, Any]

_FIELDS = {entry.name: entry for entry in dataclasses.fields(ModelConfig)}
_UPSTREAM_ONLY = ("attn_type", "ext_len", "sample_softmax", "tie_projs")
# Of two names for one setting, the later wins, and the config's own name wins over both.
_ALIASES = {
    "n_token": "vocab_size",
    "num_hidden_layers": "n_layers",
    "n_layer": "n_layers",
    "num_attention_heads": "n_heads",
    "n_head": "n_heads",
    "hidden_size": "d_model",
    "tgt_len": "segment_len",
    "pre_lnorm": "pre_norm",
    "layer_norm_epsilon": "norm_eps",
    "untie_r": "untied_biases",
    "tied": "tie_weights",
    "tie_weight": "tie_weights",
    "tie_word_embeddings": "tie_weights",
}
_KEYS = (*_ALIASES, *_FIELDS, *_UPSTREAM_ONLY)
_SOURCE_KEYS = ("weights_key", "base_model", "revision")  # these say which weights are meant
# A number or a switch that a script saved as text.
_QUOTED = re.compile(r"(?ai)true|false|-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]?\d+)?")
# YAML's other words for those, and for no value.
_WORDS = {"yes": True, "no": False, **dict.fromkeys(("", "~", "null", "none"))}


@dataclass(frozen=True)
class LoadOptions:
    """What the user said about a checkpoint, which wins over what it records."""

    config: dict[str, Any] | None = None  # the --config file, as it was written
    overrides: Settings = field(default_factory=dict)
    vocab: Path | None = None
    corpus: str | None = None
    with_tokenizer: bool = True
    check: Callable[[ModelConfig], object] | None = None  # before any weight is read
    notes: list[str] = field(default_factory=list)  # for the user, from any step of the loading

    @property
    def settings(self) -> Settings:
        return settings_from(self.config or {}) | self.overrides

    def lengths(self, recorded: LengthsOrigin) -> LengthsOrigin:
        if "mem_len" in self.overrides:
            return "evaluation"
        return "training" if recorded == "unknown" and "mem_len" in self.settings else recorded


def settings_from(values: Mapping[Any, Any]) -> Settings:
    """Returns the keys that shape a model, under the config's names."""
    settings = {}
    for key in _KEYS:
        if values.get(key) is not None:
            name = _ALIASES.get(key, key)
            value = _plain(key, values[key])
            is_switch = name in _FIELDS and isinstance(_FIELDS[name].default, bool)
            settings[name] = bool(value) if is_switch and value in (0, 1) else value
    for name in ("d_embed", "vocab_size"):
        if settings.get(name) == -1:  # upstream's "not set"
            del settings[name]
    return settings


def settings_among(values: Mapping[Any, Any]) -> Settings:
    """Does the same for an object of unknown purpose, where a key may mean something else."""
    settings: Settings = {}
    for key in filter(values.__contains__, _KEYS):
        value = python_value(values[key])
        value = fields_of(value).get("_val", value)  # where OmegaConf keeps it
        if isinstance(value, str):
            value = _WORDS.get(value.strip().lower(), value.strip())
        with suppress(InputError):
            settings |= settings_from({key: value})
    return settings


def overrides_from(values: Mapping[str, object]) -> Settings:
    check_keys(values, (*_KEYS, *_SOURCE_KEYS), "there is no setting")
    return settings_from(values) | {key: str(values[key]) for key in _SOURCE_KEYS if key in values}


def check_keys(keys: Iterable[object], known: Sequence[str], problem: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            remedy = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"{problem} {key!r:.60}; {remedy}")


def refuse_other_schemes(settings: Settings) -> None:
    if settings.get("attn_type", 0) != 0:
        raise InputError(
            f"attn_type is {settings['attn_type']!r}, which is not Transformer-XL's relative "
            "attention; give a model trained with attn_type 0"
        )
    if settings.get("ext_len", 0) != 0:
        raise InputError(
            f"ext_len is {settings['ext_len']!r}, and extended context is not supported; "
            "give --set ext_len=0 to run these weights without it"
        )
    sampled = settings.get("sample_softmax", -1)
    if not isinstance(sampled, int) or sampled > 0:
        raise InputError(
            f"sample_softmax is {sampled!r}, and upstream can't evaluate a sampled softmax "
            "either; give a model trained without it"
        )


def build_config(settings: Settings) -> ModelConfig:
    refuse_other_schemes(settings)
    values = {name: value for name, value in settings.items() if name in _FIELDS}
    if isinstance(cutoffs := values.get("cutoffs"), list):  # some families list both ends too
        values["cutoffs"] = [c for c in cutoffs if c not in (0, values.get("vocab_size"))]
    if isinstance(clamp := values.get("clamp_len"), int):
        values["clamp_len"] = max(clamp, -1)
    if values.get("same_length") is True and values.get("mem_len") == 0:
        raise InputError(
            "same_length with mem_len 0 leaves nothing to attend to; "
            "give --set mem_len=N or --set same_length=false"
        )
    config = ModelConfig.from_dict(values)
    if "tie_projs" not in settings or "output_projections" in settings:
        return config
    ties = settings["tie_projs"]
    if not isinstance(ties, list) or not all(tie in (0, 1) for tie in ties):
        raise InputError(f"tie_projs is {ties!r:.60}; give a list of true and false")
    projections = tuple(
        "tied" if kind == "own" and any(ties[cluster : cluster + 1]) else kind
        for cluster, kind in enumerate(config.output_projections)
    )
    return dataclasses.replace(config, output_projections=projections)


def _plain(key: str, value: object, *, nested: bool = False) -> Any:
    """A scalar or a flat list, so that nothing stranger from a pickle goes any further."""
    if isinstance(value, list | tuple) and not nested:
        return [_plain(key, item, nested=True) for item in value]
    if isinstance(value, str) and _QUOTED.fullmatch(value):
        value = json.loads(value.lower())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return value[:60]
    if isinstance(value, int | float):
        return value
    raise InputError(f"{key} is not a number, true, false or a list of those; mend it")
