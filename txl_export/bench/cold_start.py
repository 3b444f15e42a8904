"""Start-up time and peak memory, which only a new process that holds nothing else can show."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export.bench.timing import random_inputs, recurrent_loop
from txl_export.errors import UnavailableError
from txl_export.machine.description import peak_memory_bytes
from txl_export.streams import Sampler, load


@dataclass(frozen=True)
class ColdStart:
    ready_ms: float  # from process start until the model is loaded
    first_token_ms: float  # until a token is sampled after a prompt of one segment
    peak_memory_bytes: int | None  # on the host, with the whole batch's memory full


def measure_cold_start(loading: dict[str, Any], batch: int, segment_len: int) -> ColdStart:
    """`loading` holds the arguments of `load`."""
    job = {"loading": loading, "batch": batch, "segment_len": segment_len}
    # Without the current folder on the path, where a user's random.py would hide Python's.
    program = (
        "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
        f"from {__name__} import run_job; run_job()"
    )
    command = [
        sys.executable,
        "-c",
        program,
        str(Path(__file__).parents[2]),
        json.dumps(job, default=str),
    ]
    start = time.time()
    child = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
        raise UnavailableError(
            f"the cold-start process failed ({reason}); give --no-cold-start to skip it"
        )
    ready, first_token, peak = json.loads(child.stdout.splitlines()[-1])
    return ColdStart(1e3 * (ready - start), 1e3 * (first_token - start), peak)


def run_job() -> None:
    job = json.loads(sys.argv[2])
    model = load(**job["loading"], segment_len=job["segment_len"])
    ready = time.time()
    contract, stream = model.backend.contract, model.stream()
    stream.feed(random_inputs(contract, (job["segment_len"],)))
    if contract.output == "log_probs":
        Sampler().sample(stream.next_token())
    first_token = time.time()
    del stream
    recurrent_loop(model.backend, job["batch"], job["segment_len"])()
    print(json.dumps([ready, first_token, peak_memory_bytes()]))
