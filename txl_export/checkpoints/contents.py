"""What a weights file holds, in one form for every file format, before any family claims it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from txl_export.checkpoints.formats.nests import flatten, walk
from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.safetensors_file import read_safetensors
from txl_export.checkpoints.formats.sniff import sniff
from txl_export.checkpoints.formats.stored import StoredTensor
from txl_export.checkpoints.formats.tensor_bundle import read_tensor_bundle
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.checkpoints.name_map import NameMap
from txl_export.errors import InputError
from txl_export.model import ModelConfig
from txl_export.storage.jsonfile import read_json

FEWEST_TENSORS = 8  # even a model of one layer has more

# A pickle leaves `model_type` out, since it belongs to the class.
_CONFIG_CLASSES = {"TransfoXLConfig": "transfo-xl", "XLNetConfig": "xlnet"}


@dataclass(frozen=True)
class Contents:
    """A whole file or, once the model is found in it, the part under `prefix`."""

    path: Path
    tensors: dict[str, StoredTensor]
    modules: dict[str, Record] = field(default_factory=dict)  # of a whole model, by prefix
    extras: dict[Any, Any] = field(default_factory=dict)  # what was saved with the weights
    in_memory: bool = False  # a live module, whose `path` only names it

    prefix: str = ""
    beside: dict[str, StoredTensor] = field(default_factory=dict)  # outside it, by whole names
    name_map: NameMap = field(default_factory=NameMap)
    check: Callable[[ModelConfig], object] | None = None  # the caller's, before weights are read
    used: set[str] = field(default_factory=set)  # filled in as tensors are claimed

    @property
    def folder(self) -> Path:
        """Where the model's other files are. For a live module, it doesn't exist."""
        return self.path if self.in_memory else self.path.parent

    @cached_property
    def config(self) -> dict[str, Any]:
        """A Hugging Face config saved with the weights, or else the config.json beside them."""
        attributes = [fields_of(self.modules.get(name)) for name in ("", "transformer.")]
        for _, value in walk([*attributes, self.extras]):
            fields = fields_of(value)
            kind = value.name.rpartition(".")[2] if isinstance(value, Record) else ""
            model_type = _CONFIG_CLASSES.get(kind) or fields.get("model_type")
            if "d_model" in fields and model_type in _CONFIG_CLASSES.values():
                return fields | {"model_type": model_type}
        return json_in(self.folder, "config.json")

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
        return Contents(path, read_safetensors(path))
    if kind in ("json", "other"):
        raise InputError(
            f"{path} is not a PyTorch, safetensors or TensorFlow checkpoint, or is truncated; "
            "give the file that holds the weights, or its folder"
        )
    file = TorchFile(path)
    tensors, modules = flatten(file)
    fields = {"saved": file.root} if isinstance(file.root, list | tuple) else fields_of(file.root)
    if len(tensors) < FEWEST_TENSORS and fields.keys() & {"vocab", "idx2sym", "event2idx"}:
        raise InputError(f"{path} is a vocabulary; give it with --vocab, beside the model's file")
    if not tensors:
        raise InputError(f"{path} holds no model weights; give the model's own file")
    return Contents(path, tensors, modules, {k: v for k, v in fields.items() if k not in tensors})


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
