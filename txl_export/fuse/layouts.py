"""The orders in which a foreign tensor's axes may hold batch, heads, tokens and features."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from txl_export.fuse.graphs import Array, Trace

Sizes = Sequence[int]  # one for each trace

_MOST_AXES = 6


@dataclass(frozen=True)
class Layout:
    """A tensor as a stack of matrices. The stack runs over the batch, and within it the heads."""

    value: ir.Value
    order: tuple[int, ...]
    counts: Sizes
    rows: Sizes
    columns: Sizes
    heads_first: int = 0  # the number of heads, if one axis runs over them and then the batch

    def stack(self, array: Array) -> Array:
        moved = array.transpose(self.order)
        if self.heads_first:
            moved = moved.reshape(self.heads_first, -1, *moved.shape[-2:]).swapaxes(0, 1)
        return moved.reshape(-1, *moved.shape[-2:])

    def folded_like(self, other: Layout) -> Layout:
        is_folded = len(self.order) == 3 and self.counts == other.counts
        return replace(self, heads_first=other.heads_first) if is_folded else self

    def unstack(self, stack: Array, trace: Trace) -> Array:
        """Returns the tensor whose stack this is, with any axis of 1 repeated."""
        like = trace[self.value]
        full = np.broadcast_to(stack, self.stack(like).shape)
        if self.heads_first:
            full = full.reshape(-1, self.heads_first, *full.shape[1:]).swapaxes(0, 1)
        return full.reshape(like.transpose(self.order).shape).transpose(np.argsort(self.order))


def layouts(
    value: ir.Value,
    traces: Sequence[Trace],
    counts: Sizes | None = None,
    rows: Sizes | None = None,
    columns: Sizes | None = None,
) -> Iterator[Layout]:
    """Yields each layout that has these sizes in every trace, the tensor's own order first."""
    shapes = [np.shape(trace[value]) for trace in traces]
    rank, seen = len(shapes[0]), set()
    if not 2 <= rank <= _MOST_AXES or any(len(shape) != rank for shape in shapes):
        return
    is_long = [any(shape[axis] != 1 for shape in shapes) for axis in range(rank)]
    for order in itertools.permutations(range(rank)):
        stacked = [math.prod(shape[axis] for axis in order[:-2]) for shape in shapes]
        heights, widths = ([shape[axis] for shape in shapes] for axis in order[-2:])
        layout = Layout(value, order, stacked, heights, widths)
        pairs = (counts, stacked), (rows, heights), (columns, widths)
        key = tuple(axis for axis in order if is_long[axis]), is_long[order[-2]], is_long[order[-1]]
        if key not in seen and all(wanted in (None, found) for wanted, found in pairs):
            seen.add(key)
            yield layout


def multiple_of(wanted: Array, found: Array, dtype: np.dtype) -> float | None:
    """Returns c if `found` is c times `wanted`, to within the type's rounding."""
    wanted, found = wanted.astype(np.float64).ravel(), found.astype(np.float64).ravel()
    scale = wanted @ found / (wanted @ wanted or 1)
    return float(scale) if scale and agree(scale * wanted, found, dtype) else None


def agree(wanted: Array, found: Array, dtype: np.dtype) -> bool:
    """Where `wanted` is NaN, the original graph gives nothing to keep."""
    kept = np.isfinite(wanted)
    tolerance = (1e-4 if dtype == np.float32 else 2e-2) * np.abs(wanted[kept]).max(initial=0)
    return bool(kept.any() and (np.abs(found[kept] - wanted[kept]) <= tolerance).all())
