"""Finds the model among all that a file holds, and names what is left."""

import dataclasses
import difflib
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from txl_export.checkpoints.contents import FEWEST_TENSORS, Contents
from txl_export.checkpoints.families import FAMILIES, Family, fork
from txl_export.checkpoints.foreign import refuse_xlnet_tensors
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.formats.stored import StoredTensor
from txl_export.checkpoints.name_map import without_wrappers
from txl_export.errors import InputError

# Where training scripts put the weights, in order of preference.
_USUAL_KEYS = ("model_state", "state_dict", "model_state_dict", "model", "net", "transformer")
# Entries of a training state that no model reads.
_TRAINING_STATE = re.compile(
    r"(?i)(\w*_)?(optim(i[sz]ers?)?|schedulers?|rng|random_state|scaler|amp|callbacks|loops|mems"
    r"|memory|configs?|policy_spec)(_state\w*|_variables)?(\.(?!(.*\.)?(weight|bias)$)|$)"
)
_MAX_PREFIX_PARTS = 12
_MAX_SHOWN = 12


def find_model(whole: Contents, key: object = None) -> tuple[Family, Contents, list[str]]:
    """The family, the part of the file that it recognises, and notes. `key` picks among several."""
    whole = dataclasses.replace(
        whole, tensors=_unwrapped(whole.tensors), modules=_unwrapped_modules(whole)
    )
    found = _models(whole, FAMILIES) or _models(whole, [fork])
    if not found:
        refuse_xlnet_tensors(whole.tensors, whole.path)
        _place_map(whole)  # a name that matches nothing is the likelier cause
        raise InputError(
            f"{whole.path} doesn't hold a Transformer-XL of any known family (it has "
            f"{_summary(whole.tensors, 4)}); for a fork, give its layers' names with --map"
        )
    keys = {prefix.rstrip("./"): prefix for prefix in found}
    if key is None:
        best = [name for name in keys if _rank(name) == min(map(_rank, keys))]
    else:
        best = [name for name in keys if f".{key}." in f".{name}.".replace("/", ".") or name == key]
    if len(best) != 1:
        raise InputError(
            f"{whole.path} holds {len(keys)} models ({_summary(keys, digits=True)}); "
            "choose one with --set weights_key=NAME"
        )
    family, part = found[keys[best[0]]]
    others = [name for name in keys if name != best[0]]
    inside = tuple(keys[name] for name in others)
    beside = {
        name: tensor
        for name, tensor in whole.tensors.items()
        if name.removeprefix(part.prefix) not in part.tensors or not name.startswith(part.prefix)
        if not name.startswith(inside)
    }
    notes = [
        f"This is the model under {best[0]!r}. For {_summary(others, digits=True)}, "
        "give --set weights_key=NAME."
    ]
    return family, _place_map(dataclasses.replace(part, beside=beside)), notes if others else []


def unused_notes(contents: Contents) -> list[str]:
    inside = [contents.prefix + name for name in contents.tensors if name not in contents.beside]
    names = [name for name in inside if name.removeprefix(contents.prefix) not in contents.used]
    everything = {*inside, *contents.beside}
    for name, tensor in contents.beside.items():
        # A lone number is a counter or a rate.
        if tensor.shape and name not in contents.used and not _TRAINING_STATE.match(name):
            names.append(f"*/{name.rpartition('/')[2]}" if _is_slot(name, everything) else name)
    return [f"These tensors are not used: {_summary(names)}."] if names else []


def _models(whole: Contents, families: Sequence[Family]) -> dict[str, tuple[Family, Contents]]:
    """By prefix. No model is looked for within another."""
    groups: dict[str, dict[str, StoredTensor]] = defaultdict(dict, {"": {}})
    for name, tensor in whole.tensors.items():
        is_counter = whole.path.suffix == ".index" and not tensor.shape
        if not is_counter and not _is_slot(name, whole.tensors):
            ends = [0, *(match.end() for match in re.finditer(r"[./]", name))]
            for end in ends[:_MAX_PREFIX_PARTS]:
                groups[name[:end]][name[end:]] = tensor
    found: dict[str, tuple[Family, Contents]] = {}
    for prefix in sorted(groups, key=len):
        if (prefix and len(groups[prefix]) < FEWEST_TENSORS) or prefix.startswith(tuple(found)):
            continue
        modules = {
            k.removeprefix(prefix): v for k, v in whole.modules.items() if k.startswith(prefix)
        }
        part = dataclasses.replace(whole, tensors=groups[prefix], modules=modules, prefix=prefix)
        if family := next((family for family in families if family.recognises(part)), None):
            found[prefix] = family, part
    return found


def _rank(key: str) -> tuple[int, int, int]:
    parts = re.split(r"[./]", key)
    first = _USUAL_KEYS.index(parts[0]) if parts[0] in _USUAL_KEYS else len(_USUAL_KEYS)
    return first, sum(part not in _USUAL_KEYS for part in parts), len(parts)


def _is_slot(name: str, names: Container[str]) -> bool:
    """A TensorFlow optimiser keeps a variable's state under that name, perhaps in its own scope."""
    parts = name.split("/")[:_MAX_PREFIX_PARTS]
    spans = ((start, stop) for stop in range(1, len(parts)) for start in range(stop))
    return any("/".join(parts[start:stop]) in names for start, stop in spans)


def _unwrapped(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    plain = {without_wrappers(name): tensor for name, tensor in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors


def _unwrapped_modules(whole: Contents) -> dict[str, Record]:
    """A wrapper comes before what it wraps, which so takes its place."""
    return {without_wrappers(prefix): module for prefix, module in whole.modules.items()}


def _place_map(contents: Contents) -> Contents:
    """A map's names may start from the model or from any wrapper around it."""
    prefix, tensors = contents.prefix, dict(contents.tensors)
    everything = [*(prefix + name for name in tensors), *contents.beside]
    starts = [prefix[: end.end()] for end in re.finditer(r"[./]", prefix)][::-1]

    def place(given: str) -> str:
        name = without_wrappers(given)
        for start in (*starts, ""):
            pattern = re.compile(re.escape(start + name).replace(r"\*", r"\d+") + r"([./]|$)")
            if matches := list(filter(pattern.match, everything)):
                if (start + name).startswith(prefix):
                    return (start + name).removeprefix(prefix)
                tensors.update({k: contents.beside[k] for k in matches if k in contents.beside})
                return start + name
        layers = {re.sub(r"[./](weight|bias|kernel)$", "", n) for n in contents.tensors}
        close = difflib.get_close_matches(name.replace("*", "0"), sorted(layers)[:5000], n=1)
        raise InputError(
            f"the map names {given[:120]!r}, which {contents.path} doesn't have; "
            + (f"the nearest is {close[0]!r}" if close else "check the name")
        )

    return dataclasses.replace(contents, name_map=contents.name_map.renamed(place), tensors=tensors)


def _summary(names: Iterable[str], limit: int = _MAX_SHOWN, *, digits: bool = False) -> str:
    """Names that differ only in their numbers are shown once."""
    alike = defaultdict(list)
    for name in sorted(set(names)):
        alike[name if digits else re.sub(r"(?<=[._])\d+(?![a-z])", "*", name)].append(name)
    shown = [repr((found[0] if len(found) == 1 else k)[-120:]) for k, found in alike.items()]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
