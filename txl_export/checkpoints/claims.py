"""Accounts for every tensor in a file: each is claimed at a known shape or knowingly ignored.

Claims are checked at once and read later, so a mismatch shows before gigabytes are loaded.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from txl_export import limits
from txl_export.checkpoints.contents import Contents
from txl_export.config import ModelConfig
from txl_export.errors import InputError

Reader = Callable[[], Tensor]
Plan = dict[str, Reader]  # by the reference model's names; see `read_all` for "qkv"


class Claims:
    def __init__(self, contents: Contents) -> None:
        self._path = contents.path
        self._tensors = contents.tensors
        self._unclaimed = set(contents.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, *names: str, rank: int | None = None) -> tuple[int, ...]:
        """The shape of a tensor that may be stored under any of these names."""
        name = self._present(names)[0]
        shape = self._tensors[name].shape
        if not shape or 0 in shape or rank not in (None, len(shape)):
            raise self._misshapen(name, f"{rank or 'some'} dimensions, none empty")
        return shape

    def count(self, template: str) -> int:
        """One more than the highest number that follows this start of a name, gaps included."""
        pattern = re.compile(re.escape(template) + r"(\d{1,3})(?!\d)")
        found = filter(None, map(pattern.match, self._tensors))
        return max((int(match[1]) + 1 for match in found), default=0)

    def same(self, first: str, second: str) -> bool:
        """Whether both are present and equal, either as one stored tensor or as copies."""
        if first not in self or second not in self:
            return False
        a, b = self._tensors[first], self._tensors[second]
        if a.shape != b.shape or a.place == b.place:
            return a.shape == b.shape
        return torch.equal(self._read(first), self._read(second))

    def claim(self, *names: str, shape: Sequence[int], transposed: bool = False) -> Reader:
        """One tensor, stored under any or all of these names, in `shape` once transposed."""
        stored_shape = tuple(reversed(shape) if transposed else shape)
        first, *others = present = self._present(names)
        for name in present:
            if self._tensors[name].shape != stored_shape:
                raise self._misshapen(name, str(list(stored_shape)))
        for other in others:
            if not self.same(first, other):
                raise InputError(
                    f"{self._path}: the config ties {other!r} to {first!r}, but they differ; "
                    "untie them with --set (tie_weights, tie_projs or untie_r)"
                )
        self._unclaimed -= set(present)
        return partial(self._read, first, transposed)

    def ignore(self, pattern: str) -> None:
        self._unclaimed = {name for name in self._unclaimed if not re.fullmatch(pattern, name)}

    def read_all(self, plan: Plan, config: ModelConfig) -> dict[str, Tensor]:
        if self._unclaimed:
            more = f" and {len(self._unclaimed) - 1} more" if len(self._unclaimed) > 1 else ""
            raise InputError(
                f"{self._path} has the unexpected tensor {min(self._unclaimed)[:120]!r}{more}; "
                "check that the config fits, and that the model is a plain Transformer-XL"
            )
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

    def _read(self, name: str, transposed: bool = False) -> Tensor:
        stored = self._tensors[name]
        size = 4 * torch.Size(stored.shape).numel()
        limits.check_fits(f"tensor {name!r}", size, "use a machine with more memory")
        tensor = stored.read()
        if not tensor.is_floating_point():
            raise InputError(
                f"{self._path}: tensor {name!r} holds {tensor.dtype}; give unquantised weights"
            )
        tensor = (tensor.T if transposed else tensor).float().contiguous()
        # The extremes show any NaN or infinity, and need no second tensor of this size.
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise InputError(
                f"{self._path}: tensor {name!r} holds NaN or infinity, as after training "
                "diverges; give an earlier checkpoint"
            )
        return tensor

    def _present(self, names: Sequence[str]) -> list[str]:
        if present := [name for name in names if name in self]:
            return present
        raise InputError(
            f"{self._path} lacks the tensor {names[0]!r}; "
            "check that the checkpoint is whole and that the config fits it"
        )

    def _misshapen(self, name: str, wanted: str) -> InputError:
        return InputError(
            f"{self._path}: tensor {name!r} has shape {list(self._tensors[name].shape)}, but the "
            f"model needs {wanted}; check that the config fits the checkpoint"
        )


def claim_layers(
    claims: Claims, config: ModelConfig, prefix: str, names: Mapping[str, str], *, transposed: bool
) -> Plan:
    """`names` gives a family's name for each tensor of layer `prefix` + number."""
    d_model, d_attention, d_inner = config.d_model, config.d_attention, config.d_inner
    matrices = {
        "attention.qkv": (3 * d_attention, d_model),
        "attention.position.weight": (d_attention, d_model),
        "attention.output.weight": (d_model, d_attention),
        "feed_forward.expand.weight": (d_inner, d_model),
        "feed_forward.contract.weight": (d_model, d_inner),
    }
    shapes = {"feed_forward.expand.bias": (d_inner,), **matrices}
    return {
        f"layers.{layer}.{ours}": claims.claim(
            f"{prefix}{layer}{theirs}",
            shape=shapes.get(ours, (d_model,)),
            transposed=transposed and ours in matrices,
        )
        for layer in range(config.n_layers)
        for ours, theirs in names.items()
    }


def joined(readers: Sequence[Reader], *shape: int) -> Reader:
    """Several tensors end to end, in a new shape."""
    return lambda: torch.cat([read() for read in readers]).view(shape)


def div_val_of(widths: Sequence[int]) -> int:
    """The divisor that narrows the first table's width to each of the others'."""
    if len(widths) == 1:
        return 1
    # Rounding down lets several fit, and all that fit describe the same model.
    highest = min(max(widths[0] // widths[1], 2), limits.MAX_WIDTH)
    fitting = (
        divisor
        for divisor in range(highest, 1, -1)
        if all(width == widths[0] // divisor**i for i, width in enumerate(widths))
    )
    # If none fits, the nearest leads to an error that names the misshapen table.
    return next(fitting, highest)
