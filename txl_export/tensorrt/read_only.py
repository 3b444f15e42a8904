"""TensorRT's own attention over rings that it only reads.

model.onnx writes the segment into each ring and then attends, for which TensorRT copies the ring
twice. Here each of attention's two products is taken against the old ring and against the segment,
and the scores are put together instead. The backend writes the segment afterwards, in place.
"""

import onnx_ir as ir

from txl_export.bundle import Contract
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.tensorrt.editor import Editor, inputs_of


def attend_without_writing(edit: Editor, contract: Contract, capacity: int) -> None:
    """For a kv bundle's model.onnx."""
    op, values, ring = edit.op, edit.values, capacity - 1
    length, cursor = edit.size(1), op("Mod", values[SEEN], ring)
    last = op("Sub", length, 1)
    slot, t = op("Range", 0, capacity, 1), op("Range", 0, length, 1)
    token = op("Mod", op("Sub", op("Add", slot, ring), cursor), ring)  # [batch, slots]

    def per_key(value: ir.Value) -> ir.Value:
        return op("Unsqueeze", value, [1, 2])

    is_new = per_key(op("And", op("Less", token, values[LENGTHS]), op("Less", slot, ring)))
    is_token = per_key(op("Less", t, values[LENGTHS]))
    queries = op("Concat", [1, contract.config.n_heads], op("Unsqueeze", length, [0]), [1], axis=0)
    token_of_slot = op("Expand", per_key(op("Min", token, last)), queries)
    slot_of_token = op("Expand", per_key(op("Mod", op("Add", cursor, t), ring)), queries)
    zero = edit.cast(edit.constant(0), contract.memory_dtype)

    for layer in range(contract.config.n_layers):
        keys, values_ = (values[NEW + name] for name in contract.memory_names_of(layer))
        (key_ring, _, key), (value_ring, _, value) = inputs_of(keys), inputs_of(values_)

        scores = _product_with(keys)
        query = inputs_of(scores)[0]
        # Keys times queries, because TensorRT would copy the ring to transpose it.
        old = op("MatMul", key_ring, op("Transpose", query, perm=[0, 1, 3, 2]))
        old = op("Transpose", old, perm=[0, 1, 3, 2])
        new = op("MatMul", query, op("Transpose", key, perm=[0, 2, 3, 1]))
        edit.replace(
            scores, op("Where", is_new, op("GatherElements", new, token_of_slot, axis=3), old)
        )

        attended = _product_with(values_)
        weights = inputs_of(attended)[0]
        of_new = op("Where", is_token, op("GatherElements", weights, slot_of_token, axis=3), zero)
        old = op("MatMul", op("Where", is_new, zero, weights), value_ring)
        new = op("MatMul", of_new, op("Transpose", value, perm=[0, 2, 1, 3]))
        edit.replace(attended, op("Add", old, new))


def _product_with(ring: ir.Value) -> ir.Value:
    (reader,) = ring.consumers()
    return reader.outputs[0] if reader.op_type == "MatMul" else _product_with(reader.outputs[0])
