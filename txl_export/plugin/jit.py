"""The kernel on torch tensors, through Triton's own launcher. It needs no TensorRT."""

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_export.plugin.compiler import options_of, source_of
from txl_export.plugin.geometry import ALIASES, Geometry
from txl_export.plugin.schedule import constants_of, plan, workspace_bytes


def relative_attention(
    geometry: Geometry, inputs: Mapping[str, Tensor], multiprocessors: int
) -> Tensor:
    """Attend, and write the segment into the rings in place. Inputs must be contiguous."""
    query = inputs["query"]
    batch, length = query.shape[:2]
    attended = torch.empty_like(query)
    operands = {
        **inputs,
        **{output: inputs[source] for output, source in ALIASES.items()},
        "attended": attended,
        "partials": query.new_empty(workspace_bytes(geometry) // 4, dtype=torch.float32),
        "length": length,
    }
    for launch in plan(geometry, batch, length, multiprocessors):
        function = source_of(launch.variant)
        known = {**operands, "splits": launch.splits, **constants_of(geometry, launch.variant)}
        arguments = {name: known[name] for name in function.arg_names}
        function[launch.grid](**arguments, **options_of(geometry, launch.variant))
    return attended
