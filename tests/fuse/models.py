"""Tiny published architectures, exported once for the run, and their fused forms."""

import functools
from pathlib import Path

from tests.bundles import scratch_folder
from tests.tasks.oracles import run_in
from txl_export import fuse_model

EXPORTS = [
    *(
        (name, exporter)
        for name in ("parakeet", "conformer", "xlnet")
        for exporter in ("script", "dynamo")
    ),
    ("transformer_xl", "script"),
]


@functools.cache
def _exported(environment, *names):
    folder = scratch_folder()
    run_in(environment, Path(__file__).with_name("published.py"), folder, *names)
    return folder


@functools.cache
def fused(name, exporter):
    """Gives the report, the original's path, and samples of which the first was used to fuse it."""
    if name == "transformer_xl":
        folder = _exported("transformers", name)
    else:
        folder = _exported("finetuning", "parakeet", "conformer", "xlnet")
    original, samples = folder / f"{name}-{exporter}.onnx", sorted(folder.glob(f"{name}-*.npz"))
    return fuse_model(original, samples[0], folder / f"fused-{original.name}"), original, samples
