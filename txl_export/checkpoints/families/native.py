"""This project's own format: config.json, model.safetensors and, optionally, vocab.json.

Tensors have the reference model's names. Version 2 added the layer options and "task", and version
3 the weights that run on the host.
"""

from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from txl_export.checkpoints.checkpoint import Checkpoint, LengthsOrigin
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.formats.pickles import fields_of, walk
from txl_export.checkpoints.settings import build_config, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.storage import atomic
from txl_export.storage.jsonfile import check_format, read_json, write_json

FORMAT, VERSION = "txl-export-checkpoint", 3
CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocab.json"

_HOST = "host."
_FACTS = {"random_weights": False, "has_head": True, "task": {}, "guessed": []}  # with defaults


def recognises(contents: Contents) -> bool:
    if "content_bias" in contents.tensors and contents.has("layers.0.attention."):
        return True
    return contents.path.name == WEIGHTS and contents.config.get("format") == FORMAT


def load(claims: Claims) -> Checkpoint:
    contents, options = claims.contents, claims.options
    record, path = _record(contents), contents.folder / CONFIG
    if record.get("format") != FORMAT:
        raise InputError(f"{path} is missing, or isn't a txl-export checkpoint's; restore it")
    check_format(record, FORMAT, VERSION, str(path))
    facts = {key: record.get(key, default) for key, default in _FACTS.items()}
    is_typed = all(type(facts[key]) is type(default) for key, default in _FACTS.items())
    if not is_typed or record.get("lengths") not in get_args(LengthsOrigin):
        raise InputError(f"{path} has a bad lengths, {', '.join(_FACTS)}; restore it")
    try:
        saved = ModelConfig.from_dict(record.get("model", {}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    config = build_config(settings_from(saved.to_dict()) | options.settings)
    plan = {name: claims.claim(name, shape=shape) for name, shape in weight_table(config).items()}
    host = {
        k: claims.claim(k, shape=claims.shape_of(k)) for k in claims.tensors if k.startswith(_HOST)
    }
    facts["host_weights"] = {name.removeprefix(_HOST): read() for name, read in host.items()}
    facts["guessed"] = tuple(k for k in map(str, facts["guessed"]) if k not in options.settings)
    weights = claims.read_all(plan, config)
    vocabulary = find_vocabulary([VOCABULARY], contents.folder)
    facts["tokenizer"] = choose_tokenizer(options, config.vocab_size, vocabulary)
    return claims.checkpoint((config, weights), options.lengths(record["lengths"]), **facts)


def save(checkpoint: Checkpoint, folder: Path, *, force: bool, half: bool) -> None:
    checkpoint.check()
    facts = {key: getattr(checkpoint, key) for key in ("lengths", *_FACTS)}
    record = {"format": FORMAT, "version": VERSION, **facts, "model": checkpoint.config.to_dict()}
    with atomic.new_folder(folder, force=force, is_ours=_is_ours) as draft:
        write_json(draft / CONFIG, record)
        if checkpoint.tokenizer:
            write_json(draft / VOCABULARY, checkpoint.tokenizer.to_dict())
        weights = {name: _stored(name, t, half) for name, t in checkpoint.weights.items()}
        weights |= {_HOST + name: tensor for name, tensor in checkpoint.host_weights.items()}
        try:
            save_file(weights, draft / WEIGHTS)
        except SafetensorError as error:
            raise InputError(f"can't write {folder}: {error}; free some space") from error
        # safetensors makes its file private, whatever the umask says.
        (draft / WEIGHTS).chmod((draft / CONFIG).stat().st_mode)


def _stored(name: str, tensor: Tensor, half: bool) -> Tensor:
    # Rounding the frequencies would move every distant position.
    if half and name != "inv_freq":
        tensor = tensor.half()
        if tensor.isinf().any():
            raise InputError(f"tensor {name!r} overflows fp16; save it at full precision")
    return tensor.detach().contiguous()


def _is_ours(folder: Path) -> bool:
    """Replacing a folder deletes all in it, so anything that someone added disowns it."""
    if {path.name for path in folder.iterdir()} - {CONFIG, WEIGHTS, VOCABULARY}:
        return False
    try:
        return read_json(folder / CONFIG).get("format") == FORMAT
    except InputError:
        return False


def _record(contents: Contents) -> dict[str, Any]:
    """The reference model carries its config, and a training script may save it with the weights."""
    attributes = fields_of(contents.modules.get(""))
    for _, value in walk([attributes, contents.extras]):
        if (model := fields_of(value)).keys() >= {"n_layers", "inclusive_window"}:
            return {"format": FORMAT, "version": VERSION, "lengths": "evaluation", "model": model}
    return contents.config
