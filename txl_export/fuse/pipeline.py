"""From a model and a sample to a fused model that has been compared with it."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from txl_export.bundle.operator import SAMPLE_SHAPES
from txl_export.errors import CheckError, InputError
from txl_export.export.operator import NodeBuilder
from txl_export.fuse.graphs import (
    SHAPE_OPS,
    Array,
    Inputs,
    NotFusable,
    load_model,
    made_by,
    open_graph,
    read_sample,
    reason_of,
)
from txl_export.fuse.rewrite import fused_output, mask_shortcuts
from txl_export.fuse.sinusoids import halved_projections
from txl_export.fuse.sites import PRODUCTS, Site, find_site
from txl_export.fuse.traces import Run, trace_model
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location
from txl_export.storage.atomic import check_writable, identity, new_file

_OLDEST_OPSET = 15  # the operator's body takes parts of shapes
_LARGEST_SINGLE_FILE = 2**30  # bytes of weights; protobuf ends at twice this
_MOST_SCORES = 2**24  # in a run that a site is examined on, if there are smaller ones


@dataclass(frozen=True)
class ModelComparison:
    """How far one model's outputs are from another's, on one set of inputs."""

    shapes: dict[str, list[int]]  # of the inputs
    error: float  # the largest difference, over the output's largest magnitude if that is above 1
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}


@dataclass(frozen=True)
class FuseReport:
    """What `fuse_model` replaced and left alone. Nothing was written if `fused` is 0."""

    fused: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)  # each one's `node` and `reason`
    dense_masks: int = 0  # how many of the fused still take a length by length mask
    checks: list[ModelComparison] = field(default_factory=list)
    output: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"checks": [check.to_dict() for check in self.checks]}


def fuse_model(
    model: Location,
    inputs: Location,
    output: Location,
    *,
    tolerance: float | None = None,
    progress: StageProgress = no_stages,
) -> FuseReport:
    """Replaces each relative attention in an ONNX model with the fused operator.

    `inputs` is an .npz file with an array for each of the model's inputs. The result is written only
    if it agrees with the original on those, and on other sizes where the model takes them.
    """
    path, destination = Path(model), Path(output)
    graph = load_model(path)
    sample = read_sample(Path(inputs), graph)
    _check_destination(destination, [path, Path(inputs), *_weight_files(graph)])
    graph = _prepared(graph, path)
    tolerance = _tolerance(graph, tolerance)
    sites, skipped = list[Site](), []

    def skip(softmax: ir.Node, reason: Exception) -> None:
        skipped.append(
            {"node": softmax.name or str(softmax.outputs[0].name), "reason": str(reason)}
        )

    for node in graph.graph:
        try:
            sites += filter(None, [find_site(node)])
        except NotFusable as reason:
            skip(node, reason)
    if not sites:
        return FuseReport(skipped=skipped)
    progress("Running the model", 0, 1)
    runs = trace_model(graph, path, sample, _needed(graph, sites), sites[0].scores)
    replacements, shortcuts, dense_masks = {}, dict[ir.Value, dict[ir.Value, ir.Value]](), 0
    shared = NodeBuilder(graph.graph, graph.opset_imports[""], "txl/")  # among the layers
    for done, site in enumerate(sites):
        progress("Examining each attention", done, len(sites))
        small = [run.trace for run in runs if run.trace[site.scores].size <= _MOST_SCORES]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # masked scores are NaN to us
                traces = small if len(small) > 1 else [run.trace for run in runs]
                attended, mask, scores = fused_output(graph, site, traces)
            if mask and mask.keys and mask.keys.value not in shortcuts:
                shortcuts[mask.keys.value] = mask_shortcuts(graph, mask, scores.content, traces)
            shortcuts[site.scores] = halved_projections(graph, shared, scores, traces)
            replacements[site.attended] = attended
            dense_masks += mask is None
        except NotFusable as reason:
            skip(site.softmax, reason)
    if not replacements:
        return FuseReport(skipped=skipped)
    progress("Comparing the two models", 0, 1)
    _replace(graph, ChainMap(replacements, *shortcuts.values()))
    graph.metadata_props[SAMPLE_SHAPES] = json.dumps(_shapes(sample))
    checks = _write_if_same(graph, destination, runs, tolerance)
    return FuseReport(len(replacements), skipped, dense_masks, checks, os.fspath(output))


def compare_models(
    original: Location, other: Location, inputs: Location, *, tolerance: float | None = None
) -> ModelComparison:
    """Runs two ONNX models on the arrays in an .npz file, and compares their outputs."""
    graph = _prepared(load_model(Path(original)), Path(original))
    sample, tolerance = read_sample(Path(inputs), graph), _tolerance(graph, tolerance)
    read_sample(Path(inputs), load_model(Path(other)))
    wanted, found = (_run_each(Path(path), [sample])[0] for path in (original, other))
    return _compare(sample, wanted, found, tolerance)


def _tolerance(model: ir.Model, given: float | None) -> float:
    """Weights that are only stored in fp16 round nothing, so they don't count."""
    if given is not None and not 0 < given < math.inf:
        raise InputError(f"the tolerance is {given}; give a positive number")
    inputs = [x for x in model.graph.inputs if not x.is_initializer()]
    products = [node.outputs[0] for node in model.graph if node.op_type in PRODUCTS]
    dtypes = {x.dtype for x in (*inputs, *products, *model.graph.outputs)}
    return given or (1e-2 if ir.DataType.FLOAT16 in dtypes else 1e-4)


