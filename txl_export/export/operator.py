"""`txl::RelativeAttention` in standard operators, for any runtime that lacks the plugin."""

import onnx
import onnx_ir as ir

from txl_export.bundle.operator import INPUTS, NAME, NAMESPACE, OUTPUTS, Geometry

# Arithmetic is in fp32, as the kernel's is. Shapes are [batch, (heads,) length, slots] throughout.
_BODY = """
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    axis_1 = Constant <value = int64[1] {{1}}> ()
    last_axis = Constant <value = int64[1] {{-1}}> ()
    nothing = Constant <value = float {{0}}> ()
    masked = Constant <value = float {{-30000}}> ()
    ring = Constant <value = int64 {{{ring}}}> ()
    capacity = Constant <value = int64 {{{capacity}}}> ()
    memory = Constant <value = int64 {{{mem_len}}}> ()
    at_start = Constant <value = int64 {{{remembered_at_start}}}> ()
    max_distance = Constant <value = int64 {{{window}}}> ()
    max_column = Constant <value = int64 {{{clamp}}}> ()

    # Each token's slot. Padding goes to the slot after the ring, as zeros.
    query_shape = Shape (query)
    length = Gather (query_shape, one)
    t = Range (zero, length, one)
    valid = Less (t, lengths)
    cursor = Mod (seen, ring)
    unwrapped = Add (cursor, t)
    slot = Mod (unwrapped, ring)
    written = Where (valid, slot, ring)
    per_token = Constant <value = int64[2] {{2, 3}}> ()
    valid_4d = Unsqueeze (valid, per_token)
    written_4d = Unsqueeze (written, per_token)
    written_everywhere = Expand (written_4d, query_shape)
    places = Transpose <perm = [0, 2, 1, 3]> (written_everywhere)
    # A row of length 0 may name another's slot, so it is written past the rings and cut off.
    first = Constant <value = int64[1] {{0}}> ()
    n_slots = Shape <end = 1> (key_ring)
    stepping = Greater (lengths, zero)
    homes = Where (stepping, slots, n_slots)
    {write_key}
    {write_value}

    # The distance from each query back to each slot, and whether it may look there.
    key_slot = Range (zero, capacity, one)
    slot_3d = Unsqueeze (slot, last_axis)
    gap = Sub (slot_3d, key_slot)
    distance = Mod (gap, ring)
    so_far = Min (seen, memory)
    remembered = Max (so_far, at_start)
    history = Add (remembered, t)
    furthest = Min (history, max_distance)
    furthest_3d = Unsqueeze (furthest, last_axis)
    in_window = LessOrEqual (distance, furthest_3d)
    in_ring = Less (key_slot, ring)
    visible = And (in_window, in_ring)
    visible_4d = Unsqueeze (visible, axis_1)
    column = Min (distance, max_column)
    column_4d = Unsqueeze (column, axis_1)

    query_32 = Cast <to = 1> (query)
    q = Transpose <perm = [0, 2, 1, 3]> (query_32)
    keys = Cast <to = 1> (key_after)
    keys_t = Transpose <perm = [0, 1, 3, 2]> (keys)
    content = MatMul (q, keys_t)
    table = Cast <to = 1> (positions)
    table_t = Transpose <perm = [0, 2, 1]> (table)
    bias = Cast <to = 1> (position_bias)
    bias_3d = Unsqueeze (bias, axis_1)
    unbiased = MatMul (q, table_t)
    by_distance = Add (unbiased, bias_3d)
    score_shape = Shape (content)
    columns = Expand (column_4d, score_shape)
    by_slot = GatherElements <axis = 3> (by_distance, columns)
    both = Add (content, by_slot)
    scores = Where (visible_4d, both, masked)
    weights = Softmax <axis = -1> (scores)
    values = Cast <to = 1> (value_after)
    mean = MatMul (weights, values)
    by_token = Transpose <perm = [0, 2, 1, 3]> (mean)
    unpadded = Where (valid_4d, by_token, nothing)
    attended = Cast <to = {element_type}> (unpadded)
"""

_WRITE = """
    {name}_32 = Cast <to = 1> ({name})
    {name}_unpadded = Where (valid_4d, {name}_32, nothing)
    {name}_by_head = Transpose <perm = [0, 2, 1, 3]> ({name}_unpadded)
    {name}_rows = Cast <to = {element_type}> ({name}_by_head)
    {name}_before = GatherND ({name}_ring, slots)
    {name}_after = ScatterElements <axis = 2> ({name}_before, places, {name}_rows)
    {name}_longer = Concat <axis = 0> ({name}_ring, {name}_before)
    {name}_written = ScatterND ({name}_longer, homes, {name}_after)
    new_{name}_ring = Slice ({name}_written, first, n_slots, first)
"""


def portable_function(geometry: Geometry, opset: int, attributes: list[str]) -> ir.Function:
    """All layers of a model share one geometry, so the body has it as constants."""
    body = _BODY.format(
        **geometry.to_dict(),
        ring=geometry.capacity - 1,
        remembered_at_start=geometry.mem_len * geometry.zero_start,
        write_key=_WRITE.format(name="key", element_type=geometry.element_type),
        write_value=_WRITE.format(name="value", element_type=geometry.element_type),
    )
    header = f'<domain: "{NAMESPACE}", opset_import: ["": {opset}]>'
    signature = f"{NAME} <{', '.join(attributes)}> ({', '.join(INPUTS)}) => ({', '.join(OUTPUTS)})"
    return ir.serde.deserialize_function(
        onnx.parser.parse_function(f"{header} {signature} {{{body}}}")
    )
