"""The kernel on torch tensors, through Triton's own launcher. It needs no TensorRT."""

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_export.backends.cuda.kernels.compiler import options_of, source_of
from txl_export.backends.cuda.kernels.schedule import Schedule, constants_of
from txl_export.bundle.operator import ALIASES, Geometry


def relative_attention(
    geometry: Geometry, inputs: Mapping[str, Tensor], multiprocessors: int
) -> Tensor:
    """Attend, and write the segment into the rings in place. Inputs must be contiguous."""
    query = inputs["query"]
    batch, length = query.shape[:2]
    attended, schedule = torch.empty_like(query), Schedule.of(geometry)
    operands = {
        **inputs,
        **{output: inputs[source] for output, source in ALIASES.items()},
        "attended": attended,
        "partials": query.new_empty(schedule.workspace_bytes // 4, dtype=torch.float32),
        "length": length,
        "n_slots": len(inputs["key_ring"]),
    }
    for launch in schedule.plan(batch, length, multiprocessors):
        function = source_of(launch.variant)
        known = {**operands, "splits": launch.splits, **constants_of(geometry, launch.variant)}
        arguments = {name: known[name] for name in function.arg_names}
        function[launch.grid](**arguments, **options_of(geometry, launch.variant))
    return attended