def _weight_files(model: ir.Model) -> list[Path]:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return [*{Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}]


def _data_file(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


def _check_destination(destination: Path, inputs: Sequence[Path]) -> None:
    check_writable(destination)
    for path in destination, _data_file(destination):
        if identity(path) in map(identity, inputs):
            raise InputError(
                f"the output would replace {path}, which is an input; name another file"
            )


def _prepared(model: ir.Model, path: Path) -> ir.Model:
    """Returns it as one flat graph with known types, in an opset that the operator's body can use."""
    try:
        if model.opset_imports[""] < _OLDEST_OPSET:
            model = ir.from_proto(
                onnx.version_converter.convert_version(ir.to_proto(model), _OLDEST_OPSET)
            )
            ir.external_data.set_base_dir(model.graph, path.parent)
        ours = [function for function in model.functions.values() if function.domain == "txl"]
        inline = passes.InlinePass(lambda function: function not in ours)
        return ir.passes.Sequential(
            inline, passes.NameFixPass(), passes.ShapeInferencePass(strict_mode=False)
        )(model).model
    except Exception as error:  # each of these libraries has its own
        raise InputError(f"{path} is malformed ({reason_of(error)}); export it again") from error


def _needed(model: ir.Model, sites: Sequence[Site]) -> set[ir.Value]:
    needed = {x for node in model.graph for x in node.outputs if made_by(x, SHAPE_OPS)}
    for site in sites:
        needed |= {site.scores, site.values, site.attended, *site.operands, *site.per_token}
    return needed


def _replace(model: ir.Model, replacements: Mapping[ir.Value, ir.Value]) -> None:
    for old, new in replacements.items():
        old.name, new.name = new.name, old.name  # it may be one of the graph's outputs
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    model.graph.sort()
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.RemoveUnusedFunctionsPass())(model)


def _write_if_same(
    model: ir.Model, destination: Path, runs: Sequence[Run], tolerance: float
) -> list[ModelComparison]:
    tensors = [value.const_value for value in model.graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_SINGLE_FILE
    for run in runs:
        run.trace.clear()
    with new_file(destination) as draft:
        data = draft.with_name(_data_file(destination).name)
        if not is_large:
            ir.external_data.load_to_model(model)
        ir.save(model, draft, format="protobuf", external_data=data.name if is_large else None)
        outputs = _run_each(draft, [run.inputs for run in runs])
        checks = [
            _compare(run.inputs, run.outputs, found, tolerance)
            for run, found in zip(runs, outputs, strict=True)
        ]
        for check in (check for check in checks if not check.passed):
            raise CheckError(
                f"nothing was written, because the fused model is {check.error:.1e} from the original, "
                f"which is over {check.tolerance:g}, for inputs of shapes {check.shapes}"
            )
        if is_large:
            with new_file(_data_file(destination)) as weights:
                data.replace(weights)
    return checks


def _run_each(path: Path, samples: Sequence[Inputs]) -> list[list[Array]]:
    try:
        session = open_graph(path)
        return [session.run(None, sample) for sample in samples]
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
        raise InputError(
            f"ONNX Runtime can't run {path} on the sample ({reason_of(error)})"
        ) from error


def _shapes(inputs: Inputs) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in inputs.items()}


@np.errstate(all="ignore")
def _compare(
    inputs: Inputs, wanted: Sequence[Array], found: Sequence[Array], tolerance: float
) -> ModelComparison:
    """Where the original gives NaN, as some do for padding, any value will do."""
    if [np.shape(each) for each in wanted] != [np.shape(each) for each in found]:
        return ModelComparison(_shapes(inputs), math.inf, tolerance)
    errors = []
    for pair in zip(wanted, found, strict=True):
        first, second = (np.asarray(each, np.float64) for each in pair)
        if (kept := ~np.isnan(first)).any():
            size = np.abs(first[np.isfinite(first)]).max(initial=1)
            errors.append(np.where(first == second, 0, np.abs(first - second))[kept].max() / size)
    if not errors:
        raise InputError(
            "the model gives only NaN for the sample, so nothing can be compared; give real inputs"
        )
    error = float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))
    return ModelComparison(_shapes(inputs), error, tolerance)
