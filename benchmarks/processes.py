"""Runs a txl-export command in a new process, for its time and its peak memory."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import click


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # never less than the caller's own, so the caller should be small
    report: dict[str, Any]


def run_command(*arguments: object) -> Run:
    command = [sys.executable, "-m", "txl_export", *map(str, arguments), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"txl-export {arguments[0]} failed; its error is above")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(time.perf_counter() - start, peak, json.loads(output))
