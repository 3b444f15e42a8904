"""The ONNX graphs that the builder parses, both cut from the bundle's model.onnx.

Their weights stay in the bundle's weights.bin, but for those that have to change.
"""

from __future__ import annotations

import onnx_ir as ir

from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle.contract import NEW
from txl_export.bundle.operator import Geometry
from txl_export.tensorrt import products
from txl_export.tensorrt.editor import Editor, declare, inputs_of, made_by
from txl_export.tensorrt.fusion import Fusion, fuse_attention
from txl_export.tensorrt.manifest import SLOTS, BodyManifest, engine_io
from txl_export.tensorrt.read_only import attend_without_writing


def engine_graph(bundle: Bundle, fusion: Fusion | None = None) -> bytes:
    """The whole model, with losses. With `fusion`, attention is the plugin's."""
    contract, edit = bundle.contract, Editor(ir.load(bundle.path(files.MODEL)))
    if fusion is not None:
        each_row = edit.op("Unsqueeze", edit.op("Range", 0, edit.size(0), 1), [1])
        fuse_attention(edit, contract, Geometry.of(contract), each_row, fusion)
    if contract.output == "log_probs":
        products.share_tables(edit)
        products.use_logsumexp(edit)
        inputs, outputs = engine_io(contract)
        targets = edit.op("Unsqueeze", edit.input(inputs[-1]), [2])
        picked = edit.op("GatherElements", edit.graph.outputs[0], targets, axis=2)
        losses = edit.op("Neg", edit.op("Squeeze", picked, [2]))
        edit.graph.outputs.append(declare(losses, outputs[-1]))
    return _finished(edit, contract)


def body_graph(bundle: Bundle, body: BodyManifest, fusion: Fusion | None = None) -> bytes:
    """From ids to hidden states, over the backend's rings and its one copy of the tables."""
    contract, edit = bundle.contract, Editor(ir.load(bundle.path(files.MODEL)))
    declared = {spec.name: spec for spec in body.inputs}
    hidden = _hidden_states(edit, contract)
    if fusion is not None:
        geometry = Geometry.of(body.ring_contract(contract))
        written = fuse_attention(edit, contract, geometry, edit.input(declared[SLOTS]), fusion)
    else:
        written = [_new_states(edit, contract, body.outputs[1].dtype)]
        if contract.memory == "kv":
            attend_without_writing(edit, contract, body.ring_contract(contract).capacity)
    edit.set_outputs(zip([hidden, *written], body.outputs, strict=True))
    for name in contract.memory_names:
        declare(edit.values[name], declared[name])
    edit.tidy()
    for name in sorted(declared.keys() & body.tensors.keys()):
        _look_up_in(edit, edit.values[name], edit.input(declared[name]))
    return _finished(edit, contract)


def _finished(edit: Editor, contract: Contract) -> bytes:
    edit.tidy()
    if contract.precision in ("int8", "int4"):
        products.narrow_products(edit)
        edit.tidy()
    return ir.to_proto(edit.model).SerializeToString()


def _hidden_states(edit: Editor, contract: Contract) -> ir.Value:
    if contract.output == "hidden":
        return edit.graph.outputs[0]
    in_head = (node for node in edit.graph if str(node.name).startswith("head/"))
    first = next(node for node in in_head if node.op_type in ("Gemm", "MatMul"))
    rows = inputs_of(first.outputs[0])[0]
    rows = (
        inputs_of(rows)[0] if contract.memory_dtype != "float32" and made_by(rows, "Cast") else rows
    )
    segment = edit.op("Shape", edit.graph.inputs[0], end=2)
    return edit.op("Reshape", rows, edit.op("Concat", segment, [contract.hidden_width], axis=0))


def _new_states(edit: Editor, contract: Contract, dtype: str) -> ir.Value:
    """What each ring would have been given, [memories, batch, length, width]."""
    states = (inputs_of(edit.values[NEW + name])[2] for name in contract.memory_names)
    width = contract.config.d_attention if contract.memory == "kv" else contract.config.d_model
    stacked = (edit.op("Unsqueeze", edit.op("Reshape", x, [0, 0, width]), [0]) for x in states)
    return edit.cast(edit.op("Concat", *stacked, axis=0), dtype)


def _look_up_in(edit: Editor, stored: ir.Value, table: ir.Value) -> None:
    """A quantized table's rows are scaled after the lookup, so that only they are dequantized."""
    edit.graph.initializers.pop(str(stored.name))
    (reader,) = stored.consumers()
    if reader.op_type == "Gather":
        stored.replace_all_uses_with(table)
        return
    (lookup,) = reader.outputs[0].consumers()
    ids, scales = inputs_of(lookup.outputs[0])[1], inputs_of(reader.outputs[0])[1]
    rows = edit.cast(edit.op("Gather", table, ids), "float32")
    scale = edit.op("Unsqueeze", edit.op("Gather", scales, ids), [-1])
    edit.replace(lookup.outputs[0], edit.op("Mul", rows, scale))
