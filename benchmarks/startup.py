"""The time from process start to the first byte of output, with the files in the page cache.

python -m benchmarks.startup
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.publishing import publish
from txl_export import export_bundle

RUNS = 15


def first_output_seconds(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise click.ClickException(f"{command[1]} ended with status {process.returncode}")
    return seconds


@click.command()
@click.argument("bundle", required=False)
@click.option(
    "--program",
    default=str(Path(sys.executable).with_name("txl-export")),
    help="The txl-export to time.  [default: this environment's]",
)
def main(bundle: str | None, program: str) -> None:
    """Time --help, and the first token of BUNDLE or the demo model. Exits 1 over a target."""
    rows, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        bundle = bundle or str(export_bundle("demo", scratch).bundle.folder)
        generate = ["generate", bundle, "--prompt", "Prince Andrew", "--max-tokens", "1"]
        cases = {
            "first token": ([*generate, "--temperature", "0"], 1.0),
            "`--help`": (["--help"], 0.3),
        }
        for name, (arguments, target) in cases.items():
            # The first run fills the page cache and writes Python's bytecode.
            times = [first_output_seconds([program, *arguments]) for _ in range(RUNS + 1)][1:]
            met &= statistics.median(times) < target
            rows.append([name, f"{statistics.median(times):.3f}", f"{max(times):.3f}", target])
    publish("startup", ("Output", "Median, s", f"Slowest of {RUNS}, s", "Target, s"), rows, False)
    raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()
