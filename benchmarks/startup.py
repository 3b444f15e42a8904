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

from benchmarks.publishing import publish, write_option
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
@write_option
def main(bundle: str | None, program: str, write: bool) -> None:
    """Time --help, and the first token of BUNDLE or the demo model."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        bundle = bundle or str(export_bundle("demo", scratch).bundle.folder)
        generate = ["generate", bundle, "--prompt", "Prince Andrew", "--max-tokens", "1"]
        cases = {"first token": [*generate, "--temperature", "0"], "`--help`": ["--help"]}
        for name, arguments in cases.items():
            # The first run fills the page cache and writes Python's bytecode.
            times = [first_output_seconds([program, *arguments]) for _ in range(RUNS + 1)][1:]
            rows.append([name, f"{statistics.median(times):.3f}"])
    publish("startup", ("Output", f"Seconds, median of {RUNS}"), rows, write)


if __name__ == "__main__":
    main()
