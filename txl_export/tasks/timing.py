"""Times the recurrent loop, with full memories, alternating between backends."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Backend
from txl_export.backends.head import sample_batch
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.progress import Progress, no_progress

TimedTask = Literal["score", "sample"]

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
        """Sums up each round's step times, in seconds."""
        every = 1e3 * np.concatenate(rounds)
        p50, p90, p99 = np.percentile(every, (50, 90, 99)).tolist()
        spread = 1e3 * float(np.ptp([np.median(times) for times in rounds])) / p50
        device = 1e3 * float(np.median(on_device)) if on_device else None
        return cls(p50, p90, p99, float(every.mean()), spread, len(every), device)


# Runs one step, and returns how long its device computed if the device can tell.
TimedStep = Callable[[], float | None]


def time_steps(
    loops: Sequence[TimedStep], steps: int | Sequence[int], progress: Progress = no_progress
) -> list[Timing]:
    """Rounds alternate between the loops, so that a change in the machine's speed hits them all.

    `steps` is for every loop, or one count for each.
    """
    counts = steps if isinstance(steps, Sequence) else [steps] * len(loops)
    for count in counts:
        limits.check_range("the number of steps", count, 1, MAX_STEPS)
    for step in loops:
        deadline = time.perf_counter() + _WARM_UP_SECONDS
        for _ in range(_WARM_UP_STEPS):
            step()
            if time.perf_counter() > deadline:
                break
    rounds: list[list[list[float]]] = [[] for _ in loops]
    on_device: list[list[float]] = [[] for _ in loops]
    n_rounds = min([ROUNDS, *counts])
    for done in range(n_rounds):
        for step, count, times, device_times in zip(loops, counts, rounds, on_device, strict=True):
            step()  # the last loop's threads may still be spinning, and the caches are its
            times.append([])
            for _ in range(done, count, n_rounds):
                start = time.perf_counter()
                device_seconds = step()
                times[-1].append(time.perf_counter() - start)
                if device_seconds is not None:
                    device_times.append(device_seconds)
        progress(done + 1, n_rounds)
    return [Timing.of(*measured) for measured in zip(rounds, on_device, strict=True)]


def time_backends(backends: Sequence[Backend], *, steps: int, **work: Any) -> list[Timing]:
    """Times each backend on the same `work`, which is as for `recurrent_loop`."""
    return time_steps([recurrent_loop(backend, **work) for backend in backends], steps)


def check_task(contract: Contract, task: TimedTask) -> None:
    limits.check_choice("the task", task, get_args(TimedTask))
    if task == "sample" and contract.output != "log_probs":
        raise InputError("this bundle has no vocabulary head, so nothing to sample; drop --task")


def recurrent_loop(
    backend: Backend, batch: int, segment_len: int, task: TimedTask = "score"
) -> TimedStep:
    """Every backend gets the same ids, and returns losses or a sampled token to the host.

    A model with no vocabulary head returns its outputs.
    """
    contract, pool, random = backend.contract, backend.pool, np.random.default_rng(0)
    check_task(contract, task)
    shape = (contract.check_batch(batch), contract.check_segment_len(segment_len))
    mem_len, predicts = contract.config.mem_len, contract.output == "log_probs"
    # What a memory holds doesn't change the work, so it is noise.
    noise = np.random.default_rng(0).standard_normal(contract.memory_shape(mem_len), np.float32)
    slots = [pool.take(Memory(mem_len, [noise] * len(contract.memory_names))) for _ in range(batch)]
    lengths, uniforms = np.full(batch, segment_len, np.int64), Uniforms(0)
    segments = cycle([random_inputs(contract, shape, random) for _ in range(16)])
    vocab_size = contract.config.vocab_size
    targets = cycle([zipf_ids(random, vocab_size, shape) for _ in range(16 * predicts)])

    def step() -> float | None:
        if not predicts:
            pool.step(slots, next(segments), lengths).hidden()
        elif task == "score":
            pool.step(slots, next(segments), lengths, next(targets)).nll()
        else:
            distributions = pool.step(slots, next(segments), lengths).next_tokens(range(batch))
            sample_batch(distributions, [Rule()] * batch, [uniforms] * batch)
        return pool.device_seconds

    return step


def zipf_ids(random: np.random.Generator, vocab_size: int, shape: tuple[int, ...]) -> Ints:
    """Gives each id a chance of about 1 / rank, as words have, so clusters are used as in text."""
    ranks = np.exp(random.uniform(np.log(0.5), np.log(vocab_size + 0.5), shape))
    return np.clip(np.rint(ranks) - 1, 0, vocab_size - 1).astype(np.int64)


def random_inputs(
    contract: Contract, shape: tuple[int, ...], random: np.random.Generator | None = None
) -> NDArray[Any]:
    random = random or np.random.default_rng(0)
    if contract.input == "tokens":
        return zipf_ids(random, contract.config.vocab_size, shape)
    return random.standard_normal((*shape, contract.input_width), np.float32)
