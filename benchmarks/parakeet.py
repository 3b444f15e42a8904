"""Parakeet before and after `fuse`: python -m benchmarks.parakeet FOLDER

FOLDER is what `python -m models.parakeet` wrote. Inputs repeat its first recording.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from benchmarks.publishing import publish, write_option
from txl_export import benchmark_models
from txl_export.bench.graphs import measure_memory
from txl_export.fuse.graphs import Inputs
from txl_export.machine.child import run_in_child
from txl_export.machine.cores import default_threads

STEPS = {10: 40, 120: 3, 390: 3}  # for each length of audio, in seconds
FRAMES = (2_500, 5_000, 10_000, 20_000)
FEATURES_A_SECOND, FEATURES_A_FRAME, WIDTH = 100, 8, 1024


def repeated(sample: Inputs, features: int) -> Inputs:
    real = np.arange(features) % sample["attention_mask"][0].sum()
    return {name: array[:1, real] for name, array in sample.items()}


def save_first_layer(source: Path, path: Path) -> None:
    """It takes the layer's input, `states`, beside the model's own."""
    model = ir.load(source)
    norms = {node.name: node.inputs[0] for node in model.graph if node.inputs}
    start, stop = (
        norms[f"/encoder/layers.{i}/norm_feed_forward1/LayerNormalization"] for i in (0, 1)
    )
    assert start is not None
    assert stop is not None
    model.graph.inputs.append(ir.val("states", ir.DataType.FLOAT, ["batch", "length", WIDTH]))
    start.replace_all_uses_with(model.graph.inputs[-1])
    model.graph.outputs[:] = [stop]
    ir.external_data.load_to_model(RemoveUnusedNodesPass()(model).model)
    ir.save(model, path)


def above_loaded(loaded: int | None, peak: int | None) -> str:
    return f"{((peak or 0) - (loaded or 0)) / 1e6:,.0f}"


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@write_option
def main(folder: Path, write: bool) -> None:
    sample, rows, memories = dict(np.load(folder / "sample.npz")), [], []
    with tempfile.TemporaryDirectory() as scratch:
        inputs, layer = Path(scratch, "inputs.npz"), Path(scratch, "layer.onnx")
        save_first_layer(folder / "fused.onnx", layer)
        for frames in FRAMES:
            states = np.random.default_rng(0).standard_normal((1, frames, WIDTH), np.float32)
            feed = repeated(sample, FEATURES_A_FRAME * frames) | {"states": states}
            memories.append(
                above_loaded(*run_in_child(measure_memory, layer, feed, default_threads()))
            )
        headers = ["Frames", *(f"{frames:,}" for frames in FRAMES)]
        publish("parakeet-layer", headers, [["Memory, MB", *memories]], write, machine=False)
        for seconds, steps in STEPS.items():
            np.savez(inputs, **repeated(sample, FEATURES_A_SECOND * seconds))  # type: ignore[arg-type]
            report = benchmark_models(
                folder / "model.onnx", folder / "fused.onnx", inputs, steps=steps
            )
            times = [f"{cost.timing.p50_ms / 1e3:.3g}" for cost in report.costs]
            sizes = [
                above_loaded(cost.loaded_memory_bytes, cost.peak_memory_bytes)
                for cost in report.costs
            ]
            rows.append(
                [
                    f"{seconds} s",
                    *times,
                    f"{report.speedup:.2f}x",
                    *sizes,
                    f"{report.comparison.error:.0e}",
                ]
            )
    headers = ["Audio", "Original, s", "Fused, s", "Speed-up", "Original, MB", "Fused, MB", "Error"]
    publish("parakeet", headers, rows, write)


if __name__ == "__main__":
    main()
