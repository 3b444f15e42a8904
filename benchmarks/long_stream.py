"""Ten million tokens through one stream, watching its memory use and its error.

python -m benchmarks.long_stream
"""

import tempfile
import time

import click
import numpy as np
import psutil

from benchmarks.publishing import publish, write_option
from txl_export import Model, ModelConfig, export_bundle, load
from txl_export.backends.eager import EagerBackend
from txl_export.checkpoints import random_checkpoint

SMALL = ModelConfig(
    256, n_layers=2, d_model=64, n_heads=2, d_head=32, d_inner=128, same_length=True
)
PIECE = 10_000
REPORTED = (10_000, 100_000, 1_000_000, 5_000_000, 10_000_000)


@click.command(help=__doc__)
@write_option
def main(write: bool) -> None:
    checkpoint, random, rows = random_checkpoint(SMALL), np.random.default_rng(0), []
    for tensor in checkpoint.weights.values():
        tensor *= 10 if tensor.ndim > 1 else 1  # so that the memory matters to every loss
    with tempfile.TemporaryDirectory() as folder:
        model = load(export_bundle(checkpoint, folder).bundle, threads=1)
        reference = Model(model.bundle, EagerBackend(checkpoint.model(), model.bundle.contract, 1))
        stream, seconds = model.stream(), 0.0
        # With same_length, a loss depends on this many tokens and no more. So a fresh reference
        # that starts that far back gives the truth, with no long history of its own.
        settled = SMALL.n_layers * SMALL.mem_len
        while stream.tokens_seen < REPORTED[-1]:
            ids, start = random.integers(SMALL.vocab_size, size=PIECE), time.perf_counter()
            losses = stream.score(ids)
            seconds += time.perf_counter() - start
            if stream.tokens_seen in REPORTED:
                truth = reference.stream().score(ids)[settled:]
                error = np.abs(losses[-len(truth) :] - truth).max()
                resident = psutil.Process().memory_info().rss / 1e6
                rows.append(
                    [f"{stream.tokens_seen:,}", f"{seconds:.1f}", f"{resident:.1f}", f"{error:.1e}"]
                )
    publish("long-stream", ["Tokens", "Seconds", "Resident MB", "Largest error, nats"], rows, write)


if __name__ == "__main__":
    main()
