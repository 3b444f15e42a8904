"""Products and tables in the forms that TensorRT runs well, and stores once."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from txl_export.tensorrt.editor import Editor, array_of, inputs_of, made_by

OPSET = 21  # DequantizeLinear gives fp16 from 19 on
_MULTIPLE = 16  # at other sizes, TensorRT may dequantize a whole matrix before each product
_LARGEST_INLINE = 2**29  # a changed tensor travels in the graph, which protobuf limits to 2 GiB


def share_tables(edit: Editor) -> None:
    """Lets a float table's lookup and its logits read one copy of it.

    TensorRT makes a second copy to pad an odd table, and to join products of the same rows into
    one. So the table is padded here, and each product gets rows of its own, through a Max that
    changes no value.
    """
    with_bias = [node for node in edit.graph if node.op_type == "Gemm" and len(node.inputs) == 3]
    for index, node in enumerate(with_bias):
        rows, table, bias = inputs_of(node.outputs[0])
        stored = array_of(table)
        floor = (2.0**15 if stored.dtype == np.float16 else 2.0**100) * ((index + 1) / 128 - 2)
        if len(stored) % 2 and stored.itemsize == 2 and stored.nbytes < _LARGEST_INLINE:
            even = edit.constant(np.concatenate([stored, stored[:1]]))
            table.replace_all_uses_with(even)
            table = even
        rows = edit.op("Max", rows, np.array([floor], stored.dtype))
        logits = edit.op("Slice", edit.op("Gemm", rows, table, transB=1), [0], [len(stored)], [1])
        logits = edit.op("Add", edit.cast(logits, "float32"), edit.cast(bias, "float32"))
        edit.replace(node.outputs[0], logits)


def use_logsumexp(edit: Editor) -> None:
    """TensorRT computes LogSoftmax as log(softmax), which is -inf below about -90 nats."""
    for node in list(edit.graph):
        if node.op_type == "LogSoftmax":
            (logits,) = inputs_of(node.outputs[0])
            shifted = edit.op("Sub", logits, edit.op("ReduceMax", logits, [-1]))
            total = edit.op("ReduceSum", edit.op("Exp", shifted), [-1])
            edit.replace(node.outputs[0], edit.op("Sub", shifted, edit.op("Log", total)))


def narrow_products(edit: Editor) -> None:
    """A quantized graph's products in fp16, as in an fp16 bundle. All else stays in fp32."""
    edit.model.opset_imports[""], edit.model.ir_version = OPSET, 10
    for node in list(edit.graph):
        if node.op_type == "DequantizeLinear":
            _narrow_users(edit, node)
    edit.tidy()
    for node in list(edit.graph):
        if node.op_type == "MatMul" and _in_attention(edit, node):
            operands = (edit.cast(x, "float16") for x in inputs_of(node.outputs[0]))
            edit.replace(node.outputs[0], edit.cast(edit.op("MatMul", *operands), "float32"))


def _in_attention(edit: Editor, product: ir.Node) -> bool:
    """Of the products that are left, these have no matrix of weights, or the position table."""
    right = inputs_of(product.outputs[0])[1]
    while made_by(right, "Transpose"):
        right = inputs_of(right)[0]
    if right.is_initializer():
        return str(right.name).endswith("/positions")
    return not made_by(right, "DequantizeLinear")


def _narrow_users(edit: Editor, node: ir.Node) -> None:
    products = [user for user in node.outputs[0].consumers() if user.op_type != "Gather"]
    if not products:  # TensorRT dequantizes only the rows that a lookup reads
        return
    integers, scales = map(array_of, inputs_of(node.outputs[0]))
    block = node.attributes.get_int("block_size", 0)
    is_table = not block and node.attributes.get_int("axis") == 0
    integers = integers.T if is_table else integers
    inputs, outputs = integers.shape
    more_inputs, more_outputs = -inputs % _MULTIPLE, -outputs % _MULTIPLE
    if more_inputs or more_outputs or is_table:
        padded = np.zeros((inputs + more_inputs, outputs + more_outputs), integers.dtype)
        padded[:inputs, :outputs] = integers
        stored = edit.constant(padded)
    else:
        stored = inputs_of(node.outputs[0])[0]
    scales = np.pad(scales, [(0, 0)] * (scales.ndim - 1) + [(0, more_outputs)], constant_values=1)
    # TensorRT refuses a scale of 0, to which a row of zeros' would round.
    scales = np.maximum(scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal)
    layout = {"axis": 0, "block_size": block} if block else {"axis": 1}
    matrix = edit.op("DequantizeLinear", stored, scales, **layout)

    for product in products:
        rows = edit.cast(inputs_of(product.outputs[0])[0], "float16")
        rows = edit.op("Pad", rows, [0, 0, 0, more_inputs]) if more_inputs else rows
        found = edit.op("MatMul", rows, matrix)
        found = edit.op("Slice", found, [0], [outputs], [1]) if more_outputs else found
        edit.replace(product.outputs[0], edit.cast(found, "float32"))
