"""From a file, a folder or a TensorFlow prefix to the one file that leads to the weights."""

import re
from pathlib import Path

from txl_export.checkpoints.contents import json_in
from txl_export.checkpoints.foreign import refuse_other_model_type
from txl_export.checkpoints.formats import tensorflow_state
from txl_export.errors import InputError

# In order of preference, where a folder has several.
HUGGING_FACE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_USUAL_NAMES = (*HUGGING_FACE_WEIGHTS, "model.pt", "checkpoint_best.pt", "checkpoint_last.pt")
WEIGHTS_SUFFIXES = (".bin", ".ckpt", ".index", ".pt", ".pth", ".safetensors")
_RARER_SUFFIXES = (".pt.tar", ".pth.tar", ".chkpt")
_NOT_WEIGHTS = re.compile(r"(cache|corpus|optimizer|scheduler|training_args|vocab|\.).*")

_TENSORFLOW_PART = re.compile(r"(.+)\.(?:meta|data-\d+-of-\d+)")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)")


def locate_weights(path: Path) -> Path | None:
    """None if nothing is at `path`."""
    folder = path if path.is_dir() else path.parent
    is_bundle = (folder / "manifest.json").is_file() and (folder / "model.onnx").is_file()
    if is_bundle and (path == folder or path.name in ("manifest.json", "model.onnx")):
        raise InputError(
            f"{folder} is an exported bundle, not a checkpoint; give the checkpoint it came from"
        )
    if path.is_dir():
        return _in_folder(path)
    if not path.exists():
        index = Path(f"{path}.index")
        return index if index.exists() else None
    if path.name == "config.json":
        return _in_folder(folder)
    if path.name == tensorflow_state.NAME:
        return tensorflow_state.latest_index(folder) or path
    if part := _TENSORFLOW_PART.fullmatch(path.name):
        return folder / f"{part[1]}.index"
    if shard := _SHARD.fullmatch(path.name):
        return folder / f"{shard[1]}{shard[2]}.index.json"
    return path


def _in_folder(folder: Path) -> Path:
    # The authors' downloads keep the weights in model/, beside data/.
    for place in filter(Path.is_dir, (folder, folder / "model")):
        for name in _USUAL_NAMES:
            if (place / name).exists():
                return place / name
        if latest := tensorflow_state.latest_index(place):
            return latest
        names = sorted(p.name for p in place.iterdir() if not _NOT_WEIGHTS.fullmatch(p.name))
        found = [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
        found = found or [name for name in names if name.endswith(_RARER_SUFFIXES)]
        if len(found) == 1:
            return place / found[0]
        if found:
            raise InputError(
                f"{place} holds {len(found)} checkpoints ({found[0]!r} to {found[-1]!r}); name one"
            )
    refuse_other_model_type(json_in(folder, "config.json"), folder)
    raise InputError(
        f"{folder} holds no checkpoint; give a folder with model.safetensors, pytorch_model.bin, "
        "model.pt, checkpoint_best.pt or a TensorFlow .index file, or name the file"
    )
