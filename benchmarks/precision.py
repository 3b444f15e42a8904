"""What each precision costs in perplexity, on trained checkpoints and held-out text.

python -m benchmarks.precision --case NAME CHECKPOINT TEXT_FILE [--case ...]
"""

import tempfile
from pathlib import Path
from typing import get_args

import click

from benchmarks.publishing import publish, write_option
from txl_export import export_bundle, load, load_checkpoint
from txl_export.bundle.contract import Precision

STREAMS = 10


def perplexities(location: str, text: bytes) -> list[float]:
    checkpoint, found = load_checkpoint(location), []
    for precision in get_args(Precision):
        with tempfile.TemporaryDirectory() as folder:
            bundle = export_bundle(checkpoint, folder, precision=precision).bundle
            perplexity = load(bundle).score(text, streams=STREAMS).perplexity
            assert perplexity is not None
            found.append(perplexity)
    return found


@click.command(help=__doc__)
@click.option(
    "--case", "cases", type=(str, str, click.Path(path_type=Path)), multiple=True, required=True
)
@write_option
def main(cases: list[tuple[str, str, Path]], write: bool) -> None:
    rows = []
    for name, location, text in cases:
        exact, *others = perplexities(location, text.read_bytes())
        rows.append([name, f"{exact:.3f}", *(f"{other / exact - 1:+.3%}" for other in others)])
    publish("precision", ["Model", *get_args(Precision)], rows, write)


if __name__ == "__main__":
    main()
