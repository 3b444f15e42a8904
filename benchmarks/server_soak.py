"""10,000 requests to `serve`, some bad and some dropped: its memory, and the good ones' tokens.

python -m benchmarks.server_soak
"""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from benchmarks.publishing import publish, write_option
from benchmarks.serving import CLIENTS, LONGEST, Client, exported, serving

GOOD = [{"prompt": list(range(1, 2 + i % 4)), "max_tokens": 3, "seed": i} for i in range(23)]
BAD = [b"{", b'{"prompt": [-1]}', b'{"prompt": [1], "top_p": 2}', b'{"session": "gone"}']
CHECKS = 5


async def send(client: Client, index: int, expected: list[list[int]]) -> bool:
    """Whether the reply was right. Of ten requests, one is bad, one dropped and one in a session."""
    session, kind, which = client.session, index % 10, index % len(GOOD)
    if kind == 0:
        async with session.post("/v1/completions", data=BAD[index // 10 % len(BAD)]) as response:
            return response.status in (400, 404)
    if kind == 1:
        endless = {"prompt": [1], "max_tokens": LONGEST, "stream": True}
        async with session.post("/v1/completions", json=endless) as response:
            first = await response.content.readline()
            response.close()
        return first.startswith(b"data: {")
    options: dict[str, Any] = {"stream": kind % 2 == 1}
    if kind == 2:
        async with session.post("/v1/sessions") as response:
            options["session"] = (await response.json())["id"]
    found = await client.complete(**GOOD[which], **options)
    if kind == 2:
        (await session.delete(f"/v1/sessions/{options['session']}")).release()
    return found == expected[which]


async def measure(bundle: Path, requests: int) -> tuple[list[list[str]], int]:
    rows, wrong, each = [], 0, requests // CHECKS
    async with serving(bundle) as client:
        expected = [await client.complete(**body) for body in GOOD]

        async def work(indices: Iterator[int]) -> int:
            return sum([not await send(client, index, expected) for index in indices])

        for start in range(0, CHECKS * each, each):
            indices = iter(range(start, start + each))
            wrong += sum(await asyncio.gather(*(work(indices) for _ in range(CLIENTS))))
            await asyncio.sleep(0.5)  # for the last dropped requests to be noticed
            found = await client.metrics()
            resident = f"{found['process_resident_memory_bytes'] / 1e6:.0f}"
            rows.append([f"{start + each:,}", resident, f"{found['txl_slots']:.0f}", str(wrong)])
    return rows, wrong


@click.command(help=__doc__)
@click.option("--model", default="base", show_default=True, help="A preset or a checkpoint.")
@click.option("--precision", default="int8", show_default=True)
@click.option("--requests", type=click.IntRange(CHECKS), default=10_000, show_default=True)
@write_option
def main(model: str, precision: str, requests: int, write: bool) -> None:
    with exported(model, precision) as bundle:
        rows, wrong = asyncio.run(measure(bundle, requests))
    headers = (
        "Requests",
        "Resident memory, MB",
        "Memories held",
        "Replies that differ from a lone client's",
    )
    publish("server-soak", headers, rows, write, f"{model} in {precision}, with {CLIENTS} clients.")
    if wrong:
        raise click.ClickException(f"{wrong} replies were wrong")


if __name__ == "__main__":
    main()
