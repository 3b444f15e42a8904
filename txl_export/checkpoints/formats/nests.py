"""The tensors and modules in a saved object, wherever they lie and without its source."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from txl_export import limits
from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.stored import StoredTensor
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.errors import InputError

_MAX_DEPTH = 8
_MAX_LIST = 16  # a longer one is data, not a tuple such as (model, optimizer)
_MAX_NAME_LENGTH = 512


def is_module(value: object) -> bool:
    return isinstance(value, Record) and "_modules" in fields_of(value)


def walk(root: object) -> Iterator[tuple[str, Any]]:
    """Each container and object under its dotted path, shallowest first. Modules stay closed."""
    queue, seen = [("", root, 0)], {id(root)}
    for path, value, depth in queue:
        yield path, value
        if depth == _MAX_DEPTH or is_module(value):
            continue
        items = value if isinstance(value, list | tuple) and len(value) <= _MAX_LIST else ()
        for key, child in chain(enumerate(items), fields_of(value).items()):
            if not isinstance(child, Record | dict | list | tuple) or id(child) in seen:
                continue
            if not isinstance(key, str | int) or len(path) + len(str(key)) > _MAX_NAME_LENGTH:
                continue
            # A tensor has no children, and tied ones are one object under several names.
            if not isinstance(child, Record) or fields_of(child):
                seen.add(id(child))
            queue.append((f"{path}{key}.", child, depth + 1))


def flatten(file: TorchFile) -> tuple[dict[str, StoredTensor], dict[str, Record]]:
    """Tensors by their dotted paths, and modules by their prefixes: "", "layers.0." and so on."""
    values: dict[str, Any] = {}
    modules: dict[str, Record] = {}
    for path, value in walk(file.root):
        if is_module(value):
            modules |= _modules_of(file, path, value)
        elif isinstance(value, Record):
            values[path.removesuffix(".")] = value
    for prefix, module in modules.items():
        values |= {prefix + name: value for name, value in _state_of(module).items()}
    tensors = {name: tensor for name, value in values.items() if (tensor := file.tensor(value))}
    return tensors, modules


def _modules_of(file: TorchFile, path: str, root: Record) -> dict[str, Record]:
    found = [(path, root)]
    for prefix, module in found:
        if len(found) > limits.MAX_PICKLED_MODULES or len(prefix) > _MAX_NAME_LENGTH:
            raise InputError(f"{file.path} has modules that contain each other; save a state dict")
        children = _members(module, "_modules").items()
        found += [(f"{prefix}{name}.", c) for name, c in children if isinstance(c, Record)]
    return dict(found)


def _state_of(module: Record) -> dict[str, Any]:
    """What a state dict would hold, and the frequencies even where it wouldn't."""
    transient = fields_of(module).get("_non_persistent_buffers_set")
    if isinstance(transient, Record) and transient.args:
        transient = transient.args[0]
    skipped = transient if isinstance(transient, list) else []
    buffers = _members(module, "_buffers")
    kept = {k: v for k, v in buffers.items() if k == "inv_freq" or k not in skipped}
    return _members(module, "_parameters") | kept


def _members(module: Record, group: str) -> dict[str, Any]:
    members = fields_of(fields_of(module).get(group))
    return {name: value for name, value in members.items() if isinstance(name, str)}
