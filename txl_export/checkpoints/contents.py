"""What a weights file holds, in one form for every file format, before any family claims it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.safetensors_file import read_safetensors
from txl_export.checkpoints.formats.sniff import sniff
from txl_export.checkpoints.formats.stored import StoredTensor
from txl_export.checkpoints.formats.tensor_bundle import read_tensor_bundle
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.checkpoints.formats.torch_modules import modules_of, state_dict_of
from txl_export.errors import InputError
from txl_export.storage.jsonfile import read_json

# Where training scripts put the weights, in a dict that also holds the optimiser and so on.
_WEIGHTS_KEYS = ("model_state", "state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Contents:
    path: Path
    tensors: dict[str, StoredTensor]
    modules: dict[str, Record] = field(default_factory=dict)  # of a model pickled whole
    extras: dict[Any, Any] = field(default_factory=dict)  # what was saved with the weights

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config.json beside the weights, if there is one."""
        return json_in(self.path.parent, "config.json")

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)


def open_contents(path: Path) -> Contents:
    if sniff(path) == "json":
        return _open_shards(path)
    return _open_file(path)


def json_in(folder: Path, name: str) -> dict[str, Any]:
    """An optional JSON file; empty if it is absent."""
    return read_checked_json(folder / name) if (folder / name).exists() else {}


def read_checked_json(path: Path) -> dict[str, Any]:
    sniff(path)
    return read_json(path)


def _open_file(path: Path) -> Contents:
    kind = sniff(path)
    if path.suffix == ".index":
        return Contents(path, read_tensor_bundle(path))
    if kind == "safetensors":
        return Contents(path, _unwrapped(read_safetensors(path)))
    if kind in ("json", "other"):
        raise InputError(
            f"{path} is not a PyTorch, safetensors or TensorFlow checkpoint, or is truncated; "
            "give the file that holds the weights, or its folder"
        )
    file = TorchFile(path)
    saved, extras = file.root, {}
    for key in _WEIGHTS_KEYS:
        if isinstance(file.root, dict) and key in file.root:
            saved, extras = file.root[key], file.root
            break
    modules = modules_of(file, saved)
    values = state_dict_of(modules) if modules else fields_of(saved)
    tensors = {
        name: tensor
        for name, value in values.items()
        if isinstance(name, str) and (tensor := file.tensor(value))
    }
    if "vocab" in values or "idx2sym" in values:
        raise InputError(f"{path} is a vocabulary; give it with --vocab, beside the model's file")
    if not tensors:
        raise InputError(f"{path} holds no model weights; give the model's own file")
    return Contents(path, _unwrapped(tensors), modules, extras)


def _open_shards(index: Path) -> Contents:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise InputError(f"{index} is JSON, not weights; give the weights file or its folder")
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.isprintable():
            raise InputError(f"{index} names a shard outside its folder; restore the file")
    tensors: dict[str, StoredTensor] = {}
    for shard in dict.fromkeys(shard_of.values()):
        if not (index.parent / shard).is_file():
            raise InputError(f"the shard {index.parent / shard} is missing; download it too")
        found = _open_file(index.parent / shard).tensors
        if twice := found.keys() & tensors.keys():
            raise InputError(f"two shards of {index} hold {min(twice)!r}; download them again")
        tensors |= found
    return Contents(index, tensors)


def _unwrapped(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Without the prefixes that DataParallel and torch.compile give to every name."""
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return tensors
