"""Replaces each layer's attention and memory update with one `txl::RelativeAttention` node."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

from txl_export.bundle import Contract, files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.kernels.cuda.compiler import compile_program
from txl_export.kernels.geometry import NAME, NAMESPACE, OUTPUTS, VERSION, Geometry
from txl_export.kernels.portable import portable_function


def fuse_attention(model: ir.Model, contract: Contract, sm: int, *, aot: bool = False) -> None:
    """Rewrite a kv bundle's model.onnx in place. Its inputs and outputs stay as they are."""
    graph, geometry = model.graph, Geometry.of(contract)
    # Without `plugin_namespace`, TensorRT's parser takes the portable body and says nothing.
    attributes: dict[str, Any] = {
        **geometry.to_dict(),
        "sm": sm,
        "plugin_namespace": NAMESPACE,
        "plugin_version": VERSION,
    }
    if aot:
        attributes |= {"aot": 1, "plugin_version": "1"}  # the only one that `tensorrt.plugin` gives
    else:
        attributes["program"] = ir.tensor(
            np.frombuffer(compile_program(geometry, sm).pack(), np.int8)
        )
    slots = _each_row(graph)
    values = ir.convenience.create_value_mapping(graph)
    for layer in range(contract.config.n_layers):
        scope, rings = files.layer_scope(layer), contract.memory_names_of(layer)
        inputs = [
            *(values[f"{scope}attention/{name}"] for name in ("query", "key", "value")),
            *(values[name] for name in rings),
            *_by_distance(graph, values[f"{scope}positions"], geometry),
            values[LENGTHS],
            values[SEEN],
            slots,
        ]
        node = ir.node(
            NAME, inputs, attributes, domain=NAMESPACE, num_outputs=len(OUTPUTS), name=scope + NAME
        )
        graph.append(node)
        replaced = [values[f"{scope}attention/attended"], *(values[NEW + name] for name in rings)]
        ir.convenience.replace_all_uses_with(replaced, node.outputs, replace_graph_outputs=True)
        for old, new in zip(replaced, node.outputs, strict=True):
            name, old.name = old.name, f"{old.name}_unfused"
            new.name, new.type, new.shape = name, old.type, old.shape
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)
    function = portable_function(geometry, model.opset_imports[""], list(attributes))
    model.functions[function.identifier()] = function
    model.opset_imports[NAMESPACE] = 1


def _each_row(graph: ir.Graph) -> ir.Value:
    """Row b is in slot b."""
    zero, one, axes = (
        ir.val(f"rows/{i}", const_value=ir.tensor(np.array(v, np.int64)))
        for i, v in enumerate((0, 1, [1]))
    )
    for value in (zero, one, axes):
        graph.register_initializer(value)
    tape = ir.tape.Tape(graph)
    batch = tape.op("Gather", [tape.op("Shape", [graph.inputs[0]]), zero])
    return tape.op("Unsqueeze", [tape.op("Range", [zero, batch, one]), axes])


def _by_distance(graph: ir.Graph, table: ir.Value, geometry: Geometry) -> list[ir.Value]:
    """A row for each distance, which the kernel can load as whole vectors, and the biases apart."""
    assert table.const_value is not None
    rows = table.const_value.numpy()[:, :, : geometry.clamp + 1].transpose(0, 2, 1)
    parts = {"rows": rows[..., : geometry.d_head], "bias": rows[..., geometry.d_head]}
    initializers = []
    for suffix, array in parts.items():
        tensor = ir.Tensor(np.ascontiguousarray(array), name=f"{table.name}_{suffix}")
        initializers.append(ir.Value(name=tensor.name, const_value=tensor))
        graph.register_initializer(initializers[-1])
    return initializers
