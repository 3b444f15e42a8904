"""A module in memory, in the form that a pickle of it would be read into."""

import inspect
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.formats.stored import StoredTensor
from txl_export.errors import InputError

_MAX_DEPTH = 4
_MAX_ITEMS = 1_024  # more is data, not settings


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DataParallel, torch.compile and others that add no weights of their own."""
    while next(module.parameters(recurse=False), None) is None:
        weighted = [c for c in module.children() if next(c.parameters(), None) is not None]
        if len(weighted) != 1:
            break
        (module,) = weighted
    return module


def contents_of(module: nn.Module) -> Contents:
    """Nothing is copied until it is claimed, and the module is left as it is."""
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
