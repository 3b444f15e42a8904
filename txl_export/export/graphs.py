"""Writes a bundle's graphs: model.onnx, and the same function in parts for ONNX Runtime."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from txl_export.bundle import files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, Contract, TensorSpec
from txl_export.export import folding
from txl_export.export.builder import GraphBuilder, Operand
from txl_export.export.deployment import OPSET
from txl_export.export.lowering import CpuBuilder, PortableBuilder
from txl_export.export.tracing import trace
from txl_export.export.weights import Weight, WeightFile
from txl_export.reference import TransformerXL

_INT4_OPSET = 21  # the first with 4-bit types


@dataclass(frozen=True)
class _Stored:
    shared: dict[str, Weight]
    layers: list[dict[str, Weight]]


def write_graphs(model: TransformerXL, contract: Contract, folder: Path) -> None:
    stored = _store(model, contract, folder / files.WEIGHTS)
    template = trace(
        contract, {k: (w.dtype, w.shape) for k, w in (stored.shared | stored.layers[0]).items()}
    )
    opset = _INT4_OPSET if contract.precision == "int4" else OPSET

    def save(builder: GraphBuilder, name: str) -> None:
        (folder / name).write_bytes(ir.to_proto(builder.model()).SerializeToString())

    whole = PortableBuilder(template, opset)
    _add_model(whole, contract, stored, any_capacity=False)
    save(whole, files.MODEL)

    body = CpuBuilder(template, opset)
    _add_model(body, replace(contract, output="hidden"), stored, any_capacity=True)
    save(body, files.BODY)

    if contract.precision in ("fp32", "fp16"):  # ONNX Runtime's GPU providers take only these
        gpu_body = PortableBuilder(template, opset)
        _add_model(gpu_body, replace(contract, output="hidden"), stored, any_capacity=False)
        save(gpu_body, files.GPU_BODY)

    config = contract.config
    for i, ids in enumerate(config.clusters if contract.output == "log_probs" else []):
        cluster = CpuBuilder(template, opset)
        rows = cluster.input(TensorSpec("hidden", "float32", ("rows", config.d_model)))
        width = len(ids) + (0 if i else len(config.cutoffs))
        log_probs = cluster.part(f"cluster_{i}", {**stored.shared, "hidden_rows": rows})
        cluster.output(log_probs, TensorSpec("log_probs", "float32", ("rows", width)))
        save(cluster, files.cluster(i))


def _store(model: TransformerXL, contract: Contract, path: Path) -> _Stored:
    vocabulary = folding.fold_embedding(model) if contract.input == "tokens" else {}
    if contract.output == "log_probs":
        vocabulary |= folding.fold_head(model)
    with path.open("wb") as file:
        weights = WeightFile(file, contract)
        shared = weights.add(folding.fold_lengths(contract)) | weights.add_tied(vocabulary)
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
    shared: dict[str, Operand] = {
        **stored.shared,
        "segment": inputs[contract.input],
        "lengths": inputs[LENGTHS],
        "seen": inputs[SEEN],
        # Addresses read the ring's size from this one, whichever layer they serve.
        "any_memory": inputs[contract.memory_names[0]],
    }
    outputs = {NEW + SEEN: builder.part("seen", shared)}
    x = builder.part("embedded", shared)
    for index, weights in enumerate(stored.layers):
        scope, names = files.layer_scope(index), contract.memory_names_of(index)
        memory = {f"memory_{i}": inputs[name] for i, name in enumerate(names)}
        operands = {**shared, **weights, **memory, "out_embedded": x}
        if contract.memory == "kv":
            operands["out_attended"] = _add_attention(builder, contract, operands, scope)
        for i, name in enumerate(names):
            outputs[NEW + name] = builder.part(f"new_memory_{i}", operands, scope)
        x = builder.part("layer_output", operands, scope)
    outputs[contract.output] = builder.part(
        contract.output, {**shared, "out_layer_output": x}, "head/"
    )
    for spec in contract.outputs:
        builder.output(outputs[spec.name], declared(spec))


def _add_attention(
    builder: GraphBuilder, contract: Contract, operands: dict[str, Operand], scope: str
) -> ir.Value:
    def part(name: str) -> ir.Value:
        return builder.part(name, operands, scope)

    if isinstance(builder, CpuBuilder) and contract.memory_dtype == "float32":
        query, keys, values = part("query"), part("new_memory_0"), part("new_memory_1")
        return builder.attend(query, keys, values, part("position_scores"), contract.config.n_heads)
    # The plugin's fusion finds attention's inputs and output by these names.
    for name in ("query", "key", "value", "attended"):
        part(name).name = f"{scope}attention/{name}"
    return part("attended")
