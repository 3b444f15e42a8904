"""Throughput and latency of the Python form on a real tritonserver, over gRPC on loopback.

make server && python -m benchmarks.triton_server
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
from tritonclient.grpc import InferenceServerClient

from benchmarks.publishing import publish
from examples.local_server import serve
from examples.triton_client import RemoteStream
from txl_export import Bundle, export_bundle, package_repository
from txl_export.tasks.timing import zipf_ids

STREAMS = (1, 8, 64)
HEADERS = ("Request", "Streams", "Tokens/s", "p50, ms", "p99, ms", "Requests")


def measure(
    client: InferenceServerClient,
    warm_up: Any,
    request: dict[str, Any],
    count: int,
    seconds: float,
) -> tuple[list[float], float]:
    """Each stream sends its next request when the last is answered.

    Returns every latency, and the time that all took.
    """
    streams, start = [RemoteStream(client) for _ in range(count)], threading.Barrier(count)

    def converse(stream: RemoteStream) -> list[float]:
        start.wait()
        times = [time.perf_counter()]
        while times[-1] < times[0] + seconds:
            stream.send(**request)
            times.append(time.perf_counter())
        return times

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda stream: stream.send(ids=warm_up, score=False), streams))
        times = list(pool.map(converse, streams))
        list(pool.map(RemoteStream.close, streams))
    elapsed = max(own[-1] for own in times) - min(own[0] for own in times)
    return [latency for own in times for latency in np.diff(own)], elapsed


@click.command()
@click.argument("bundle", required=False)
@click.option("--seconds", default=8.0, show_default=True, help="For each row.")
@click.option("--threads", default=1, show_default=True, help="The model's CPU threads.")
def main(bundle: str | None, seconds: float, threads: int) -> None:
    """Time BUNDLE, or the demo model, with every stream's memory full."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        opened = Bundle(bundle) if bundle else export_bundle("demo", Path(scratch, "bundle")).bundle
        config, repository = opened.contract.config, Path(scratch, "repository")
        package_repository(opened, repository, threads=threads)
        length = config.mem_len + config.segment_len
        ids = zipf_ids(np.random.default_rng(0), config.vocab_size, (length,))
        requests: dict[str, tuple[int, dict[str, Any]]] = {
            f"score {config.segment_len} tokens": (
                config.segment_len,
                {"ids": ids[: config.segment_len]},
            ),
            "generate 1 token": (1, {"max_tokens": 1}),
        }
        with serve(repository) as address, InferenceServerClient(address) as client:
            for name, (tokens, request) in requests.items():
                for count in STREAMS:
                    latencies, elapsed = measure(client, ids, request, count, seconds)
                    rate = f"{tokens * len(latencies) / elapsed:,.0f}"
                    times = [f"{1e3 * t:.1f}" for t in np.percentile(latencies, [50, 99])]
                    rows.append([name, count, rate, *times, f"{len(latencies):,}"])
    publish("triton-server", HEADERS, rows, write=False, note=f"Model threads: {threads}.")


if __name__ == "__main__":
    main()
