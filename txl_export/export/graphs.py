"""Writes a bundle's graphs: model.onnx, and the same function in parts for ONNX Runtime."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from txl_export.bundle import files
from txl_export.bundle.contract import (
    ATTENTION_MASK,
    INPUT_IDS,
    LENGTHS,
    NEW,
    TOKEN_TYPE_IDS,
    TOKEN_TYPES,
    Contract,
    TensorSpec,
)
from txl_export.bundle.weights import Weights
from txl_export.export import layers
from txl_export.export.attention import ProjectedAttention, RingAttention, SegmentAttention
from txl_export.export.builder import GraphBuilder
from txl_export.export.lowering import CpuBuilder, PortableBuilder
from txl_export.export.symbol import Symbol, Symbols, where


def opset_for(contract: Contract) -> int:
    return 21 if contract.precision == "int4" else 18  # 21 is the first with 4-bit types


def write_graphs(contract: Contract, weights: Weights, folder: Path) -> None:
    whole = PortableBuilder(opset_for(contract))
    _add_model(whole, contract, weights, lambda spec: spec)
    (folder / files.MODEL).write_bytes(whole.serialized())

    def with_any_capacity(spec: TensorSpec) -> TensorSpec:
        if spec.name.removeprefix(NEW) not in contract.memory_names:
            return spec
        return replace(spec, shape=(*spec.shape[:-2], "capacity", spec.shape[-1]))

    body = CpuBuilder(opset_for(contract))
    _add_model(body, replace(contract.with_lengths, output="hidden"), weights, with_any_capacity)
    (folder / files.BODY).write_bytes(body.serialized())

    config = contract.config
    for i in range(len(config.clusters) if contract.output == "log_probs" else 0):
        cluster = CpuBuilder(opset_for(contract))
        rows = cluster.input(TensorSpec("hidden", "float32", ("rows", config.d_model)))
        spec = TensorSpec("log_probs", "float32", ("rows", layers.cluster_width(config, i)))
        cluster.output(layers.cluster(i, rows, cluster.weights(weights.shared)), spec)
        (folder / files.cluster(i)).write_bytes(cluster.serialized())


def model_outputs(
    contract: Contract,
    inputs: Symbols,
    weights: Weights,
    over_rings: Callable[[Contract, Symbols], ProjectedAttention] = RingAttention,
    within_segment: Callable[..., ProjectedAttention] = SegmentAttention,
) -> Symbols:
    """Returns the outputs of the whole model by name, for the contract's inputs."""
    config, places = contract.config, None
    if not contract.states:
        segment = inputs[INPUT_IDS]
        at = within_segment(contract, segment, inputs[ATTENTION_MASK], inputs.get(TOKEN_TYPE_IDS))
    else:
        if contract.tokenizer_inputs:
            inputs, places = _with_padding_last(inputs)
        segment, at = inputs[contract.input], over_rings(contract, inputs)
    rows = layers.forward(config, segment, at, weights)
    if places:
        starts = at.batch.op("Squeeze").arange().unsqueeze(1) * at.length
        rows = rows.op("Gather", (starts + places).reshape(-1), axis=0)
    if contract.output == "hidden":
        return {"hidden": rows.reshape(at.batch, at.length, contract.hidden_width), **at.outputs}
    shared = segment.graph.weights(weights.shared)
    return {"log_probs": layers.distribution(config, rows, at, shared), **at.outputs}


def _with_padding_last(inputs: Symbols) -> tuple[Symbols, Symbol]:
    """Returns a tokenizer's rows as rings take them, and the place that each token has moved to."""
    mask = inputs[ATTENTION_MASK]
    lengths, so_far = mask.op("ReduceSum", [1]), mask.op("CumSum", 1)
    steps = mask.size(1).op("Squeeze").arange()
    places = where(mask >= 1, so_far - 1, lengths + steps - so_far)
    moved = {
        new: inputs[old].op("ScatterElements", places, inputs[old], axis=1)
        for old, new in ((INPUT_IDS, "tokens"), (TOKEN_TYPE_IDS, TOKEN_TYPES))
        if old in inputs
    }
    return inputs | moved | {LENGTHS: lengths}, places


def _add_model(
    builder: GraphBuilder,
    contract: Contract,
    weights: Weights,
    declared: Callable[[TensorSpec], TensorSpec],
) -> None:
    inputs = {spec.name: builder.input(declared(spec)) for spec in contract.inputs}
    outputs = model_outputs(contract, inputs, weights)
    for spec in contract.outputs:
        builder.output(outputs[spec.name], declared(spec))
