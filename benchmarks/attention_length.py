"""The paper's Table 9: time per token against a vanilla Transformer, by attention length.

python -m benchmarks.attention_length
"""

import tempfile

import click
import torch

from benchmarks.publishing import publish, write_option
from benchmarks.vanilla import VanillaTransformer
from txl_export import export_bundle, load, load_checkpoint
from txl_export.backends.eager import EagerBackend
from txl_export.machine.cores import default_threads
from txl_export.tasks.timing import recurrent_loop, time_steps

PAPER = {800: 363, 1800: 773, 2800: 1409, 3800: 1874}  # on a GPU
SEGMENT_LEN = 128


def measure(preset: str, length: int, folder: str) -> list[str]:
    checkpoint = load_checkpoint(preset)
    bundle = export_bundle(checkpoint, folder, mem_len=length, segment_len=SEGMENT_LEN).bundle
    config = bundle.contract.config
    vanilla, history = (
        VanillaTransformer(config).eval(),
        torch.randint(config.vocab_size, (1, length)),
    )

    @torch.inference_mode()
    def slide() -> None:
        vanilla.next_log_probs(history, length)

    eager = EagerBackend(checkpoint.with_config(config).model(), bundle.contract, default_threads())
    loops = [recurrent_loop(backend, 1, SEGMENT_LEN) for backend in (eager, load(bundle).backend)]
    window, *segments = (timing.p50_ms for timing in time_steps([slide, *loops], steps=5))
    per_token = [ms / SEGMENT_LEN for ms in segments]
    return [f"{window:,.0f}", *(f"{ms:.2f} ({window / ms:,.0f}x)" for ms in per_token)]


@click.command(help=__doc__)
@click.option("--preset", default="enwik8-base", show_default=True)
@write_option
def main(preset: str, write: bool) -> None:
    rows = []
    for length, published in PAPER.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append([f"{length:,}", *measure(preset, length, folder), f"{published:,}x"])
    headers = ["Attention length", "Vanilla, ms", "Eager, ms", "Fused, ms", "The paper, on a GPU"]
    publish("attention-length", headers, rows, write, f"The model is {preset}.")


if __name__ == "__main__":
    main()
