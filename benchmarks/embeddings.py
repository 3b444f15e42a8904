"""`serve`'s embeddings for 32 clients at once, beside its own backend on one steady batch.

python -m benchmarks.embeddings
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.publishing import publish, write_option
from benchmarks.serving import CLIENTS, Client, serving
from txl_export import Model, ModelConfig, export_bundle, load
from txl_export.checkpoints import random_checkpoint

TOKENS, REQUESTS, ROUNDS = 128, 4, 5
# XLNet-base's layers. It reads bytes, so that the clients can send text.
ENCODER = ModelConfig(
    256,
    n_layers=12,
    d_model=768,
    n_heads=12,
    d_head=64,
    d_inner=3072,
    segment_len=TOKENS,
    mem_len=0,
    activation="gelu",
    bidirectional=True,
)
TEXT = ("The quick brown fox jumps over a lazy dog. " * TOKENS)[:TOKENS]


def backend_rate(model: Model, batches: int) -> float:
    """Texts a second with no tokenizer, pooling, queue or socket."""
    pool, ids = model.backend.pool, np.array([list(TEXT.encode())] * CLIENTS)
    began = time.perf_counter()
    for _ in range(batches):
        pool.step([pool.take() for _ in ids], ids, np.full(CLIENTS, TOKENS)).hidden()
    return CLIENTS * batches / (time.perf_counter() - began)


async def server_rate(client: Client, requests: int) -> float:
    """Each client sends one text, and sends the next when it has the reply."""

    async def converse() -> None:
        for _ in range(requests):
            body = {"input": TEXT, "encoding_format": "base64"}  # as OpenAI's client asks
            async with client.session.post("/v1/embeddings", json=body) as response:
                assert (await response.json())["usage"]["prompt_tokens"] == TOKENS

    began = time.perf_counter()
    await asyncio.gather(*(converse() for _ in range(CLIENTS)))
    return CLIENTS * requests / (time.perf_counter() - began)


async def measure(bundle: Path) -> list[str]:
    model = load(bundle)
    async with serving(bundle) as client:
        backend_rate(model, 1)
        await server_rate(client, 1)
        rounds = [
            (await server_rate(client, REQUESTS), backend_rate(model, REQUESTS))
            for _ in range(ROUNDS)
        ]
    rates = [f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
    return [*rates, f"{statistics.median(served / own for served, own in rounds):.0%}"]


@click.command(help=__doc__)
@click.option("--precision", multiple=True, default=("fp32", "int8"), show_default=True)
@write_option
def main(precision: tuple[Any, ...], write: bool) -> None:
    rows = []
    for name in precision:
        with tempfile.TemporaryDirectory() as folder:
            export_bundle(random_checkpoint(ENCODER), folder, precision=name, target="cpu")
            rows.append([name, *asyncio.run(measure(Path(folder)))])
    note = (
        f"XLNet-base's layers with random weights. Each of {CLIENTS} clients sends {REQUESTS} texts of "
        f"{TOKENS} tokens, one after another; medians of {ROUNDS} rounds. The clients share the cores."
    )
    headers = "Precision", "Server, texts/s", "Its backend alone, texts/s", "Ratio"
    publish("embeddings", headers, rows, write, note)


if __name__ == "__main__":
    main()
