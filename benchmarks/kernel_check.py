"""Compares the kernel on a GPU with its formula in float64. It needs only torch, Triton and NumPy.

python -m benchmarks.kernel_check
"""

import functools
import itertools
import sys

import torch

from benchmarks.kernel_cases import assert_matches_formula, random_case
from txl_export.backends.cuda.kernels.jit import relative_attention

PRECISIONS = ("fp32", "fp16", "bf16")
SEEDS = range(15)  # seed s has head size s % 5, so with precision s % 3 these cover every pair


def check_case(seed: int, precision: str, device: str = "cuda") -> None:
    geometry, operands, multiprocessors = random_case(seed, precision)
    on_device = {name: tensor.to(device) for name, tensor in operands.items()}
    attend = functools.partial(relative_attention, geometry, multiprocessors=multiprocessors)
    assert_matches_formula(geometry, on_device, attend)


def main() -> int:
    misses = 0
    for seed, precision in zip(SEEDS, itertools.cycle(PRECISIONS)):
        try:
            check_case(seed, precision)
        except AssertionError as error:
            misses += 1
            print(f"{precision}, seed {seed}: {' '.join(str(error).split())}", flush=True)
    print(f"{len(SEEDS) - misses} of {len(SEEDS)} cases match, on {torch.cuda.get_device_name()}")
    return int(misses > 0)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device; run this on a machine with an NVIDIA GPU")
    sys.exit(main())
