"""Checks and times one layer's attention on a GPU. It needs only torch, Triton and NumPy.

python -m benchmarks.kernel_speed
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.kernel_cases import (
    TOLERANCES,
    Operands,
    expected_outputs,
    geometry_of,
    random_operands,
)
from benchmarks.kernel_resources import preset
from txl_export.plugin.geometry import Geometry
from txl_export.plugin.jit import relative_attention
from txl_export.reference.attention import relative_shift

WORKLOADS = ("wt103-base", "wt103-large")
BATCHES = (1, 32)


def baselines(geometry: Geometry, x: Operands) -> dict[str, Callable[[], Tensor]]:
    """The same attention in PyTorch, for full rows whose memory is full.

    Keys are put in time order and the mask is made beforehand, so that neither is timed.
    """
    length, seen, device = x["query"].shape[1], int(x["seen"][0]), x["query"].device
    slots = torch.arange(seen - geometry.mem_len, seen, device=device) % (geometry.capacity - 1)
    q = x["query"].transpose(1, 2).contiguous()
    k, v = (
        torch.cat([x[f"{n}_ring"][:, :, slots], x[n].transpose(1, 2)], 2) for n in ("key", "value")
    )
    j = torch.arange(k.shape[2], device=device)
    falling = j.flip(0).clamp(max=geometry.clamp)
    r, bias = x["positions"][:, falling].mT.contiguous(), x["position_bias"][:, None, falling]
    distance = j[-length:, None] - j
    masked = (distance < 0) | (distance > geometry.window)

    def position_bias() -> Tensor:
        return relative_shift(q @ r + bias).masked_fill(masked, -torch.inf)

    def eager() -> Tensor:
        return ((q @ k.mT + position_bias()).softmax(-1) @ v).transpose(1, 2)

    def sdpa() -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, position_bias(), scale=1.0).transpose(1, 2)

    return {"eager": eager, "sdpa": sdpa}


def measure(workload: str, batch: int, length: int) -> dict[str, Any]:
    from triton.testing import do_bench_cudagraph

    geometry = geometry_of(preset(workload), "fp16")
    operands = random_operands(geometry, length, [length] * batch, [3 * geometry.mem_len] * batch)
    x = {name: tensor.cuda() for name, tensor in operands.items()}
    last_row = {k: t if k.startswith("position") else t[-1:] for k, t in operands.items()}
    expected = expected_outputs(geometry, last_row)[0]
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    rivals = {"kernel": functools.partial(relative_attention, geometry, x, multiprocessors)}
    row: dict[str, Any] = {"workload": workload, "batch": batch, "length": length}
    for name, attend in (rivals | baselines(geometry, x)).items():
        row[f"{name}_error"] = float((attend()[-1:].cpu().double() - expected).abs().max())
        # In a CUDA graph, so that no rival pays for Python's launches.
        with torch.cuda.stream(torch.cuda.Stream()):
            row[f"{name}_us"] = 1000 * do_bench_cudagraph(attend, return_mode="median")
        torch.cuda.synchronize()
    row["over_sdpa"] = row["sdpa_us"] / row["kernel_us"]
    row["passed"] = row["kernel_error"] <= TOLERANCES["float16"]
    return row


def measure_all() -> list[dict[str, Any]]:
    return [
        measure(workload, batch, length)
        for workload in WORKLOADS
        for batch in BATCHES
        for length in (preset(workload).segment_len, 1)
    ]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device; run this on a machine with an NVIDIA GPU")
    print(json.dumps(measure_all(), indent=2))
