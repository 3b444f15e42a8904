"""This project's own format: config.json, model.safetensors and, optionally, vocab.json."""

import os
from pathlib import Path
from typing import get_args

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from txl_export.checkpoints.checkpoint import Checkpoint, LengthsOrigin, weight_shapes
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.settings import Options, build_config, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary
from txl_export.config import ModelConfig
from txl_export.errors import InputError
from txl_export.storage import atomic
from txl_export.storage.jsonfile import check_format, read_json, write_json

NAME = "txl-export"
FORMAT = "txl-export-checkpoint"
VERSION = 1

_CONFIG, _WEIGHTS, _VOCABULARY = "config.json", "model.safetensors", "vocab.json"


def recognises(contents: Contents) -> bool:
    if "content_bias" in contents.tensors:
        return True
    return contents.path.name == _WEIGHTS and contents.config.get("format") == FORMAT


def load(contents: Contents, options: Options) -> Checkpoint:
    record, path = contents.config, contents.path.with_name(_CONFIG)
    if record.get("format") != FORMAT:
        raise InputError(f"{path} is missing, or isn't a txl-export checkpoint's; restore it")
    check_format(record, FORMAT, VERSION, str(path))
    lengths = record.get("lengths")
    random_weights, has_head = record.get("random_weights", False), record.get("has_head", True)
    if lengths not in get_args(LengthsOrigin) or {type(random_weights), type(has_head)} != {bool}:
        raise InputError(f"{path} has a bad lengths, random_weights or has_head; restore it")
    try:
        saved = ModelConfig.from_dict(record.get("model", {}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    config = build_config(settings_from(saved.to_dict()) | options.settings)
    claims = Claims(contents)
    plan = {name: claims.claim(name, shape=shape) for name, shape in weight_shapes(config).items()}
    return Checkpoint(
        config,
        claims.read_all(plan, config),
        NAME,
        str(contents.path),
        options.lengths(record["lengths"]),
        choose_tokenizer(
            config, options, find_vocabulary(path.parent, [_VOCABULARY], nearby=False)
        ),
        random_weights,
        has_head=has_head,
    )


def save_checkpoint(
    checkpoint: Checkpoint,
    folder: str | os.PathLike[str],
    *,
    force: bool = False,
    half: bool = False,
) -> None:
    """Write a folder that `load_checkpoint` reads. `half` stores the weights as fp16."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "lengths": checkpoint.lengths,
        "random_weights": checkpoint.random_weights,
        "has_head": checkpoint.has_head,
        "model": checkpoint.config.to_dict(),
    }
    with atomic.new_folder(Path(folder), force=force, is_ours=_is_ours) as draft:
        write_json(draft / _CONFIG, record)
        if checkpoint.tokenizer:
            write_json(draft / _VOCABULARY, checkpoint.tokenizer.to_dict())
        weights = {name: _stored(name, t, half) for name, t in checkpoint.weights.items()}
        try:
            save_file(weights, draft / _WEIGHTS)
        except SafetensorError as error:
            raise InputError(f"can't write {folder}: {error}; free some space") from error
        # safetensors makes its file private, whatever the umask says.
        (draft / _WEIGHTS).chmod((draft / _CONFIG).stat().st_mode)


def _stored(name: str, tensor: Tensor, half: bool) -> Tensor:
    # Rounding the frequencies would move every distant position.
    if half and name != "inv_freq":
        tensor = tensor.half()
        if tensor.isinf().any():
            raise InputError(f"tensor {name!r} overflows fp16; save it at full precision")
    return tensor.contiguous()


def _is_ours(folder: Path) -> bool:
    """Replacing a folder deletes all in it, so anything that someone added disowns it."""
    if {path.name for path in folder.iterdir()} - {_CONFIG, _WEIGHTS, _VOCABULARY}:
        return False
    try:
        return read_json(folder / _CONFIG).get("format") == FORMAT
    except InputError:
        return False
