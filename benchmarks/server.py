"""`serve` beside its own backend: 32 clients at once, and a one-token request beside a long one.

python -m benchmarks.server
"""

import asyncio
import statistics
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.publishing import publish, write_option
from benchmarks.serving import CLIENTS, LONGEST, Client, exported, serving
from txl_export import Model, Sampler, load

PROMPT = list(range(1, 9))
ROUNDS, SHORT_REQUESTS = 3, 40


def backend_rate(model: Model, tokens: int) -> float:
    """The clients' work as one steady batch on the pool, with no scheduler, text or socket."""
    pool, samplers = model.backend.pool, [Sampler(seed=seed) for seed in range(CLIENTS)]
    began = time.perf_counter()
    slots, segment = [pool.take() for _ in samplers], np.array([PROMPT] * CLIENTS)
    for _ in range(tokens):
        prediction = pool.step(slots, segment, np.full(CLIENTS, segment.shape[1]))
        chosen = map(Sampler.sample, samplers, prediction.next_tokens(range(CLIENTS)))
        segment = np.array(list(chosen))[:, None]
    return CLIENTS * tokens / (time.perf_counter() - began)


async def server_rate(client: Client, tokens: int, stream: bool) -> float:
    began = time.perf_counter()
    options = {"prompt": PROMPT, "max_tokens": tokens, "stream": stream}
    replies = await asyncio.gather(*(client.complete(seed=i, **options) for i in range(CLIENTS)))
    return sum(map(len, replies)) / (time.perf_counter() - began)


async def beside(client: Client, seen: int, **long: Any) -> tuple[float, float]:
    """The median latency of a one-token request, and the time of a step of the long one alone."""

    async def progress() -> tuple[float, float, float]:
        found = await client.metrics()
        tokens = found["txl_prompt_tokens_total"] + found["txl_generated_tokens_total"]
        return time.perf_counter(), found["txl_steps_total"], tokens

    start, latencies = await progress(), []
    running = asyncio.create_task(client.complete(**long))
    while (
        not running.done() and (await progress())[2] < start[2] + seen
    ):  # until its memory is full
        await asyncio.sleep(0.2)
    before = await progress()
    await asyncio.sleep(1)
    after = await progress()
    for pause in np.random.default_rng(0).uniform(0.01, 0.06, SHORT_REQUESTS):
        await asyncio.sleep(pause)
        began = time.perf_counter()
        await client.complete(prompt=PROMPT[:1], max_tokens=1)
        latencies.append(time.perf_counter() - began)
    if not running.cancel():
        running.result()
        raise click.ClickException("the long request ended too soon; time a larger model")
    return statistics.median(latencies), (after[0] - before[0]) / (after[1] - before[1])


async def measure(bundle: Path, tokens: int) -> list[list[str]]:
    model, rows = load(bundle), []
    async with serving(bundle) as client:
        backend_rate(model, 4)
        await server_rate(client, 4, False)
        rounds = [
            [
                backend_rate(model, tokens),
                *[await server_rate(client, tokens, s) for s in (False, True)],
            ]
            for _ in range(ROUNDS)
        ]
        for column, name in enumerate(("whole", "streamed"), start=1):
            own, served = (statistics.median(each[i] for each in rounds) for i in (0, column))
            share = statistics.median(each[column] / each[0] for each in rounds)
            rates = [f"{rate:,.0f} tokens/s" for rate in (served, own)]
            rows.append([f"{CLIENTS} clients, {name}", *rates, f"{share:.0%}"])
        longs = {
            "generation": {"prompt": PROMPT, "max_tokens": LONGEST},
            "prompt": {"prompt": [1] * (LONGEST // 2), "max_tokens": 1},
        }
        for name, long in longs.items():
            latency, step = await beside(client, model.bundle.contract.config.mem_len, **long)
            times = [f"{1e3 * latency:.1f} ms", f"{1e3 * step:.1f} ms a step"]
            rows.append([f"One token, beside a long {name}", *times, f"{latency / step:.1f} steps"])
    return rows


@click.command(help=__doc__)
@click.option("--model", default="base", show_default=True, help="A preset or a checkpoint.")
@click.option("--precision", default="fp32", show_default=True)
@click.option("--tokens", default=128, show_default=True, help="For each client, in each round.")
@write_option
def main(model: str, precision: str, tokens: int, write: bool) -> None:
    with exported(model, precision) as bundle:
        rows = asyncio.run(measure(bundle, tokens))
    note = (
        f"{model} in {precision}; {tokens} tokens after a prompt of {len(PROMPT)}; medians of {ROUNDS} "
        f"rounds and of {SHORT_REQUESTS} requests. The clients run on the same cores."
    )
    publish("server", ("Load", "Server", "Its model alone", "Ratio"), rows, write, note)


if __name__ == "__main__":
    main()
