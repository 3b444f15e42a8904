"""Start-up time and peak memory, which only a new process that holds nothing else can show."""

import time
from dataclasses import dataclass
from typing import Any

from txl_export.errors import UnavailableError
from txl_export.machine import peak_memory_bytes
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.streams import Sampler, load
from txl_export.tasks.timing import random_inputs, recurrent_loop


@dataclass(frozen=True)
class ColdStart:
    ready_ms: float  # from process start until the model is loaded
    first_token_ms: float  # until a token is sampled after a prompt of one segment
    peak_memory_bytes: int | None  # on the host, with the whole batch's memory full


def measure_cold_start(loading: dict[str, Any], batch: int, segment_len: int) -> ColdStart:
    """`loading` holds the arguments of `load`."""
    try:
        return run_in_child(_start_cold, time.time(), loading, batch, segment_len)
    except ChildDied as died:
        raise UnavailableError(
            f"the cold-start process {died}; give --no-cold-start to skip it"
        ) from None


def _start_cold(start: float, loading: dict[str, Any], batch: int, segment_len: int) -> ColdStart:
    model = load(**loading, segment_len=segment_len)
    ready = time.time()
    contract, stream = model.backend.contract, model.stream()
    stream.feed(random_inputs(contract, (segment_len,)))
    if contract.output == "log_probs":
        Sampler().sample(stream.next_token())
    first_token = time.time()
    del stream
    recurrent_loop(model.backend, batch, segment_len)()
    return ColdStart(1e3 * (ready - start), 1e3 * (first_token - start), peak_memory_bytes())
