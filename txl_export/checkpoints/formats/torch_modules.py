"""A pickled `nn.Module`, walked without its source."""

from typing import Any

from txl_export import limits
from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.stored import damaged
from txl_export.checkpoints.formats.torch_file import TorchFile

_MAX_NAME_LENGTH = 256


def modules_of(file: TorchFile, root: object) -> dict[str, Record]:
    """Every module by its prefix in a state dict ("", "layers.0."); none if `root` isn't one."""
    wrapped = fields_of(fields_of(root).get("_modules"))
    if list(wrapped) == ["module"]:  # DataParallel and its relatives
        root = wrapped["module"]
    if not isinstance(root, Record) or "_modules" not in fields_of(root):
        return {}
    found = [("", root)]
    for prefix, module in found:
        if len(found) > limits.MAX_PICKLED_MODULES or len(prefix) > _MAX_NAME_LENGTH:
            raise damaged(file.path, "its modules contain each other")
        children = _members(module, "_modules").items()
        found += [(f"{prefix}{name}.", c) for name, c in children if isinstance(c, Record)]
    return dict(found)


def state_dict_of(modules: dict[str, Record]) -> dict[str, Any]:
    return {
        prefix + name: value
        for prefix, module in modules.items()
        for group in ("_parameters", "_buffers")
        for name, value in _members(module, group).items()
    }


def _members(module: Record, group: str) -> dict[str, Any]:
    members = fields_of(fields_of(module).get(group))
    return {name: value for name, value in members.items() if isinstance(name, str)}
