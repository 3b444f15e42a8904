"""Replaces each layer's attention and memory update with one `txl::RelativeAttention` node."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from txl_export.bundle import Contract, files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.bundle.operator import NAME, NAMESPACE, OUTPUTS, VERSION, Geometry
from txl_export.export.operator import portable_function
from txl_export.tensorrt.editor import Editor, array_of


@dataclass(frozen=True)
class Fusion:
    sm: int
    aot: bool = False
    portable: bool = True  # whether the node has a body in standard operators
    in_place: bool = True  # whether a ring's output has to be bound to its input


def fuse_attention(
    edit: Editor, contract: Contract, geometry: Geometry, slots: ir.Value, fusion: Fusion
) -> list[ir.Value]:
    """For a kv bundle's model.onnx. The operator's type may be narrower than the graph's.

    It returns the new rings.
    """
    attributes, values, new_rings = _attributes(geometry, fusion), edit.values, []

    def narrowed(value: ir.Value) -> ir.Value:
        return (
            value if geometry.dtype == contract.memory_dtype else edit.cast(value, geometry.dtype)
        )

    for layer in range(contract.config.n_layers):
        scope, rings = files.layer_scope(layer), contract.memory_names_of(layer)
        # A row for each distance, which the kernel can load as whole vectors, and the biases apart.
        table = array_of(values[f"{scope}positions"])[:, :, : geometry.clamp + 1].transpose(0, 2, 1)
        table = table if geometry.dtype == contract.memory_dtype else table.astype(geometry.dtype)
        inputs = [
            *(narrowed(values[f"{scope}attention/{name}"]) for name in ("query", "key", "value")),
            *(values[name] for name in rings),
            edit.constant(table[..., : geometry.d_head]),
            edit.constant(table[..., geometry.d_head]),
            values[LENGTHS],
            values[SEEN],
            slots,
        ]
        node = ir.node(
            NAME, inputs, attributes, domain=NAMESPACE, num_outputs=len(OUTPUTS), name=scope + NAME
        )
        edit.graph.append(node)
        attended, *written = node.outputs
        if geometry.dtype != contract.memory_dtype:
            attended = edit.cast(attended, contract.memory_dtype)
        edit.replace(values[f"{scope}attention/attended"], attended)
        for name, ring in zip(rings, written, strict=True):
            edit.replace(values[NEW + name], ring)
        new_rings += written
    edit.model.opset_imports[NAMESPACE] = 1
    if fusion.portable:
        function = portable_function(geometry, edit.model.opset_imports[""], list(attributes))
        edit.model.functions[function.identifier()] = function
    return new_rings


def _attributes(geometry: Geometry, fusion: Fusion) -> dict[str, Any]:
    # Without `plugin_namespace`, TensorRT's parser takes the portable body and says nothing.
    common = {**geometry.to_dict(), "sm": fusion.sm, "plugin_namespace": NAMESPACE}
    if fusion.aot:  # `tensorrt.plugin` registers every plugin as version 1
        return common | {"plugin_version": "1", "aot": 1}
    from txl_export.backends.cuda.kernels.compiler import compile_program

    program = ir.tensor(np.frombuffer(compile_program(geometry, fusion.sm).pack(), np.int8))
    return common | {
        "plugin_version": VERSION,
        "program": program,
        "in_place": int(fusion.in_place),
    }
