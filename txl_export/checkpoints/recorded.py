"""The settings that go with a training script's weights, wherever it left them."""

from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from txl_export.checkpoints.body import PartNames, name_in
from txl_export.checkpoints.checkpoint import LENGTHS, LengthsOrigin
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.formats import read_checked_json
from txl_export.checkpoints.formats.pickles import Record, fields_of, is_module, walk
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.checkpoints.settings import Settings, settings_among, settings_from
from txl_export.errors import InputError

FUSE = "export the model to ONNX with its own code, and run txl-export fuse on that (docs/fuse.md)"

# Training arguments may describe more than the model, so they count only where no tensor can.
_UNSEEN = (
    *(*LENGTHS, "ext_len", "pre_norm", "norm_eps", "activation", "scale_embeddings"),
    *("attention_relu", "feed_forward_relu", "zero_start", "inclusive_window"),
)
_TELLTALES = {*LENGTHS, "pre_norm", "d_model"}  # without one, an object isn't about the model
_SETTINGS_FILES = [
    f"{stem}.{suffix}"
    for stem in ("config", "model_config", "args", "hparams", "params")
    for suffix in ("json", "yaml", "yml", "pkl", "pt")
]
_MAX_ARGUMENTS = 1_000  # a larger dict is a vocabulary, whose words may be anything
_MAX_SETTINGS_BYTES = 2**20
ACTIVATIONS = {
    "relu": "relu",
    **dict.fromkeys(("gelu", "geluactivation"), "gelu"),
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("newgeluactivation", "pytorchgelutanh"), "gelu_tanh"),
}


class Recorded(NamedTuple):
    settings: Settings
    lengths: LengthsOrigin
    guessed: tuple[str, ...]  # settings that neither the user nor any file states


def recorded_settings(
    claims: Claims, defaults: Settings, parts: PartNames, body: str = ""
) -> Recorded:
    """From the weakest: the family's defaults, saved arguments, a config, the module, the user."""
    contents, options = claims.contents, claims.options
    exact = settings_from(fields_of(contents.extras.get("model_config")))
    exact |= module_settings(claims, parts, body)
    roots = [contents.extras, *map(fields_of, contents.modules.values())]
    saved = _agreed(claims, exact | options.settings, roots, contents.path)
    needs_config = not exact and options.config is None and contents.path.suffix != ".index"
    if needs_config and (exact := settings_from(contents.config)):
        options.notes.append("The settings come from the config.json beside the weights.")
        # It may have been left there by another run.
        for name in sorted(saved.keys() & exact.keys()):
            _check_same(name, saved[name], exact[name], f"{contents.path}, with its config.json,")
    settled = exact | options.settings
    if not saved and not exact and options.config is None:
        saved = _from_files(claims, settled)
    # A live module has the lengths that its owner runs it at.
    origin: LengthsOrigin = "evaluation" if contents.in_memory else "training"
    lengths = options.lengths(origin if "mem_len" in saved | exact else "unknown")
    return Recorded(defaults | saved | settled, lengths, guesses(claims, defaults, saved | settled))


def guesses(claims: Claims, defaults: Settings, stated: Settings) -> tuple[str, ...]:
    """A family's defaults say nothing about a fork, which is what renaming its layers makes it."""
    is_fork = claims.name_map.layer_parts
    unknown = ("pre_norm", "activation") if is_fork else {"pre_norm"} - {*defaults}
    return tuple(name for name in unknown if name not in stated)


def module_settings(claims: Claims, parts: PartNames, body: str) -> Settings:
    """Returns what a module shows, whether it is live or pickled."""
    modules, parts = claims.contents.modules, {**parts, **claims.name_map.parts}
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
    if claims.name_map.parts:  # a fork's attributes may mean anything
        own = {name: value for name, value in own.items() if name in (*_UNSEEN, "n_heads")}
    return own | settings_among(inner) | _feed_forward_settings(claims, parts)


