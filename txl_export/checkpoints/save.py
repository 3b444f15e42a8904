"""Writes a checkpoint in this project's own format."""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.families.native import CONFIG, FORMAT, VERSION, VOCABULARY, WEIGHTS
from txl_export.checkpoints.load import load_checkpoint
from txl_export.errors import InputError
from txl_export.storage import atomic
from txl_export.storage.jsonfile import read_json, write_json


def save_checkpoint(
    checkpoint: Checkpoint | nn.Module,
    folder: str | os.PathLike[str],
    *,
    force: bool = False,
    half: bool = False,
) -> None:
    """Write a folder that `load_checkpoint` reads. `half` stores the weights as fp16."""
    if isinstance(checkpoint, nn.Module):
        checkpoint = load_checkpoint(checkpoint)
    checkpoint.check()
    record = {
        "format": FORMAT,
        # The paper's model is still written as the first release reads it.
        "version": VERSION if checkpoint.config.options() or checkpoint.task else 1,
        "lengths": checkpoint.lengths,
        "random_weights": checkpoint.random_weights,
        "has_head": checkpoint.has_head,
        "model": checkpoint.config.to_dict(),
        **({"task": checkpoint.task} if checkpoint.task else {}),
    }
    with atomic.new_folder(Path(folder), force=force, is_ours=_is_ours) as draft:
        write_json(draft / CONFIG, record)
        if checkpoint.tokenizer:
            write_json(draft / VOCABULARY, checkpoint.tokenizer.to_dict())
        weights = {name: _stored(name, t, half) for name, t in checkpoint.weights.items()}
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
