"""Starts `txl-export serve` on loopback for a benchmark, and talks to it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import run_command

CLIENTS = 32
LONGEST = 1_000_000  # tokens in a request that is meant to be left before it ends


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session

    async def complete(self, **body: Any) -> list[int]:
        async with self.session.post("/v1/completions", json=body) as response:
            response.raise_for_status()
            if not body.get("stream"):
                return (await response.json())["choices"][0]["token_ids"]
            events = [line[6:] async for line in response.content if line.startswith(b"data: {")]
        return [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]

    async def metrics(self) -> dict[str, float]:
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def exported(model: str, precision: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        run_command("export", model, "-o", Path(folder, "bundle"), "--precision", precision)
        yield Path(folder, "bundle")


@asynccontextmanager
async def serving(bundle: Path) -> AsyncIterator[Client]:
    flags = ["--port=0", f"--max-batch={CLIENTS}", f"--max-tokens={2 * LONGEST}"]
    command = [sys.executable, "-m", "txl_export", "serve", str(bundle), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().split()[-1]
            timeout = aiohttp.ClientTimeout(total=120)
            async with aiohttp.ClientSession(url, timeout=timeout) as session:
                yield Client(session)
        finally:
            process.kill()
