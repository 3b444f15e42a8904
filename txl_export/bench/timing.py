"""Times the recurrent loop, with full memories, taking turns between backends."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Backend, State
from txl_export.bundle import Contract, Memory
from txl_export.errors import InputError
from txl_export.progress import Progress, no_progress
from txl_export.streams.sampling import Sampler

Task = Literal["score", "sample"]

ROUNDS = 5
_WARM_UP_STEPS, _WARM_UP_SECONDS = 12, 1.5  # whichever ends first
_UNSTABLE = 0.15
MAX_STEPS = 10_000_000


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    spread: float  # the range of the rounds' medians, as a share of p50
    steps: int
    device_p50_ms: float | None = None  # by the device's own clock, without transfers

    @property
    def unstable(self) -> bool:
        return self.spread > _UNSTABLE

    @classmethod
    def of(cls, rounds: Sequence[Sequence[float]], on_device: Sequence[float] = ()) -> "Timing":
        """From each round's step times, in seconds."""
        every = 1e3 * np.concatenate(rounds)
        p50, p90, p99 = np.percentile(every, (50, 90, 99)).tolist()
        spread = 1e3 * float(np.ptp([np.median(times) for times in rounds])) / p50
        device = 1e3 * float(np.median(on_device)) if on_device else None
        return cls(p50, p90, p99, float(every.mean()), spread, len(every), device)


# Runs one step, and returns how long its device computed if the device can tell.
Step = Callable[[], float | None]


def time_steps(loops: Sequence[Step], steps: int, progress: Progress = no_progress) -> list[Timing]:
    """Rounds alternate between the loops, so that a change in the machine's speed hits them all."""
    limits.check_range("the number of steps", steps, 1, MAX_STEPS)
    for step in loops:
        deadline = time.perf_counter() + _WARM_UP_SECONDS
        for _ in range(_WARM_UP_STEPS):
            step()
            if time.perf_counter() > deadline:
                break
    rounds: list[list[list[float]]] = [[] for _ in loops]
    on_device: list[list[float]] = [[] for _ in loops]
    shares = np.array_split(np.arange(steps), min(ROUNDS, steps))
    for done, share in enumerate(shares, start=1):
        for step, times, device_times in zip(loops, rounds, on_device, strict=True):
            step()  # the last loop's threads may still be spinning, and the caches are its
            times.append([])
            for _ in share:
                start = time.perf_counter()
                device_seconds = step()
                times[-1].append(time.perf_counter() - start)
                if device_seconds is not None:
                    device_times.append(device_seconds)
        progress(done, len(shares))
    return [Timing.of(*measured) for measured in zip(rounds, on_device, strict=True)]


def time_backends(
    backends: Sequence[Backend],
    *,
    batch: int,
    segment_len: int,
    steps: int,
    task: Task = "score",
    progress: Progress = no_progress,
) -> list[Timing]:
    return time_steps(
        [recurrent_loop(b, batch, segment_len, task) for b in backends], steps, progress
    )


def recurrent_loop(backend: Backend, batch: int, segment_len: int, task: Task = "score") -> Step:
    """Every backend gets the same ids, and returns losses or a sampled token to the host."""
    contract, random = backend.contract, np.random.default_rng(0)
    if task == "sample" and contract.output == "hidden":
        raise InputError(
            "this bundle gives hidden states, so there is nothing to sample; use --task score"
        )
    shape = (contract.check_batch(batch), contract.check_segment_len(segment_len))
    state, sampler = full_state(backend, batch), Sampler(seed=0)
    pool = [
        (
            random_inputs(contract, shape, random),
            zipf_ids(random, contract.config.vocab_size, shape),
        )
        for _ in range(16)
    ]
    turns = itertools.cycle(pool)

    def step() -> float | None:
        inputs, targets = next(turns)
        if contract.output == "hidden":
            state.step(inputs).hidden()
        elif task == "score":
            state.step(inputs, targets=targets).nll()
        else:
            prediction = state.step(inputs)
            for row in range(batch):
                sampler.sample(prediction.next_token(row))
        return state.device_seconds

    return step


def full_state(backend: Backend, batch: int) -> State:
    """Streams whose memory is full. What it holds doesn't change the work, so it is noise."""
    contract = backend.contract
    noise = np.random.default_rng(0).standard_normal(
        contract.memory_shape(contract.config.mem_len), np.float32
    )
    return backend.load(
        [Memory(contract.config.mem_len, [noise] * len(contract.memory_names))] * batch
    )


def zipf_ids(
    random: np.random.Generator, vocab_size: int, shape: tuple[int, ...]
) -> NDArray[np.int64]:
    """Ids with a chance of about 1 / rank, as words have, so clusters are used as in real text."""
    ranks = np.exp(random.uniform(np.log(0.5), np.log(vocab_size + 0.5), shape))
    return np.clip(np.rint(ranks) - 1, 0, vocab_size - 1).astype(np.int64)


def random_inputs(
    contract: Contract, shape: tuple[int, ...], random: np.random.Generator | None = None
) -> NDArray[Any]:
    random = random or np.random.default_rng(0)
    if contract.input == "tokens":
        return zipf_ids(random, contract.config.vocab_size, shape)
    return random.standard_normal((*shape, contract.config.d_model), np.float32)
