"""Writes a bundle's graphs: model.onnx, and the same function in parts for ONNX Runtime.

The fused backend's file is packed from the same stored weights.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from txl_export.bundle import files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, Contract, TensorSpec
from txl_export.export import deployment, ends, folding
from txl_export.export.addresses import address
from txl_export.export.builder import GraphBuilder
from txl_export.export.fused import write_fused
from txl_export.export.lowering import CpuBuilder, CudaBuilder, PortableBuilder
from txl_export.export.weights import Weight, WeightFile
from txl_export.model.reference import TransformerXL

_OPSET = 18
_INT4_OPSET = 21  # the first with 4-bit types


@dataclass(frozen=True)
class _Stored:
    shared: dict[str, Weight]
    layers: list[dict[str, Weight]]


def write_graphs(model: TransformerXL, contract: Contract, folder: Path) -> None:
    stored = _store(model, contract, folder / files.WEIGHTS)
    write_fused(contract, stored.shared, stored.layers, folder)
    opset = _INT4_OPSET if contract.precision == "int4" else _OPSET

    def save(builder: GraphBuilder, name: str) -> None:
        (folder / name).write_bytes(ir.to_proto(builder.model()).SerializeToString())

    whole = PortableBuilder(opset)
    _add_model(whole, contract, stored, any_capacity=False)
    save(whole, files.MODEL)

    body = CpuBuilder(opset)
    _add_model(body, replace(contract, output="hidden"), stored, any_capacity=True)
    save(body, files.BODY)

    if contract.precision in ("fp32", "fp16"):  # ONNX Runtime's GPU providers take only these
        gpu_body = CudaBuilder(opset)
        _add_model(gpu_body, replace(contract, output="hidden"), stored, any_capacity=False)
        save(gpu_body, files.GPU_BODY)

    config = contract.config
    for i in range(len(config.clusters) if contract.output == "log_probs" else 0):
        cluster = CpuBuilder(opset)
        rows = cluster.input(TensorSpec("hidden", "float32", ("rows", config.d_model)))
        spec = TensorSpec("log_probs", "float32", ("rows", ends.cluster_width(config, i)))
        cluster.output(ends.cluster(i, rows, cluster.weights(stored.shared)), spec)
        save(cluster, files.cluster(i))


def _store(model: TransformerXL, contract: Contract, path: Path) -> _Stored:
    vocabulary = folding.fold_embedding(model) if contract.input == "tokens" else {}
    if contract.output == "log_probs":
        vocabulary |= folding.fold_head(model)
    with path.open("wb") as file:
        weights = WeightFile(file, contract)
        shared = weights.add(folding.fold_lengths(contract)) | weights.add_tied(vocabulary)
        shared |= weights.add(folding.fold_ends(model))
        layers = [
            weights.add(folding.fold_layer(model, i, contract), files.layer_scope(i))
            for i in range(contract.config.n_layers)
        ]
    return _Stored(shared, layers)


def _add_model(
    builder: GraphBuilder, contract: Contract, stored: _Stored, any_capacity: bool
) -> None:
    def declared(spec: TensorSpec) -> TensorSpec:
        if any_capacity and spec.name.removeprefix(NEW) in contract.memory_names:
            return spec.with_any_slots()
        return spec

    inputs = {spec.name: builder.input(declared(spec)) for spec in contract.inputs}
    config, shared = contract.config, builder.weights(stored.shared)
    outputs = {NEW + SEEN: inputs[SEEN] + inputs[LENGTHS]}
    at = address(contract, inputs, shared)
    x = ends.first_values(config, inputs[contract.input], at, shared)
    for index, weights in enumerate(stored.layers):
        builder.scope, names = files.layer_scope(index), contract.memory_names_of(index)
        memory = [inputs[name] for name in names]
        x, memory = deployment.layer(config, x, memory, at, builder.weights(weights))
        outputs |= {NEW + name: ring for name, ring in zip(names, memory, strict=True)}
    builder.scope = "head/"
    x = ends.last_values(config, x, shared)
    if contract.output == "log_probs":
        outputs["log_probs"] = ends.distribution(config, x, at, shared)
    else:
        outputs["hidden"] = x.reshape(at.batch, at.length, contract.hidden_width)
    for spec in contract.outputs:
        builder.output(outputs[spec.name], declared(spec))
