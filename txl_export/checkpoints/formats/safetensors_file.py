"""Safetensors files, one tensor at a time."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from txl_export.checkpoints.formats.stored import StoredTensor, damaged
from txl_export.errors import InputError


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or damaged: its safetensors header doesn't fit its contents; "
            "download or copy it again"
        ) from error
    return {
        name: StoredTensor(shape, (path, name), partial(_read, path, name))
        for name, shape in shapes.items()
    }


def _read(path: Path, name: str) -> Tensor:
    # Mapping the file afresh lets each tensor's pages go as soon as they are copied, and the
    # copy survives a change to the file.
    try:
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(name).clone()
    except SafetensorError as error:
        raise damaged(path, f"tensor {name!r} can't be read") from error
