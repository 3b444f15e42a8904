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
OTHER_MEMORIES = {"fp32": ["bf16", "int8"], "int8": ["fp32", "bf16"], "int4": ["fp32", "bf16"]}


def perplexities(location: str, text: bytes) -> dict[tuple[str, str], float]:
    """By the weights' precision and the memory's."""
    checkpoint, found = load_checkpoint(location), {}
    for precision in get_args(Precision):
        with tempfile.TemporaryDirectory() as folder:
            bundle = export_bundle(checkpoint, folder, precision=precision).bundle
            for memory in (None, *OTHER_MEMORIES.get(precision, ())):
                model = load(bundle, "fused", memory_precision=memory)
                perplexity = model.score(text, streams=STREAMS).perplexity
                assert perplexity is not None
                found[precision, memory or f"**{model.backend.memory_precision}**"] = perplexity
    return found


@click.command(help=__doc__)
@click.option(
    "--case", "cases", type=(str, str, click.Path(path_type=Path)), multiple=True, required=True
)
@write_option
def main(cases: list[tuple[str, str, Path]], write: bool) -> None:
    results = [perplexities(location, text.read_bytes()) for _, location, text in cases]
    exact, *others = results[0]
    rows = [[*exact, *(f"{r[exact]:.3f}" for r in results)]]
    rows += [[*key, *(f"{r[key] / r[exact] - 1:+.3%}" for r in results)] for key in others]
    publish("precision", ["Weights", "Memory", *(name for name, *_ in cases)], rows, write)


if __name__ == "__main__":
    main()
