"""Checks `fused-cuda` against the reference, and times it. It needs only torch, Triton and NumPy.

python -m benchmarks.fused_cuda [--no-timing]
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.kernel_resources import preset
from txl_export.backends import Distribution
from txl_export.backends.cuda.backend import FusedCudaBackend
from txl_export.backends.cuda.compiler import AMPERE
from txl_export.backends.cuda.device import require_gpu
from txl_export.backends.head import sample_batch
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.bundle import Contract
from txl_export.bundle.contract import Precision
from txl_export.bundle.tensorfile import TensorEntry
from txl_export.bundle.weights import Weights
from txl_export.export.weights import stored_tensors
from txl_export.model import ModelConfig
from txl_export.model.reference import TransformerXL
from txl_export.model.reference.model import initialise

WORKLOAD = "wt103-base"
BATCHES = (1, 32)
# Its clusters take several of the head's blocks, and none is a multiple of a tile.
SMALL = ModelConfig(
    vocab_size=20_003,
    cutoffs=(5_001, 9_000),
    div_val=2,
    n_layers=2,
    d_model=128,
    n_heads=2,
    d_head=64,
    d_inner=200,
    segment_len=40,
    mem_len=150,
    clamp_len=60,
    same_length=True,
)
TOLERANCES: dict[Precision, float] = {
    "fp32": 1e-4,
    "fp16": 2e-2,
    "bf16": 2e-1,
    "int8": 2e-2,
    "int4": 2e-2,
}  # nats
RULES = Rule(), Rule(0.7), Rule(1.5), Rule(top_k=1), Rule(0.8, 40, 0.9), Rule(top_p=0.9)
_TIMED_STEPS = 200


def backend_of(model: TransformerXL, precision: Precision) -> FusedCudaBackend:
    """Opens a model without a bundle, which would need onnx, and for bf16 ml_dtypes."""
    contract, entries = replace(Contract.default(model.config), precision=precision), {}
    with tempfile.NamedTemporaryFile() as file:
        for name, tensor in stored_tensors(model, contract):
            dtype = str(tensor.dtype).removeprefix("torch.")
            entries[name] = TensorEntry(
                name, dtype, tuple(tensor.shape), Path(file.name), file.tell()
            )
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return FusedCudaBackend((contract, Weights.named(contract, entries)))


def _round_weights(model: TransformerXL) -> None:
    """Leaves each matrix three values, which int8 and int4 both hold exactly."""
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = 0.1 * (weight.data / 0.1).round().clamp(-1, 1)


def check(config: ModelConfig, precision: Precision, seeds: int = 10) -> tuple[float, int]:
    """Returns the largest error in a loss, and how many samples the host would not have made.

    Two streams swap rows on every step, and each length comes twice, so graphs are replayed.
    """
    torch.manual_seed(0)
    model, error = TransformerXL(config).eval(), 0.0
    initialise(model, std=0.1)
    if precision in ("int8", "int4"):
        _round_weights(model)
    pool, memory = backend_of(model, precision).pool, None
    slots = [pool.take(), pool.take()]
    for step, length in enumerate([config.segment_len] * 5 + [1] * 3):
        ids, targets = torch.randint(config.vocab_size, (2, 2, length))
        with torch.no_grad():
            hidden, memory = model(ids, memory)
            wanted = model.softmax.nll(hidden, targets).numpy()
        rows = [step % 2, 1 - step % 2]
        prediction = pool.step(
            [slots[r] for r in rows], ids.numpy()[rows], np.full(2, length), targets.numpy()[rows]
        )
        error = float(np.max([error, np.abs(prediction.nll() - wanted[rows]).max()]))

    there = prediction.next_token(0)
    here = Distribution.of(there.log_probs(), there.clusters)
    misses = int(not np.allclose(there.top(20)[1], here.top(20)[1], rtol=0, atol=1e-5))
    rules, starts = zip(*itertools.product(RULES, range(seeds)), strict=True)
    tokens = sample_batch([there] * len(rules), rules, list(map(Uniforms, starts)))
    for token, rule, seed in zip(tokens, rules, starts, strict=True):
        # The device sums in float32, so a uniform at the very edge of a token may give the next.
        uniforms = np.array(Uniforms(seed).for_sample(len(here.clusters)))
        misses += token not in [here._sample(rule, uniforms + by) for by in (0, -2e-6, 2e-6)]
    return error, misses


def milliseconds(
    backend: FusedCudaBackend, batch: int, steps: int
) -> dict[str, tuple[float, float]]:
    """Returns each task's median step with a full memory: all of it, and its layers on the GPU."""
    pool, config, uniforms = backend.pool, backend.contract.config, Uniforms(0)
    slots = [pool.take() for _ in range(batch)]
    # Ids fall off as words do, so that most are in the shortlist.
    shape = batch, config.segment_len
    ids = (config.vocab_size ** np.random.default_rng(0).random(shape)).astype(np.int64) - 1
    full, one = np.full(batch, config.segment_len), np.ones(batch, np.int64)

    def generate(rule: Rule) -> Callable[[], object]:
        def step() -> list[int]:
            distributions = pool.step(slots, ids[:, :1], one).next_tokens(range(batch))
            return sample_batch(distributions, [rule] * batch, [uniforms] * batch)

        return step

    tasks = {
        "read a segment": lambda: (pool.step(slots, ids, full), pool.device_seconds),
        "score a segment": lambda: pool.step(slots, ids, full, ids).nll(),
        "sample a token": generate(Rule()),
        "sample with top-p 0.9": generate(Rule(top_p=0.9)),
    }
    results = {}
    for name, task in tasks.items():
        times = []
        for _ in range(config.mem_len // config.segment_len + 2 + steps):
            started = time.perf_counter()
            task()
            times.append((time.perf_counter() - started, pool.device_seconds or 0.0))
        total, body = (
            1000 * statistics.median(column) for column in zip(*times[-steps:], strict=True)
        )
        results[name] = total, body
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-timing", action="store_true", help="as under compute-sanitizer")
    timing, passed = not parser.parse_args().no_timing, True
    for precision, tolerance in TOLERANCES.items():
        if precision == "bf16" and require_gpu().sm < AMPERE:
            continue
        error, misses = check(SMALL, precision, seeds=10 if timing else 2)
        right = error <= tolerance and not misses
        passed &= right
        verdict = "" if right else ": WRONG RESULT"
        print(
            f"{precision}: losses within {error:.0e}, and {misses} samples unlike the host's{verdict}",
            flush=True,
        )
    if timing:
        backend = backend_of(TransformerXL(preset(WORKLOAD)), "fp16")
        print(
            f"\n{WORKLOAD} in fp16 with random weights on {backend.device}: median milliseconds\n"
        )
        print("| Task | Batch | Step | Its body, on the device |\n|---|---|---|---|")
        for batch in BATCHES:
            for name, (total, body) in milliseconds(backend, batch, _TIMED_STEPS).items():
                print(f"| {name} | {batch} | {total:.2f} | {body:.2f} |", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
