"""Checks and times one layer's attention on a GPU. It needs only torch, Triton and NumPy.

python -m benchmarks.kernel_speed
"""

import functools
import itertools
import sys
from collections.abc import Callable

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
from txl_export.backends.cuda.kernels.jit import relative_attention
from txl_export.bundle.operator import Geometry
from txl_export.model.reference.attention import relative_shift

WORKLOADS = ("wt103-base", "wt103-large")
BATCHES = (1, 32)
RIVALS = ("kernel", "eager", "sdpa")


def baselines(geometry: Geometry, x: Operands) -> dict[str, Callable[[], Tensor]]:
    """The same attention in PyTorch, for full rows whose memory is full.

    Keys are put in time order and the mask is made beforehand, so that neither is timed.
    """
    length, seen, device = x["query"].shape[1], int(x["seen"][0]), x["query"].device
    places = torch.arange(seen - geometry.mem_len, seen, device=device) % (geometry.capacity - 1)
    q = x["query"].transpose(1, 2).contiguous()
    k, v = (
        torch.cat([x[f"{n}_ring"][x["slots"][:, 0]][:, :, places], x[n].transpose(1, 2)], 2)
        for n in ("key", "value")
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


def microseconds(attend: Callable[[], Tensor]) -> float:
    """In a CUDA graph, so that no rival pays for Python's launches."""
    from triton.testing import do_bench_cudagraph

    with torch.cuda.stream(torch.cuda.Stream()):
        milliseconds = do_bench_cudagraph(attend, return_mode="median")
    torch.cuda.synchronize()
    return 1000 * milliseconds


def measure(
    geometry: Geometry, batch: int, length: int, multiprocessors: int, device: str = "cuda"
) -> dict[str, tuple[float, float]]:
    """Each rival's time, and its largest error in the last row."""
    operands = random_operands(geometry, length, [length] * batch, [3 * geometry.mem_len] * batch)
    last_row = {k: t if "position" in k or "ring" in k else t[-1:] for k, t in operands.items()}
    expected = expected_outputs(geometry, last_row)[0]
    x = {name: tensor.to(device) for name, tensor in operands.items()}
    rivals = {"kernel": functools.partial(relative_attention, geometry, x, multiprocessors)}
    results = {}
    for name, attend in (rivals | baselines(geometry, x)).items():
        error = float((attend()[-1:].cpu().double() - expected).abs().max())
        results[name] = microseconds(attend), error
    return results


def main() -> int:
    gpu, passed = torch.cuda.get_device_properties(0), True
    print(f"One layer's attention in fp16 on {gpu.name}: median microseconds (largest error)\n")
    print("| Workload | Batch | Length |", " | ".join(RIVALS), "| sdpa / kernel |")
    print("|---" * 7 + "|")
    for workload, batch in itertools.product(WORKLOADS, BATCHES):
        config = preset(workload)
        for length in (config.segment_len, 1):
            results = measure(geometry_of(config, "fp16"), batch, length, gpu.multi_processor_count)
            cells = ["{:.1f} ({:.0e})".format(*results[name]) for name in RIVALS]
            (kernel_time, error), (sdpa_time, _) = results["kernel"], results["sdpa"]
            right = error <= TOLERANCES["float16"]
            passed &= right
            cells.append(f"{sdpa_time / kernel_time:.2f}" if right else "WRONG RESULT")
            print(f"| {workload} | {batch} | {length} |", " | ".join(cells), "|", flush=True)
    return int(not passed)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device; run this on a machine with an NVIDIA GPU")
    sys.exit(main())
