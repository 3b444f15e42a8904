"""One `torch.onnx` export of the deployment form's parts, as a template for every graph.

Tracing one layer instead of all of them makes export time independent of depth.
"""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from txl_export.bundle.contract import Contract
from txl_export.config import ModelConfig
from txl_export.export import deployment
from txl_export.export.deployment import Tensors

_Signature = tuple[tuple[str, torch.dtype, tuple[int | str, ...]], ...]
_EXAMPLE_SIZES = {"batch": 3, "length": 5, "slots": 11, "rows": 7, "steps": 13, "columns": 17}


class _Parts(nn.Module):
    """A model of one layer. Its named values are where `GraphBuilder` cuts it, to repeat the layer."""

    def __init__(self, config: ModelConfig, names: list[str]) -> None:
        super().__init__()
        self.config, self.names = config, names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(dict(zip(self.names, tensors, strict=True))).values())

    def named(self, x: Tensors) -> Tensors:
        config, segment = self.config, x["segment"]
        memory = [tensor for name, tensor in x.items() if name.startswith("memory_")]
        at = deployment.address(
            config, segment.shape[1], x["lengths"], x["seen"], x["any_memory"], x
        )
        if segment.is_floating_point():
            embedded = torch.where(at.valid[..., None], segment, 0.0).flatten(0, 1)
        else:
            embedded = deployment.embed(config, segment, at.valid, x)
        layer = deployment.layer(config, embedded, memory, at, x)
        outputs = {f"out_{name}": tensor for name, tensor in layer.items()}
        outputs |= {"out_embedded": embedded, "out_seen": x["seen"] + x["lengths"]}
        outputs["out_hidden"] = layer["layer_output"].unflatten(0, segment.shape[:2])
        if "head_table_0" in x:
            outputs["out_log_probs"] = deployment.distribution(
                config, layer["layer_output"], segment.shape[:2], x
            )
            for i in range(len(config.clusters)):
                outputs[f"out_cluster_{i}"] = deployment.cluster(i, x["hidden_rows"], x)
        return outputs


def trace(contract: Contract, weights: dict[str, tuple[torch.dtype, tuple[int, ...]]]) -> ir.Graph:
    """A graph whose inputs are data and these weights, and whose outputs are named `out_*`."""
    config, (segment, lengths, seen, memory, *_) = contract.config, contract.inputs
    memory_shape = memory.with_any_slots().shape
    memory_dtype = getattr(torch, contract.memory_dtype)
    shapes: dict[str, tuple[torch.dtype, tuple[int | str, ...]]] = {
        "segment": (getattr(torch, segment.dtype), segment.shape),
        "lengths": (torch.int64, lengths.shape),
        "seen": (torch.int64, seen.shape),
        "any_memory": (memory_dtype, memory_shape),
        **{
            f"memory_{i}": (memory_dtype, memory_shape)
            for i in range(len(contract.memory_names_of(0)))
        },
        "hidden_rows": (torch.float32, ("rows", config.d_model)),
        **weights,
        "steps": (torch.int64, ("steps",)),
        "positions": (memory_dtype, (*weights["positions"][1][:2], "columns")),
    }
    # Lengths reach the graph as weights, so one trace serves them all.
    any_lengths = config.with_lengths(1, 1, -1, False)
    return _trace(any_lengths, tuple((name, *spec) for name, spec in shapes.items()))


@functools.lru_cache(maxsize=32)
def _trace(config: ModelConfig, signature: _Signature) -> ir.Graph:
    axes = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
    examples = tuple(
        torch.empty([_EXAMPLE_SIZES[n] if isinstance(n, str) else n for n in shape], dtype=dtype)
        for _, dtype, shape in signature
    )
    dynamic = tuple(
        {i: axes[n] for i, n in enumerate(shape) if isinstance(n, str)} for *_, shape in signature
    )
    parts = _Parts(config, [name for name, *_ in signature]).eval()
    with _quiet():
        with torch._subclasses.FakeTensorMode() as shapes_only:
            outputs = parts.named(
                dict(zip(parts.names, map(shapes_only.from_tensor, examples), strict=True))
            )
        program = torch.onnx.export(
            parts,
            examples,
            dynamic_shapes=(dynamic,),
            input_names=parts.names,
            output_names=list(outputs),
            opset_version=deployment.OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    _anchor_sizes(program.model.graph)
    return program.model.graph


def _anchor_sizes(graph: ir.Graph) -> None:
    """The exporter reads a size from any input that has it, which would tie the parts together."""
    inputs = {value.name: value for value in graph.inputs}
    segment, memory = inputs["segment"], inputs["any_memory"]
    assert memory.shape is not None
    anchors = {
        "batch": (segment, 0),
        "length": (segment, 1),
        "slots": (memory, len(memory.shape) - 2),
    }
    for node in graph:
        if node.op_type == "Shape" and (source := node.inputs[0]) and source.shape is not None:
            axes = source.shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            if len(axes) == 1 and str(axes[0]) in anchors:
                anchor, axis = anchors[str(axes[0])]
                node.replace_input_with(0, anchor)
                node.attributes.add(ir.AttrInt64("start", axis))
                node.attributes.add(ir.AttrInt64("end", axis + 1))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about torchvision and its own internals; neither concerns the user."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
