"""Checks and times one layer's attention on a GPU. It needs only torch, Triton and NumPy.

python -m benchmarks.kernel_speed
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.kernel_cases import TOLERANCES, Case, Operands, expected_outputs, run
from benchmarks.kernel_resources import preset
from txl_export.backends.cuda.attention import Program
from txl_export.backends.cuda.device import Device
from txl_export.bundle import Contract
from txl_export.bundle.operator import AttentionSpec
from txl_export.model.reference.attention import relative_shift

WORKLOADS = ("wt103-base", "wt103-large")
BATCHES = (1, 32)
RIVALS = ("kernel", "eager", "sdpa")


def baselines(spec: AttentionSpec, x: Operands) -> dict[str, Callable[[], Tensor]]:
    """Returns the same attention in PyTorch, for full rows whose memory is full.

    Keys are put in time order and the mask is made beforehand, so that neither is timed.
    """
    length, seen, device = x["query"].shape[1], int(x["seen"][0]), x["query"].device
    places = torch.arange(seen - spec.mem_len, seen, device=device) % (spec.capacity - 1)
    q = x["query"].transpose(1, 2).contiguous()
    k, v = (
        torch.cat([x[f"{n}_ring"][x["slots"][:, 0]][:, :, places], x[n].transpose(1, 2)], 2)
        for n in ("key", "value")
    )
    j = torch.arange(k.shape[2], device=device)
    falling = j.flip(0).clamp(max=x["positions"].shape[1] - 1)
    r, bias = x["positions"][:, falling].mT.contiguous(), x["position_bias"][:, None, falling]
    distance = j[-length:, None] - j
    masked = (distance < 0) | (distance > spec.window)

    def position_bias() -> Tensor:
        return relative_shift(q @ r + bias).masked_fill(masked, -torch.inf)

    def eager() -> Tensor:
        return ((q @ k.mT + position_bias()).softmax(-1) @ v).transpose(1, 2)

    def sdpa() -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, position_bias(), scale=1.0).transpose(1, 2)

    return {"eager": eager, "sdpa": sdpa}


def microseconds(attend: Callable[[], Tensor]) -> float:
    """Times it in a CUDA graph, so that no rival pays for Python's launches."""
    from triton.testing import do_bench_cudagraph

    with torch.cuda.stream(torch.cuda.Stream()):
        milliseconds = do_bench_cudagraph(attend, return_mode="median")
    torch.cuda.synchronize()
    return 1000 * milliseconds


def measure(
    device: Device, case: Case, torch_device: str = "cuda", repeats: int = 50
) -> dict[str, tuple[float, float]]:
    """Returns each rival's microseconds, and its largest error in the last row."""
    operands, program, times = case.operands(), Program.compile(case.spec, device.gpu.sm), []
    for name in ("key_ring", "value_ring"):  # the rivals read a key or two that they then mask
        operands[name] = operands[name].nan_to_num()
    last_row = {k: t if "position" in k or "ring" in k else t[-1:] for k, t in operands.items()}
    expected = expected_outputs(case.spec, last_row)["attended"]

    def timed(*arguments: Any) -> None:
        def repeated() -> None:
            for _ in range(repeats):
                program.enqueue(*arguments)

        program.enqueue(*arguments)
        replay = device.capture(repeated)
        for _ in range(repeats):
            with device.timed():
                replay()
            times.append(1e6 * device.timed_seconds() / repeats)

    def error(attended: Tensor) -> float:
        return float((attended[-1:].cpu().double() - expected).abs().max())

    ours = run(device, program, operands, timed)["attended"]
    rivals = baselines(case.spec, {name: t.to(torch_device) for name, t in operands.items()})
    results = {name: (microseconds(attend), error(attend())) for name, attend in rivals.items()}
    return {"kernel": (statistics.median(times), error(ours)), **results}


def main() -> int:
    device, passed = Device(), True
    print(
        f"One layer's attention in fp16 on {device.gpu.name}: median microseconds (largest error)\n"
    )
    print("| Workload | Batch | Length |", " | ".join(RIVALS), "| sdpa / kernel |")
    print("|---" * 7 + "|")
    for workload, batch in itertools.product(WORKLOADS, BATCHES):
        config = preset(workload)
        spec = AttentionSpec.of(replace(Contract.default(config), precision="fp16"))
        for length in (config.segment_len, 1):
            ages, distances = [3 * config.mem_len] * batch, config.clamp_len + 1
            results = measure(
                device, Case(spec, length, [length] * batch, ages, distances=distances)
            )
            cells = ["{:.1f} ({:.0e})".format(*results[name]) for name in RIVALS]
            (kernel_time, error), (sdpa_time, _) = results["kernel"], results["sdpa"]
            right = error <= TOLERANCES["float16"]
            passed &= right
            cells.append(f"{sdpa_time / kernel_time:.2f}" if right else "WRONG RESULT")
            print(f"| {workload} | {batch} | {length} |", " | ".join(cells), "|", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
