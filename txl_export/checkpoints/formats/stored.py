"""A tensor whose shape is known and whose values are still on disk."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from txl_export import limits
from txl_export.errors import InputError


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    place: Hashable  # equal for two names of the same stored values
    read: Callable[[], Tensor]  # in the stored type, in memory of its own


def read_bytes(path: Path, start: int, size: int) -> Tensor:
    """Part of a file, read straight into a tensor of bytes."""
    if start + size > path.stat().st_size:
        raise truncated(path)
    limits.check_fits(f"a tensor in {path}", size, "use a machine with more memory")
    data = torch.empty(size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(data.numpy().data) != size:
            raise truncated(path)
    return data


def truncated(path: Path) -> InputError:
    return InputError(
        f"{path} is truncated: it ends before its data does; download or copy it again"
    )


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}; download or copy it again")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62
