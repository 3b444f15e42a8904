"""The settings that go with a training script's weights, wherever it left them."""

from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any

from txl_export import optional
from txl_export.checkpoints.body import PartNames, name_in
from txl_export.checkpoints.checkpoint import LengthsOrigin
from txl_export.checkpoints.contents import Contents, read_checked_json
from txl_export.checkpoints.formats.nests import is_module, walk
from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.checkpoints.settings import Options, Settings, settings_among, settings_from
from txl_export.checkpoints.torch_layout import PARTS
from txl_export.errors import InputError

_LENGTHS = ("segment_len", "mem_len", "clamp_len", "same_length")
# Training arguments may describe more than the model, so they count only where no tensor can.
_UNSEEN = (
    *(*_LENGTHS, "ext_len", "pre_norm", "norm_eps", "activation", "scale_embeddings"),
    *("attention_relu", "feed_forward_relu", "zero_start", "inclusive_window"),
)
_TELLTALES = {*_LENGTHS, "pre_norm", "d_model"}  # without one, an object isn't about the model
_SETTINGS_FILES = [
    f"{stem}.{suffix}"
    for stem in ("config", "model_config", "args", "hparams", "params")
    for suffix in ("json", "yaml", "yml", "pkl", "pt")
]
_MAX_ARGUMENTS = 1_000  # a larger dict is a vocabulary, whose words may be anything
_MAX_SETTINGS_BYTES = 2**20
_ACTIVATIONS = {
    "relu": "relu",
    **dict.fromkeys(("gelu", "geluactivation"), "gelu"),
    **dict.fromkeys(("gelu_tanh", "gelu_new", "newgeluactivation", "pytorchgelutanh"), "gelu_tanh"),
}


def describe(
    contents: Contents,
    options: Options,
    defaults: Settings,
    parts: PartNames = PARTS,
    body: str = "",
    *,
    trust_config: bool = True,
) -> tuple[Settings, LengthsOrigin]:
    """From the weakest: the family's defaults, saved arguments, a config, the module, the user."""
    exact = settings_from(fields_of(contents.extras.get("model_config")))
    exact |= module_settings(contents, options, parts, body)
    if trust_config and not exact and options.config is None and contents.config:
        exact = settings_from(contents.config)
        if exact:
            options.notes.append("The settings come from the config.json beside the weights.")
    settled = exact | options.settings
    attributes = [fields_of(module) for module in contents.modules.values()]
    saved = _agreed(contents, settled, [contents.extras, *attributes], str(contents.path))
    if not saved and not exact and options.config is None:
        saved = _from_files(contents, options, settled)
    settings = defaults | saved | settled
    if "pre_norm" not in settings:
        options.notes.append(
            "A state dict doesn't show where the norms apply, so this assumes upstream's default; "
            "give --set pre_lnorm=true if it was trained with --pre_lnorm."
        )
    return settings, options.lengths("training" if "mem_len" in saved | exact else "unknown")


def module_settings(contents: Contents, options: Options, parts: PartNames, body: str) -> Settings:
    """What a whole module shows, whether it is live or pickled."""
    modules, parts = contents.modules, {**parts, **contents.name_map.parts}
    norm = name_in(parts, "attention_norm", 0).removesuffix(".weight")
    model, embedding, attention = (
        fields_of(modules.get(body + name)) for name in ("", "word_emb.", "layers.0.dec_attn.")
    )
    inner = {
        "cutoffs": embedding.get("cutoffs"),
        "div_val": embedding.get("div_val"),
        "pre_lnorm": attention.get("pre_lnorm"),
        "norm_eps": fields_of(modules.get(f"{norm}.")).get("eps"),
    }
    own = _settings(model)
    if contents.name_map.parts:  # a fork's attributes may mean anything
        own = {name: value for name, value in own.items() if name in (*_UNSEEN, "n_heads")}
    return own | settings_among(inner) | _feed_forward_settings(contents, options, parts)


