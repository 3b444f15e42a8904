"""Time per step as base's memory length and batch grow to ten times their size.

python -m benchmarks.scaling
"""

import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.publishing import publish, write_option
from txl_export import export_bundle, load, load_checkpoint
from txl_export.tasks.timing import recurrent_loop, time_steps

MEM_LEN, RUNS = 640, 5
FACTORS = (1, 2, 5, 10)


@click.command(help=__doc__)
@write_option
def main(write: bool) -> None:
    checkpoint, rows = load_checkpoint("base"), []
    with tempfile.TemporaryDirectory() as folder:
        backends = [
            load(
                export_bundle(checkpoint, Path(folder, str(n)), mem_len=n * MEM_LEN).bundle
            ).backend
            for n in FACTORS
        ]
        for length in (64, 1):
            loops = [recurrent_loop(backend, 1, length) for backend in backends]
            loops += [recurrent_loop(backends[0], batch, length) for batch in FACTORS[1:]]
            runs = np.array([[t.p50_ms for t in time_steps(loops, steps=20)] for _ in range(RUNS)])
            first, *others = np.median(runs, axis=0)
            ratios = np.median(runs[:, 1:] / runs[:, :1], axis=0)
            cells = [f"{ms:.1f} ({ratio:.1f}x)" for ms, ratio in zip(others, ratios, strict=True)]
            for name, part in ("memory", cells[:3]), ("batch", cells[3:]):
                rows.append([f"{name}, segment {length}", f"{first:.1f}", *part])
    publish("scaling", ["What grows", *(f"{n}x, ms" for n in FACTORS)], rows, write)


if __name__ == "__main__":
    main()
