"""Runs a model on its sample and on other sizes, keeping the tensors that identification needs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from txl_export.errors import InputError
from txl_export.fuse.graphs import Array, Inputs, Trace, constant_of, open_graph, reason_of

Axes = frozenset[tuple[str, int]]  # of inputs, by name

_LONG = 512  # keys; beyond this, other sizes are shorter than the sample instead of longer


@dataclass(frozen=True)
class Run:
    inputs: Inputs
    outputs: list[Array]
    trace: Trace


def trace_model(
    model: ir.Model, path: Path, sample: Inputs, wanted: Collection[ir.Value], scores: ir.Value
) -> list[Run]:
    """Returns the sample's run, one for each change of a dynamic size, and one with them all."""
    proto, graph = ir.to_proto(model), model.graph
    extra = [x for x in wanted if x.producer() and not x.is_graph_output()]
    proto.graph.output.extend(onnx.helper.make_empty_tensor_value_info(str(x.name)) for x in extra)
    constants = {x: array for x in wanted if (array := constant_of(x)) is not None}
    try:
        session = open_graph(proto.SerializeToString(), weights=path.absolute().parent)
    except Exception as error:  # its exceptions have no narrower common base
        raise InputError(
            f"ONNX Runtime can't load {path} ({reason_of(error)}); export it again"
        ) from error

    def run(inputs: Inputs) -> Run:
        found = session.run(None, inputs)
        trace = constants | {x: inputs[x.name] for x in graph.inputs if x.name in inputs}
        trace |= zip([*graph.outputs, *extra], found, strict=True)
        return Run(inputs, found[: len(graph.outputs)], trace)

    try:
        runs = [run(sample)]
    except Exception as error:
        raise InputError(
            f"{path} fails on the sample ({reason_of(error)}); give inputs that it runs on"
        ) from error
    shrink = max(runs[0].trace[scores].shape) / _LONG
    sizes, changes = dict(_dynamic_axes(model, sample)), list[tuple[Axes, int]]()
    for axes, size in sizes.items():
        # Axes that changed together may have had one size by chance, so one is changed again.
        earlier = [change for change in changes if axes & change[0]]
        now = size + sum(growth for _, growth in earlier)
        # A mask that covers a cache and the new tokens has to grow with either.
        sums = [each for each, total in sizes.items() if total - size in sizes.values()]
        others = _other_sizes(now, shrink) if len(earlier) < 2 else []
        for total, other in itertools.product([axes, *sums], others):
            with suppress(Exception):  # an axis may be declared dynamic, and not take every size
                runs.append(run(_resized(sample, [*earlier, (axes | total, other - now)])))
                changes.append((axes | total, other - now))
                break
        else:
            if not now:
                raise InputError(f"{min(axes)[0]} is empty in the sample; give one where it isn't")
    if len(changes) != 1:
        with suppress(Exception):
            runs.append(run(_resized(sample, changes)))
    return runs


def _resized(sample: Inputs, changes: Sequence[tuple[Axes, int]]) -> Inputs:
    """Returns the sample stretched, which keeps its padding in place, and with some noise added."""
    inputs, random = dict(sample), np.random.default_rng(0)
    for axes, growth in changes:
        befores = {inputs[name].shape[axis] for name, axis in axes}
        for name, axis in axes:
            before, array = inputs[name].shape[axis], inputs[name]
            places = np.arange(before + growth) * before // (before + growth)
            inputs[name] = (array if before else np.insert(array, 0, 1, axis)).take(places, axis)
        for name, array in inputs.items():
            is_lengths = array.dtype.kind == "i" and array.size == max(array.shape, default=1)
            if is_lengths and (most := array.max(initial=0)) in befores and name not in dict(axes):
                inputs[name] = np.asarray(array - (-array * growth // (most or 1)), array.dtype)
    for name, array in inputs.items():
        if array.dtype.kind == "f" and len(np.unique(array)) > 2:  # so it isn't a mask
            inputs[name] = (array * random.normal(1, 0.1, array.shape)).astype(array.dtype)
    return inputs


def _dynamic_axes(model: ir.Model, sample: Inputs) -> Iterator[tuple[Axes, int]]:
    """Yields those that share a size, since some exporters name each apart, and then by name."""
    by_name, by_size = defaultdict(set), defaultdict(set)
    shapes = {value.name: value.shape for value in model.graph.inputs}
    for name, array in sample.items():
        for axis, size in enumerate(array.shape):
            declared = shape[axis] if (shape := shapes[name]) else ir.SymbolicDim(None)
            if isinstance(declared, ir.SymbolicDim):
                by_name[declared.value or axis, size].add((name, axis))
                by_size[axis == 0, size].add((name, axis))
    for (_, size), axes in (*by_size.items(), *by_name.items()):
        yield frozenset(axes), size


def _other_sizes(size: int, shrink: float) -> list[int]:
    """A small size may be a batch, where one with no common factor shows the heads. Or it may be a
    cache, which has to grow by two to move the middle of the position table."""
    if size <= 8:
        coprime = next(n for n in itertools.count(size + 2) if math.gcd(n, size or 1) == 1)
        return [coprime, max(2 * size, 4)]
    if shrink > 1 and size > _LONG:
        return [int(size / shrink / 2), size // 2]
    return [2 * size + 3, 2 * size, size + 1]
