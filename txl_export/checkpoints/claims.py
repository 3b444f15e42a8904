"""Accounts for every tensor in a file: each is claimed at a known shape or knowingly ignored.

Claims are checked at once and read later, so a mismatch shows before gigabytes are loaded.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from txl_export import limits
from txl_export.checkpoints.checkpoint import Checkpoint, LengthsOrigin, check_finite
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.name_map import NameMap
from txl_export.checkpoints.settings import LoadOptions
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table

Reader = Callable[[], Tensor]
Plan = dict[str, Reader]  # by the reference model's names; see `read_all` for "qkv"

# What PyTorch, TensorFlow and Flax call a layer's two tensors.
_WEIGHTS = (".weight", "/kernel", ".kernel", "/gamma", ".gamma", "/scale", ".scale", "")
_BIASES = (".bias", "/bias", "/beta", ".beta")


class Claims:
    """Matrices are [outputs, inputs] here. A kernel, or what the map lists, is stored transposed."""

    def __init__(
        self, contents: Contents, options: LoadOptions, name_map: NameMap, family: str = ""
    ) -> None:
        self.contents, self.options, self.name_map = contents, options, name_map
        self.path, self.family = contents.path, family
        self.tensors = {
            k: v for k, v in contents.tensors.items() if not self.is_in(k, name_map.ignore)
        }
        self.unclaimed, self.used = set(self.tensors), set[str]()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def weight_of(self, layer: str) -> str:
        """The name of a layer's weight, present or not. `layer` may be that name already."""
        usual = "" if layer.endswith(_WEIGHTS[:-1]) else "/kernel" if "/" in layer else ".weight"
        return next((layer + end for end in _WEIGHTS if layer + end in self), layer + usual)

    def bias_of(self, layer: str) -> str:
        """The same for its bias."""
        stem = next(layer.removesuffix(end) for end in _WEIGHTS if layer.endswith(end))
        usual = "/bias" if "/" in layer else ".bias"
        return next((stem + end for end in _BIASES if stem + end in self), stem + usual)

    def shape_of(self, *names: str, rank: int | None = None) -> tuple[int, ...]:
        """The shape of a tensor that may be stored under any of these names."""
        name = self._present(names)[0]
        shape = self._shape(name)
        if not shape or 0 in shape or rank not in (None, len(shape)):
            raise self._misshapen(name, f"{rank or 'some'} dimensions, none empty")
        return shape

    def count(self, template: str) -> int:
        """One more than the highest number that follows this start of a name, gaps included."""
        pattern = re.compile(re.escape(template) + r"(\d{1,3})(?!\d)")
        found = filter(None, map(pattern.match, self.tensors))
        return max((int(match[1]) + 1 for match in found), default=0)

    def same(self, first: str, second: str) -> bool:
        """Whether both are present and equal, either as one stored tensor or as copies."""
        if first not in self or second not in self or self._shape(first) != self._shape(second):
            return False
        if self.tensors[first].place == self.tensors[second].place:
            return True
        return torch.equal(self._read(first), self._read(second))

    def claim(self, *names: str, shape: Sequence[int], transposed: bool = False) -> Reader:
        """One tensor, stored under any or all of these names, in `shape` once transposed."""
        first, *others = present = self._present(names)
        for name in present:
            stored = tuple(reversed(shape) if transposed or self._is_transposed(name) else shape)
            if self.tensors[name].shape != stored:
                raise self._misshapen(name, str(list(stored)))
        for other in others:
            if not self.same(first, other):
                raise InputError(
                    f"{self.path}: the config ties {self._shown(other)} to {self._shown(first)}, "
                    "but they differ; untie them with --set (tie_weights, tie_projs or untie_r)"
                )
        self.unclaimed -= set(present)
        self.used.update(present)
        return partial(self._read, first, transposed)

    def ignore(self, pattern: str) -> None:
        """Sets aside tensors that play no part in what the model is exported for."""
        self.unclaimed = {name for name in self.unclaimed if not re.fullmatch(pattern, name)}

    def read_all(self, plan: Plan, config: ModelConfig) -> dict[str, Tensor]:
        plan = plan | self._claim_rest(plan, config)
        if self.unclaimed:
            raise self._unexpected(config)
        if self.options.check:
            self.options.check(config)
        limits.check_fits("this model", 4 * config.n_parameters, "use a machine with more memory")
        weights = {}
        for name, read in plan.items():
            if name.endswith(".qkv"):  # upstream fuses what the reference keeps apart
                parts = read().split([config.d_attention, 2 * config.d_attention])
                for part, tensor in zip(("query", "key_value"), parts, strict=True):
                    weights[f"{name.removesuffix('qkv')}{part}.weight"] = tensor.clone()
            else:
                weights[name] = read()
        return weights

    def checkpoint(
        self, model: tuple[ModelConfig, dict[str, Tensor]], lengths: LengthsOrigin, **facts: Any
    ) -> Checkpoint:
        return Checkpoint(*model, self.family, str(self.path), lengths, **facts)

    def _claim_rest(self, plan: Plan, config: ModelConfig) -> Plan:
        """What the settings call for beyond the family's own tensors."""
        rest = {}
        if config.final_norm and "final_norm.weight" not in plan:
            norm = self.name_map.parts.get("final_norm") or self._final_norm(config)
            rest["final_norm.weight"] = self.claim(self.weight_of(norm), shape=[config.d_model])
            rest["final_norm.bias"] = self.claim(self.bias_of(norm), shape=[config.d_model])
        for name, shape in weight_table(config).items():
            fused = re.sub(r"(query|key_value).weight", "qkv", name)
            if name in rest or name in plan or fused in plan:
                continue
            if (theirs := self.name_map.source_of(name)) is None:
                raise InputError(
                    f"the settings call for the weight {name!r}, and nothing in {self.path} is "
                    "known to be that; check --set, or name the tensor with --map"
                )
            rest[name] = self.claim(theirs, shape=shape)
        return rest

    def _final_norm(self, config: ModelConfig) -> str:
        """Nothing else that is left over looks like a norm, so its name doesn't matter."""
        if not (norms := self._norms(config)):
            outside = {k: v for k, v in self.contents.beside.items() if k not in self}
            self.tensors |= outside
            norms = self._norms(config, sorted(outside))
        if len(norms) != 1:
            raise InputError(
                f"final_norm is true, and {self.path} has {len(norms)} norms to spare; "
                "name the final one with --map, or give --set final_norm=false"
            )
        return norms[0]

    def _norms(self, config: ModelConfig, among: Sequence[str] = ()) -> list[str]:
        vectors = {n for n in among or self.unclaimed if self._shape(n) == (config.d_model,)}
        return sorted(
            n for n in vectors if n.endswith(_WEIGHTS[:-1]) and self.bias_of(n) in vectors
        )

    def _read(self, name: str, transposed: bool = False) -> Tensor:
        stored, label = self.tensors[name], f"{self.path}: tensor {self._shown(name)}"
        limits.check_fits(label, 4 * torch.Size(stored.shape).numel(), "use a larger machine")
        tensor = stored.read()
        if not tensor.is_floating_point():
            raise InputError(f"{label} holds {tensor.dtype}; give unquantised weights")
        if transposed or self._is_transposed(name):
            tensor = tensor.T
        tensor = tensor.float().contiguous()
        check_finite(tensor, label)
        return tensor

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = self.tensors[name].shape
        return shape[::-1] if self._is_transposed(name) else shape

    def _is_transposed(self, name: str) -> bool:
        listed = name.endswith("kernel") or self.is_in(name, self.name_map.transposed)
        return listed and len(self.tensors[name].shape) == 2

    def is_in(self, name: str, patterns: Sequence[str]) -> bool:
        """A pattern may leave out the start of a name, and a layer's name covers its tensors."""
        full = f".{self.contents.prefix}{name}.".replace("/", ".")
        return any(fnmatchcase(full, f"*.{p.replace('/', '.').strip('.')}.*") for p in patterns)

    def _present(self, names: Sequence[str]) -> list[str]:
        if present := list(dict.fromkeys(name for name in names if name in self)):
            return present
        raise InputError(
            f"{self.path} lacks the tensor {self._shown(names[0])}; check that the config fits, "
            "or, if this is a fork with other names, give --map"
        )

    def _unexpected(self, config: ModelConfig) -> InputError:
        more = f" and {len(self.unclaimed) - 1} more" if len(self.unclaimed) > 1 else ""
        remedy = 'check that the config fits, or give a --map with it in "outputs" or "ignore"'
        if len(self._norms(config)) == 1 and not config.final_norm:
            remedy = f"for a norm after the last layer give --set final_norm=true, or {remedy}"
        first = self._shown(min(self.unclaimed))
        return InputError(f"{self.path} has the unexpected tensor {first}{more}; {remedy}")

    def _misshapen(self, name: str, wanted: str) -> InputError:
        return InputError(
            f"{self.path}: tensor {self._shown(name)} has shape {list(self.tensors[name].shape)}, "
            f"but the model needs {wanted}; check that the config fits the checkpoint"
        )

    def _shown(self, name: str) -> str:
        prefix = "" if name in self.contents.beside else self.contents.prefix
        return repr((prefix + name)[-160:])


def joined(readers: Sequence[Reader], *shape: int) -> Reader:
    """Several tensors end to end, in a new shape."""
    return lambda: torch.cat([read() for read in readers]).view(shape)