def _feed_forward_settings(claims: Claims, parts: PartNames) -> Settings:
    expand, contract = (
        name_in(parts, part, 0).removesuffix(".weight") + "." for part in ("expand", "contract")
    )
    scope, _, index = expand[:-1].rpartition(".")
    siblings = {
        name: module
        for name, module in claims.contents.modules.items()
        if name[:-1].rpartition(".")[0] == scope and "Dropout" not in module.name
    }
    if not index.isdigit():  # outside a Sequential, the order means nothing
        held = [*siblings.values(), *fields_of(claims.contents.modules.get(f"{scope}.")).values()]
        kinds = {_activation_of(value) for value in held if isinstance(value, Record)} - {None}
        return {"activation": kinds.pop()} if len(kinds) == 1 else {}

    def after(name: str) -> Record | None:
        later = list(dropwhile(name.__ne__, sorted(siblings, key=lambda n: (len(n), n))))[1:]
        return siblings[later[0]] if later and later[0] != contract else None

    settings: Settings = {}
    inner, outer = after(expand), after(contract)
    if inner and "activation" not in claims.options.settings:
        settings["activation"] = _activation_of(inner)
        if not settings["activation"]:
            raise InputError(
                f"{claims.path} has the activation {inner.name[:80]!r}; if that computes relu, gelu "
                f"or gelu_tanh, say which with --set activation=NAME, or else {FUSE}"
            )
    if outer and _activation_of(outer) == "relu":
        settings["feed_forward_relu"] = True
    return settings


def _activation_of(value: object) -> str | None:
    """Reads a name, a function or a module."""
    name = value.name.rpartition(".")[2] if isinstance(value, Record) else str(value)
    if fields_of(value).get("approximate") == "tanh":
        return "gelu_tanh"
    return ACTIVATIONS.get(name.lower())


def _settings(fields: dict[Any, Any]) -> Settings:
    settings = settings_among(fields)
    given = settings.get("activation", fields.get("activation"))
    if isinstance(given, Record | str) and (known := _activation_of(given)):
        settings["activation"] = known
    return settings


def _agreed(claims: Claims, settled: Settings, roots: list[Any], source: Path) -> Settings:
    """From every object that is about the model. Of two lengths, the fuller object's wins."""
    wanted = {*_UNSEEN, *(["cutoffs"] if "crit.cluster_weight" in claims else [])}
    agreed: Settings = {}
    objects = (
        fields_of(value) for root in roots for _, value in walk(root) if not is_module(value)
    )
    candidates = (_settings(fields) for fields in objects if len(fields) <= _MAX_ARGUMENTS)
    for found in sorted((c for c in candidates if _TELLTALES & c.keys()), key=len, reverse=True):
        for name in sorted(wanted & found.keys() - settled.keys()):
            _check_same(name, agreed.setdefault(name, found[name]), found[name], source)
    return agreed


def _check_same(name: str, first: object, second: object, source: object) -> None:
    if first != second and name not in (*LENGTHS, "ext_len", "cutoffs"):
        problem = f"{source} records {name} as both {first!r} and {second!r}"
        raise InputError(f"{problem}; say which with --set {name}=VALUE")


def _from_files(claims: Claims, settled: Settings) -> Settings:
    contents, options = claims.contents, claims.options
    for path in (contents.folder / name for name in _SETTINGS_FILES):
        if path == contents.path or not path.is_file() or path.stat().st_size > _MAX_SETTINGS_BYTES:
            continue
        try:
            saved = _read_settings(path)
        except InputError as error:  # it may be nothing to do with the model
            options.notes.append(f"No settings were taken from {path.name}: {error}.")
            continue
        if found := _agreed(claims, settled, [saved], path):
            options.notes.append(f"The settings come from the {path.name} beside the weights.")
            return found
    return {}


def _read_settings(path: Path) -> object:
    if path.suffix == ".json":
        return read_checked_json(path)
    if path.suffix not in (".yaml", ".yml"):
        return TorchFile(path).root
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader)  # which builds only strings
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML; mend it") from error
