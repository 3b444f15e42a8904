"""An XLNet classifier beside transformers 4.37.2, and beside its plain torch.onnx export.

python -m benchmarks.xlnet --transformers-python .venv-transformers/bin/python
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.publishing import publish, write_option
from benchmarks.workers import Peer, start_peer
from txl_export import Predictor, export_bundle, load
from txl_export.fuse.graphs import open_graph
from txl_export.machine.cores import default_threads
from txl_export.tasks.timing import time_steps

SIZES = {
    "base": {"vocab_size": 32000, "d_model": 768, "n_layer": 12, "n_head": 12, "d_inner": 3072},
    "tiny": {"vocab_size": 100, "d_model": 64, "n_layer": 2, "n_head": 2, "d_inner": 128},
}
STEPS = {128: 30, 512: 10}  # for each length
PEER, PLAIN = "transformers 4.37.2", "Its torch.onnx export, on ONNX Runtime"

Encoded = dict[str, list[int]]
Classify = Callable[[Encoded], Any]


def contenders(folder: Path, size: str, peer: Peer) -> dict[str, Classify]:
    """All run the weights that the peer made, without memory."""
    threads = default_threads()
    peer.ask(sizes=SIZES[size], folder=str(folder / "weights"), threads=threads)
    for precision in ("fp32", "int8"):
        export_bundle(folder / "weights", folder / precision, precision=precision)
    plain = open_graph(folder / "weights" / "plain.onnx", threads)
    ours = open_graph(folder / "fp32" / "model.onnx", threads)

    def run_ours(encoded: Encoded) -> Any:
        given = encoded | {"attention_mask": [1] * len(encoded["input_ids"])}
        return ours.run(None, {k: [v] for k, v in given.items()})[0][0, -1]

    return {
        PEER: lambda encoded: peer.ask(**encoded),
        PLAIN: lambda encoded: plain.run(None, {k: [v] for k, v in encoded.items()})[0][0],
        "Our model.onnx, on ONNX Runtime": run_ours,
        **{f"fused, {p}": partial(_logits, Predictor(load(folder / p))) for p in ("fp32", "int8")},
    }


def _logits(predictor: Predictor, encoded: Encoded) -> Any:
    return predictor(encoded).outputs


def measure(classifiers: dict[str, Classify], vocab_size: int, length: int) -> dict[str, float]:
    """Milliseconds for a pair of texts. The fp32 contenders must give the peer's logits."""
    ids = np.random.default_rng(0).integers(vocab_size, size=length).tolist()
    encoded = {"input_ids": ids, "token_type_ids": [0] * 16 + [1] * (length - 17) + [2]}
    expected = classifiers[PEER](encoded)
    for name, classify in classifiers.items():
        if name != PEER and not name.endswith("int8"):
            np.testing.assert_allclose(classify(encoded), expected, atol=1e-4, err_msg=name)

    def step(classify: Classify) -> None:
        classify(encoded)

    timings = time_steps([partial(step, each) for each in classifiers.values()], STEPS[length])
    return {name: timing.p50_ms for name, timing in zip(classifiers, timings, strict=True)}


@click.command(help=__doc__)
@click.option("--transformers-python", required=True, help="A Python with transformers 4.37.2.")
@click.option("--size", type=click.Choice(list(SIZES)), default="base", show_default=True)
@write_option
def main(transformers_python: str, size: str, write: bool) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        start_peer(transformers_python, "xlnet_peer") as peer,
    ):
        classifiers = contenders(Path(folder), size, peer)
        results = [measure(classifiers, SIZES[size]["vocab_size"], length) for length in STEPS]
    rows = [
        [name, *(f"{ms[name]:,.0f} ms ({ms[PLAIN] / ms[name]:.2f}x)" for ms in results)]
        for name in classifiers
    ]
    publish("xlnet", ["", *(f"{length} tokens" for length in STEPS)], rows, write)


if __name__ == "__main__":
    main()
