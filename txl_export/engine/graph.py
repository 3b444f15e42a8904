"""The ONNX graph that the builder parses: the bundle's model.onnx, fused or not, with losses."""

import numpy as np
import onnx_ir as ir

from txl_export.bundle import Bundle, files
from txl_export.bundle.contract import BATCH, LENGTH
from txl_export.bundle.engine import NLL, TARGETS
from txl_export.engine.fusion import fuse_attention


def engine_graph(
    bundle: Bundle, plugin_sm: int | None = None, *, aot: bool = False, portable: bool = True
) -> bytes:
    """With `plugin_sm`, attention is the plugin's. Weights stay in the bundle's weights.bin."""
    model = ir.load(bundle.path(files.MODEL))
    if plugin_sm is not None:
        fuse_attention(model, bundle.contract, plugin_sm, aot=aot)
        if not portable:
            model.functions.clear()
    if bundle.contract.output == "log_probs":
        _add_losses(model.graph)
    return ir.to_proto(model).SerializeToString()


def _add_losses(graph: ir.Graph) -> None:
    def add(op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=f"losses/{op_type}")
        node.outputs[0].name = f"losses/{op_type}_output"
        graph.append(node)
        return node.outputs[0]

    targets = ir.val(TARGETS, ir.DataType.INT64, [BATCH, LENGTH])
    last_axis = ir.val("losses/axis", const_value=ir.tensor(np.array([2], np.int64)))
    graph.inputs.append(targets)
    graph.register_initializer(last_axis)
    picked = add("GatherElements", graph.outputs[0], add("Unsqueeze", targets, last_axis), axis=2)
    losses = add("Neg", add("Squeeze", picked, last_axis))
    losses.name, losses.shape = NLL, ir.Shape([BATCH, LENGTH])
    losses.type = ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.append(losses)
