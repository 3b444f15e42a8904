"""A peer that needs a Python of its own, and answers each line of JSON with another."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click


class Peer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise click.ClickException("the peer's worker stopped; its error is above")
        return json.loads(answer)


@contextmanager
def start_peer(python: str, module: str) -> Iterator[Peer]:
    command = [str(Path(python).absolute()), "-W", "ignore", "-m", f"benchmarks.{module}"]
    pipe, root = subprocess.PIPE, Path(__file__).parents[1]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root) as process:
        yield Peer(process)
