"""Finds the model among all that a file holds, has its family load it, and accounts for the rest.

To add a family, recognise it in `_family_of`, and list its loader in `_LOADERS`. A loader gets the
tensors by name, unwrapped and still unread, and usually only has to give `read_model` a `FamilyLayout`.
`transformer_xl.remi_xl` is a short example.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace

from txl_export.checkpoints.adapters import MERGE
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import FEWEST_TENSORS, Contents
from txl_export.checkpoints.families import native, rllib, transformer_xl, xlnet
from txl_export.checkpoints.finetuned import with_task
from txl_export.checkpoints.formats import StoredTensor
from txl_export.checkpoints.formats.pickles import walk
from txl_export.checkpoints.name_map import NameMap, without_wrappers
from txl_export.checkpoints.recorded import FUSE
from txl_export.checkpoints.settings import LoadOptions
from txl_export.errors import InputError

_LOADERS: dict[str, Callable[[Claims], Checkpoint]] = {
    "txl-export": native.load,
    "xlnet": xlnet.load,
    "rllib": rllib.load,
    "remi": transformer_xl.remi,
    "authors-tensorflow": transformer_xl.authors_tensorflow,
    "huggingface": transformer_xl.hugging_face,
    "remi-xl": transformer_xl.remi_xl,
    "commu": transformer_xl.commu,
    "nvidia": transformer_xl.nvidia,
    "authors-pytorch": transformer_xl.authors_pytorch,
    "fork": transformer_xl.authors_pytorch,
}
# Where training scripts put the weights, in order of preference.
_USUAL_KEYS = ("model_state", "state_dict", "model_state_dict", "model", "net", "transformer")
# Entries of a training state that no model reads.
_TRAINING_STATE = re.compile(
    r"(?i)(\w*_)?(optim(i[sz]ers?)?|schedulers?|rng|random_state|scaler|amp|callbacks|loops|mems"
    r"|memory|configs?|policy_spec)(_state\w*|_variables)?(\.(?!(.*\.)?(weight|bias)$)|$)"
)
_TRAINED = re.compile(r"[./](weight|bias|kernel|gamma|beta)$")
_BUFFER = re.compile(r"(?i)(loss|criterion)\w*\.(pos_)?weight$|(class|pos)_weights?$|_ids$")
_QUANTISED = re.compile(r"\.(_packed_params|SCB|absmax|quant_state|qweight|weight_scale)\b")
_MAX_PREFIX_PARTS = 12


def load_family(file: Contents, options: LoadOptions, names: NameMap) -> Checkpoint:
    plain = {without_wrappers(name): tensor for name, tensor in file.tensors.items()}
    # A wrapper comes before what it wraps, which so takes its place.
    modules = {without_wrappers(prefix): module for prefix, module in file.modules.items()}
    tensors = plain if len(plain) == len(file.tensors) else file.tensors
    file, claims = replace(file, tensors=tensors, modules=modules), None
    try:
        family, contents = _find_model(file, options, names)
        claims = Claims(contents, options, _place_map(contents, names), family)
        _refuse_classes(contents)
        checkpoint = _LOADERS[family](claims)
    except InputError as error:
        # While tensors are still unaccounted for, their names and shapes may show a deeper cause.
        if (claims is None or claims.unclaimed) and (cause := _deeper_cause(file)):
            raise InputError(f"{file.path} {cause}") from error
        raise
    _account_for_the_rest(claims)
    if names.task and not checkpoint.task:
        task = {"kind": "other" if names.outputs else "embed"}
        return with_task(replace(checkpoint, task=task), claims, {})
    return checkpoint


def _family_of(contents: Contents) -> str | None:
    if native.recognises(contents):
        return "txl-export"
    if any(f"{body}layer.0.rel_attn.q" in contents.tensors for body in ("transformer.", "")):
        return "xlnet"
    if "policy_spec" in contents.extras and contents.prefix == "weights.":
        return "rllib"  # any policy, so that one without a GTrXL is told so
    return transformer_xl.family_of(contents)


def _find_model(file: Contents, options: LoadOptions, names: NameMap) -> tuple[str, Contents]:
    def as_fork(part: Contents) -> str | None:
        firsts = (without_wrappers(name).replace("*", "0") for name in names.layer_parts)
        return "fork" if any(map(part.has, firsts)) else None

    if not (found := _models(file, _family_of) or _models(file, as_fork)):
        _place_map(file, names)  # a name that matches nothing is the likelier cause
        raise InputError(
            f"{file.path} doesn't hold a Transformer-XL of any known family (it has "
            f"{_summary(file.tensors, 4)}); for a fork, give its layers' names with --map"
        )
    keys = {prefix.rstrip("./"): prefix for prefix in found}
    if (key := options.overrides.get("weights_key")) is None:
        best = [name for name in keys if _rank(name) == min(map(_rank, keys))]
    else:
        best = [name for name in keys if f".{key}." in f".{name}.".replace("/", ".") or name == key]
    if len(best) != 1:
        raise InputError(
            f"{file.path} holds {len(keys)} models ({_summary(keys, digits=True)}); "
            "choose one with --set weights_key=NAME"
        )
    family, part = found[keys[best[0]]]
    others = [name for name in keys if name != best[0]]
    inside = tuple(keys[name] for name in others)
    beside = {
        name: tensor
        for name, tensor in file.tensors.items()
        if name.removeprefix(part.prefix) not in part.tensors or not name.startswith(part.prefix)
        if not name.startswith(inside)
    }
    if others:
        options.notes.append(
            f"This is the model under {best[0]!r}, not {_summary(others, digits=True)}."
        )
    return family, replace(part, beside=beside)


def _account_for_the_rest(claims: Claims) -> None:
    """Refuses a trained tensor that lies beside the model, and names the other unused ones."""
    contents, ignored = claims.contents, claims.name_map.ignore
    inside = [contents.prefix + name for name in contents.tensors if name not in contents.beside]
    unused = [name for name in inside if name.removeprefix(contents.prefix) not in claims.used]
    # What shares a state dict with the model is a part of the module around it.
    holders = (without_wrappers(path) for path, _ in walk(contents.extras))
    holder = max(filter(contents.prefix.startswith, holders), key=len)
    is_wrapped = holder != contents.prefix and contents.path.suffix != ".index"
    everything, trained = {*inside, *contents.beside}, []
    for name, tensor in contents.beside.items():
        # A lone number is a counter or a rate.
        if not tensor.shape or name in claims.used or _TRAINING_STATE.match(name):
            continue
        if _is_optimiser_state(name, everything):
            name = f"*/{name.rpartition('/')[2]}"
        elif _TRAINED.search(name) or (is_wrapped and name.startswith(holder)):
            is_excused = _BUFFER.search(name) or claims.is_in(name, ignored)
            trained += [] if is_excused else [name]
        unused.append(name)
    if trained:
        raise InputError(
            f"{contents.path} has trained tensors beside the model ({_summary(trained, 4)}); give a "
            '--map that names a head\'s layers in "outputs", or that leaves them out with "ignore"'
        )
    if unused:
        claims.options.notes.append(f"These tensors are not used: {_summary(unused)}.")


def _refuse_classes(contents: Contents) -> None:
    for module in contents.modules.values():
        if match := re.search(r"(?i)RMS\w*Norm|(Swi|GE|Re)GLU", module.name.rpartition(".")[2]):
            raise InputError(f"{contents.path} has {match[0]}, which export can't describe; {FUSE}")


def _deeper_cause(file: Contents) -> str | None:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    if any(map(_QUANTISED.search, shapes)):
        return "holds quantised weights; give the float model, and export it with --precision int8"
    if any(".lora_" in name for name in shapes):
        return f"holds a LoRA adapter's layers; save the adapter with save_pretrained, or {MERGE}"
    if any(name.endswith("/seg_embed") for name in shapes):
        return "is XLNet, but not as transformers saves it; convert it with transformers"
    causes = " and ".join(sorted(set(_other_layers(shapes))))
    return f"has {causes}, which export can't describe; {FUSE}" if causes else None


def _other_layers(shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    norms = [n for n in shapes if len(shapes[n]) == 1 and re.search(r"(?i)norm|rms|\bln", n)]
    if norms and not any(re.search("bias|beta|[./]b$", name) for name in norms):
        yield "RMSNorm (norms with no bias)"
    blocks: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)  # each module's matrices
    for name, shape in shapes.items():
        if len(shape) == 2 and (match := re.fullmatch(r"(.*?)(\w+)(\.weight|/kernel)", name)):
            role = re.sub(r"^(to_|linear_|w_?)|_(proj|net|linear)$", "", match[2].lower())
            blocks[match[1]][role] = shape[::-1] if name.endswith("kernel") else shape
    for block in blocks.values():
        query, key, key_value, fused, output = (
            next((block.pop(role) for role in roles.split() if role in block), (0, 0))
            for roles in ("q query", "k key", "kv key_value", "qkv", "o out output")
        )
        if 0 < max(key[0], key_value[0] / 2) < query[0] or output[1] < fused[0] < 3 * output[1]:
            yield "grouped heads (fewer for keys and values than for queries)"
        rest = [*block.values(), output]  # a gate doubles what the last matrix then narrows
        if any(rest.count((n, d)) == 2 or (2 * n, d) in rest for d, n in rest if n > d):
            yield "SwiGLU (a gated feed-forward network)"


def _models(
    file: Contents, family_of: Callable[[Contents], str | None]
) -> dict[str, tuple[str, Contents]]:
    """Returns each model and its family by prefix. No model is looked for within another."""
    groups: dict[str, dict[str, StoredTensor]] = defaultdict(dict, {"": {}})
    for name, tensor in file.tensors.items():
        is_counter = file.path.suffix == ".index" and not tensor.shape
        if not is_counter and not _is_optimiser_state(name, file.tensors):
            ends = [0, *(match.end() for match in re.finditer(r"[./]", name))]
            for end in ends[:_MAX_PREFIX_PARTS]:
                groups[name[:end]][name[end:]] = tensor
    found: dict[str, tuple[str, Contents]] = {}
    for prefix in sorted(groups, key=len):
        if (prefix and len(groups[prefix]) < FEWEST_TENSORS) or prefix.startswith(tuple(found)):
            continue
        modules = {
            k.removeprefix(prefix): v for k, v in file.modules.items() if k.startswith(prefix)
        }
        part = replace(file, tensors=groups[prefix], modules=modules, prefix=prefix)
        if family := family_of(part):
            found[prefix] = family, part
    return found


def _rank(key: str) -> tuple[int, int, int]:
    parts = re.split(r"[./]", key)
    first = _USUAL_KEYS.index(parts[0]) if parts[0] in _USUAL_KEYS else len(_USUAL_KEYS)
    return first, sum(part not in _USUAL_KEYS for part in parts), len(parts)


def _is_optimiser_state(name: str, names: Container[str]) -> bool:
    """A TensorFlow optimiser keeps a variable's state under that name, perhaps in its own scope."""
    parts = name.split("/")[:_MAX_PREFIX_PARTS]
    spans = ((start, stop) for stop in range(1, len(parts)) for start in range(stop))
    return any("/".join(parts[start:stop]) in names for start, stop in spans)


def _place_map(contents: Contents, names: NameMap) -> NameMap:
    """A map's names may start from the model or from any wrapper around it.

    The tensors that it names beside the model become the model's.
    """
    prefix, tensors = contents.prefix, contents.tensors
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

    return names.renamed(place)


def _summary(names: Iterable[str], limit: int = 12, *, digits: bool = False) -> str:
    """Names that differ only in their numbers are shown once."""
    alike = defaultdict(list)
    for name in sorted(set(names)):
        alike[name if digits else re.sub(r"(?<=[._])\d+(?![a-z])", "*", name)].append(name)
    shown = [repr((found[0] if len(found) == 1 else k)[-120:]) for k, found in alike.items()]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
