"""This project's own format: config.json, model.safetensors and, optionally, vocab.json.

Tensors have the reference model's names. The format's version is 1, or 2 with layer options or a
task's labels.
"""

from typing import Any, get_args

from txl_export.checkpoints.checkpoint import Checkpoint, LengthsOrigin
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.formats.nests import walk
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.settings import Options, build_config, settings_from
from txl_export.checkpoints.vocabulary import choose_tokenizer, find_vocabulary
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.storage.jsonfile import check_format

NAME = "txl-export"
FORMAT = "txl-export-checkpoint"
VERSION = 2  # added the layer options, dense ends and "task"

CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocab.json"


def recognises(contents: Contents) -> bool:
    if "content_bias" in contents.tensors and contents.has("layers.0.attention."):
        return True
    return contents.path.name == WEIGHTS and contents.config.get("format") == FORMAT


def load(contents: Contents, options: Options) -> Checkpoint:
    record, path = _record(contents), contents.folder / CONFIG
    if record.get("format") != FORMAT:
        raise InputError(f"{path} is missing, or isn't a txl-export checkpoint's; restore it")
    check_format(record, FORMAT, VERSION, str(path))
    lengths, task = record.get("lengths"), record.get("task", {})
    random_weights, has_head = record.get("random_weights", False), record.get("has_head", True)
    if lengths not in get_args(LengthsOrigin) or {type(random_weights), type(has_head)} != {bool}:
        raise InputError(f"{path} has a bad lengths, random_weights or has_head; restore it")
    if not isinstance(task, dict):
        raise InputError(f"{path} has a task that is not a JSON object; restore it")
    try:
        saved = ModelConfig.from_dict(record.get("model", {}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    config = build_config(settings_from(saved.to_dict()) | options.settings)
    claims = Claims(contents)
    plan = {name: claims.claim(name, shape=shape) for name, shape in weight_table(config).items()}
    return Checkpoint(
        config,
        claims.read_all(plan, config),
        NAME,
        str(contents.path),
        options.lengths(record["lengths"]),
        choose_tokenizer(
            config, options, find_vocabulary(contents.folder, [VOCABULARY], nearby=False)
        ),
        random_weights,
        has_head=has_head,
        task=task,
    )


def _record(contents: Contents) -> dict[str, Any]:
    """The reference model carries its config, and a training script may save it with the weights."""
    attributes = fields_of(contents.modules.get(""))
    for _, value in walk([attributes, contents.extras]):
        if (model := fields_of(value)).keys() >= {"n_layers", "inclusive_window"}:
            return {"format": FORMAT, "version": VERSION, "lengths": "evaluation", "model": model}
    return contents.config
