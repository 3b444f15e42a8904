"""What a weights file or a live module holds, in one form, before any family claims it."""

import inspect
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from txl_export.checkpoints.formats import StoredTensor, damaged, json_in, read_checked_json, sniff
from txl_export.checkpoints.formats.pickles import Record, fields_of, walk
from txl_export.checkpoints.formats.tensor_bundle import read_tensor_bundle
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.errors import InputError

FEWEST_TENSORS = 8  # even a model of one layer has more

# A pickle leaves `model_type` out, since it belongs to the class.
MODEL_TYPES = {"TransfoXLConfig": "transfo-xl", "XLNetConfig": "xlnet"}

_MAX_DEPTH = 4
_MAX_ITEMS = 1_024  # more is data, not settings


@dataclass(frozen=True)
class Contents:
    """A file or, once the model is found in it, the part under `prefix`."""

    path: Path
    tensors: dict[str, StoredTensor]
    modules: dict[str, Record] = field(default_factory=dict)  # if pickled or live, by prefix
    extras: dict[Any, Any] = field(default_factory=dict)  # what was saved with the weights
    in_memory: bool = False  # a live module, whose `path` only names it
    base: Path | None = None  # the folder of the model that an adapter was merged into
    prefix: str = ""
    beside: dict[str, StoredTensor] = field(default_factory=dict)  # outside it, by full names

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
            model_type = MODEL_TYPES.get(kind) or fields.get("model_type")
            if "d_model" in fields and model_type in MODEL_TYPES.values():
                return fields | {"model_type": model_type}
        own = json_in(self.folder, "config.json")
        return json_in(self.base, "config.json") if self.base and not own else own

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)


def open_contents(path: Path) -> Contents:
    """Opens a file of weights, or the JSON index of several shards."""
    if sniff(path) != "json":
        return _open_file(path)
    shard_of = read_checked_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise InputError(f"{path} is JSON, not weights; give the weights file or its folder")
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.isprintable():
            raise InputError(f"{path} names a shard outside its folder; restore the file")
    tensors: dict[str, StoredTensor] = {}
    for shard in dict.fromkeys(shard_of.values()):
        if not (path.parent / shard).is_file():
            raise InputError(f"the shard {path.parent / shard} is missing; download it too")
        found = _open_file(path.parent / shard).tensors
        if twice := found.keys() & tensors.keys():
            raise InputError(f"two shards of {path} hold {min(twice)!r}; download them again")
        tensors |= found
    return Contents(path, tensors)


def _open_file(path: Path) -> Contents:
    kind = sniff(path)
    if path.suffix == ".index":
        return Contents(path, read_tensor_bundle(path))
    if kind == "safetensors":
        return Contents(path, _read_safetensors(path))
    if kind in ("json", "other"):
        raise InputError(
            f"{path} is not a PyTorch, safetensors or TensorFlow checkpoint, or is truncated; "
            "give the file that holds the weights, or its folder"
        )
    file = TorchFile(path)
    tensors, modules = file.flatten()
    fields = {"saved": file.root} if isinstance(file.root, list | tuple) else fields_of(file.root)
    if len(tensors) < FEWEST_TENSORS and fields.keys() & {"vocab", "idx2sym", "event2idx"}:
        raise InputError(f"{path} is a vocabulary; give it with --vocab, beside the model's file")
    if not tensors:
        raise InputError(f"{path} holds no model weights; give the model's own file")
    return Contents(path, tensors, modules, {k: v for k, v in fields.items() if k not in tensors})


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    def read(name: str) -> Tensor:
        # Mapping the file afresh lets each tensor's pages go as soon as they are copied, and the
        # copy survives a change to the file.
        try:
            with safe_open(path, framework="pt") as file:
                return file.get_tensor(name).clone()
        except SafetensorError as error:
            raise damaged(path, f"tensor {name!r} can't be read") from error

    try:
        with safe_open(path, framework="pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise damaged(path, "it is truncated, or its safetensors header is wrong") from error
    tensors = {k: StoredTensor(shape, (path, k), partial(read, k)) for k, shape in shapes.items()}
    # `save_model` stores tied tensors once, and lists their other names.
    return {alias: tensors[name] for alias, name in metadata.items() if name in tensors} | tensors


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside DataParallel, torch.compile and others that add no weights."""
    while next(module.parameters(recurse=False), None) is None:
        weighted = [c for c in module.children() if next(c.parameters(), None) is not None]
        if len(weighted) != 1:
            break
        (module,) = weighted
    return module


def contents_of(module: nn.Module) -> Contents:
    """Describes a live module as its pickle would. Nothing is copied until it is claimed."""
    path = Path(f"<{type(unwrapped(module)).__name__} in memory>")
    frequencies = {k: v for k, v in module.named_buffers() if k.endswith("inv_freq")}
    state = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)} | frequencies
    if any(tensor.is_meta for tensor in state.values()):
        raise InputError(f"{path} has tensors on the meta device; load its weights first")
    tensors = {
        name: StoredTensor(tuple(t.shape), (t.device, t.data_ptr(), t.stride()), partial(_copy, t))
        for name, t in state.items()
    }
    modules = {
        f"{name}." if name else "": Record(_name(type(child)), state=_inert(vars(child)))
        for name, child in module.named_modules(remove_duplicate=False)
    }
    return Contents(path, tensors, modules, modules[""].state or {}, in_memory=True)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _inert(value: Any, depth: int = 0) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if inspect.isroutine(value) or inspect.isclass(value):
        return Record(_name(value))
    if depth == _MAX_DEPTH or isinstance(value, Tensor | nn.Module) or inspect.ismodule(value):
        return None
    if isinstance(value, list | tuple):
        return [_inert(item, depth + 1) for item in value[:_MAX_ITEMS]]
    if isinstance(value, dict):
        items = islice(value.items(), _MAX_ITEMS)
        return {key: _inert(item, depth + 1) for key, item in items if isinstance(key, str)}
    if hasattr(value, "__dict__"):
        return Record(_name(type(value)), state=_inert(dict(vars(value)), depth))
    return None


def _name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__name__', '')}"
