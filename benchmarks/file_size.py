"""Time and peak memory of `score` on a file, and on one ten times as large.

python -m benchmarks.file_size
"""

import tempfile
from pathlib import Path

import click

from benchmarks.processes import run_command
from benchmarks.publishing import publish, write_option

_LINE = b"The quick brown fox jumps over a lazy dog, again.\n"


@click.command(help=__doc__)
@write_option
def main(write: bool) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        bundle, text = Path(folder, "bundle"), Path(folder, "text.txt")
        run_command("export", "demo", "-o", bundle)
        for size in (200_000, 2_000_000):
            text.write_bytes(_LINE * (size // len(_LINE)))
            run = run_command("score", bundle, text)
            rows.append([f"{size:,}", f"{run.seconds:.1f}", f"{run.peak_bytes / 1e6:.1f}"])
    publish("file-size", ["Bytes", "Seconds", "Peak MB"], rows, write)


if __name__ == "__main__":
    main()
