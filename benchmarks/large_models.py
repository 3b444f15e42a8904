"""Time and peak memory to export the largest presets, and to score with them.

python -m benchmarks.large_models
"""

import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.processes import run_command
from benchmarks.publishing import publish, write_option
from txl_export.tasks.timing import zipf_ids

TOKENS = 2048


def measure(preset: str, folder: Path) -> list[str]:
    exported = run_command("export", preset, "-o", folder / "bundle")
    weights, vocab_size = 4 * exported.report["parameters"], exported.report["config"]["vocab_size"]
    np.save(folder / "ids.npy", zipf_ids(np.random.default_rng(0), vocab_size, (TOKENS + 1,)))
    scored = run_command("score", folder / "bundle", "--ids", folder / "ids.npy")
    cells = [preset, f"{weights / 1e9:.2f} GB"]
    for run in exported, scored:
        peak = f"{run.peak_bytes / 1e9:.2f} GB ({run.peak_bytes / weights:.1f}x)"
        cells += [f"{run.seconds:.0f} s", peak]
    return cells


@click.command(help=__doc__)
@write_option
def main(write: bool) -> None:
    rows = []
    for preset in ("wt103-large", "lm1b-large"):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(preset, Path(folder)))
    headers = ["Model", "Weights", "Export", "Peak memory", f"Score {TOKENS:,} ids", "Peak memory"]
    publish("large-models", headers, rows, write)


if __name__ == "__main__":
    main()
