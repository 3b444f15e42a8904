"""This project's own format: config.json, model.safetensors and, optionally, vocab.json."""

import os
from pathlib import Path

from safetensors.torch import load_file, save_file

from txl_export import atomic
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.config import ModelConfig
from txl_export.errors import InputError
from txl_export.jsonfile import read_json, write_json
from txl_export.text import tokenizer_from_dict

FORMAT = "txl-export-checkpoint"
VERSION = 1


def save_checkpoint(
    checkpoint: Checkpoint,
    folder: str | os.PathLike[str],
    *,
    force: bool = False,
    half: bool = False,
) -> None:
    weights = {
        name: (t.half() if half and name != "inv_freq" else t).contiguous()
        for name, t in checkpoint.weights.items()
    }
    with atomic.new_folder(Path(folder), force=force, is_ours=_is_ours) as draft:
        write_json(
            draft / "config.json",
            {
                "format": FORMAT,
                "version": VERSION,
                "lengths": checkpoint.lengths,
                "random_weights": checkpoint.random_weights,
                "model": checkpoint.config.to_dict(),
            },
        )
        save_file(weights, draft / "model.safetensors")
        if checkpoint.tokenizer:
            write_json(draft / "vocab.json", checkpoint.tokenizer.to_dict())


def _is_ours(folder: Path) -> bool:
    try:
        return read_json(folder / "config.json").get("format") == FORMAT
    except InputError:
        return False


def load(folder: Path) -> Checkpoint:
    record = read_json(folder / "config.json")
    weights = {k: v.float() for k, v in load_file(folder / "model.safetensors").items()}
    vocab = folder / "vocab.json"
    tokenizer = tokenizer_from_dict(read_json(vocab)) if vocab.exists() else None
    config = ModelConfig.from_dict(record["model"])
    return Checkpoint(
        config,
        weights,
        "txl-export",
        str(folder),
        record["lengths"],
        tokenizer,
        record["random_weights"],
    )