def _feed_forward_settings(contents: Contents, options: Options, parts: PartNames) -> Settings:
    expand, contract = (
        name_in(parts, part, 0).removesuffix(".weight") + "." for part in ("expand", "contract")
    )
    scope, _, index = expand[:-1].rpartition(".")
    siblings = {
        name: module
        for name, module in contents.modules.items()
        if name[:-1].rpartition(".")[0] == scope and "Dropout" not in module.name
    }
    if not index.isdigit():  # outside a Sequential, the order means nothing
        held = [*siblings.values(), *fields_of(contents.modules.get(f"{scope}.")).values()]
        kinds = {_activation(value) for value in held if isinstance(value, Record)} - {None}
        return {"activation": kinds.pop()} if len(kinds) == 1 else {}

    def after(name: str) -> Record | None:
        later = list(dropwhile(name.__ne__, sorted(siblings, key=lambda n: (len(n), n))))[1:]
        return siblings[later[0]] if later and later[0] != contract else None

    settings: Settings = {}
    inner, outer = after(expand), after(contract)
    if inner and "activation" not in options.settings:
        settings["activation"] = _activation(inner)
        if not settings["activation"]:
            raise InputError(
                f"{contents.path} has the activation {inner.name[:80]!r}; if that computes "
                "relu, gelu or gelu_tanh, say which with --set activation=NAME"
            )
    if outer and _activation(outer) == "relu":
        settings["feed_forward_relu"] = True
    return settings


def _activation(value: object) -> str | None:
    """From a name, a function or a module."""
    name = value.name.rpartition(".")[2] if isinstance(value, Record) else str(value)
    if fields_of(value).get("approximate") == "tanh":
        return "gelu_tanh"
    return _ACTIVATIONS.get(name.lower())


def _settings(fields: dict[Any, Any]) -> Settings:
    settings = settings_among(fields)
    given = settings.get("activation", fields.get("activation"))
    if isinstance(given, Record | str) and (known := _activation(given)):
        settings["activation"] = known
    return settings


def _agreed(contents: Contents, settled: Settings, roots: list[Any], source: str) -> Settings:
    """From every object that is about the model. Of two lengths, the fuller object's wins."""
    wanted = {*_UNSEEN, *(["cutoffs"] if contents.has("crit.cluster_weight") else [])}
    agreed: Settings = {}
    for found in sorted(_descriptions(roots), key=len, reverse=True):
        for name in sorted(wanted & found.keys() - settled.keys()):
            first = agreed.setdefault(name, found[name])
            if first != found[name] and name not in (*_LENGTHS, "ext_len", "cutoffs"):
                raise InputError(
                    f"{source} records {name} as both {first!r} and {found[name]!r}; "
                    f"say which with --set {name}=VALUE"
                )
    return agreed


def _descriptions(roots: list[Any]) -> Iterator[Settings]:
    for root in roots:
        for _, value in walk(root):
            fields = fields_of(value)
            is_candidate = len(fields) <= _MAX_ARGUMENTS and not is_module(value)
            if is_candidate and _TELLTALES & (found := _settings(fields)).keys():
                yield found


def _from_files(contents: Contents, options: Options, settled: Settings) -> Settings:
    for path in (contents.folder / name for name in _SETTINGS_FILES):
        if path == contents.path or not path.is_file() or path.stat().st_size > _MAX_SETTINGS_BYTES:
            continue
        try:
            saved = _read_settings(path)
        except InputError as error:  # it may be nothing to do with the model
            options.notes.append(f"No settings were taken from {path.name}: {error}.")
            continue
        if found := _agreed(contents, settled, [saved], str(path)):
            options.notes.append(f"The settings come from the {path.name} beside the weights.")
            return found
    return {}


def _read_settings(path: Path) -> object:
    if path.suffix == ".json":
        return read_checked_json(path)
    if path.suffix not in (".yaml", ".yml"):
        return TorchFile(path).root
    yaml = optional.require("yaml", f"reading {path.name}", "pyyaml")
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader)  # which builds only strings
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML; mend it") from error
