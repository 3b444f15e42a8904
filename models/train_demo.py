"""Train the byte-level demo model on a text file, holding out its last 100 kB.

python models/train_demo.py war-and-peace.txt -o models/demo --force
"""

import math
from collections.abc import Iterator
from pathlib import Path

import click
import torch
from torch import Tensor

from txl_export.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from txl_export.model import ModelConfig
from txl_export.model.reference import TransformerXL
from txl_export.text import ByteTokenizer

HELD_OUT = 100_000
BATCH = 24
TRAINING = ModelConfig(
    vocab_size=256,
    n_layers=4,
    d_model=192,
    n_heads=3,
    d_head=64,
    d_inner=768,
    segment_len=128,
    mem_len=128,
    clamp_len=96,
)
DEPLOYED = TRAINING.with_lengths(segment_len=64, mem_len=256, same_length=True)


def batches(data: Tensor) -> Iterator[Tensor]:
    """Consecutive segments of BATCH streams that run round the text, one token longer for targets."""
    starts = torch.arange(BATCH)[:, None] * (len(data) // BATCH)
    while True:
        yield data[(starts + torch.arange(TRAINING.segment_len + 1)) % len(data)]
        starts += TRAINING.segment_len


@torch.no_grad()
def bits_per_byte(model: TransformerXL, data: Tensor) -> float:
    total, memory = 0.0, None
    for inputs, targets in zip(
        data[None, :-1].split(256, 1), data[None, 1:].split(256, 1), strict=True
    ):
        hidden, memory = model(inputs, memory)
        total += model.softmax.nll(hidden, targets).sum().item()
    return total / (len(data) - 1) / math.log(2)


def train(data: Tensor, steps: int) -> TransformerXL:
    torch.manual_seed(0)
    model = TransformerXL(TRAINING, dropout=0.05)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 200, 1.0, 2 * (1 - step / steps))
    )
    memory = None
    for step, batch in zip(range(steps), batches(data), strict=False):
        with torch.autocast("cpu", torch.bfloat16):
            hidden, memory = model(batch[:, :-1], memory)
            loss = model.softmax.nll(hidden, batch[:, 1:]).mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            click.echo(f"step {step}: {loss.item() / math.log(2):.3f} bits per byte", err=True)
    return model


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
@click.option("--steps", type=click.IntRange(1), default=2600, show_default=True)
@click.option("--force", is_flag=True, help="Replace an earlier checkpoint.")
def main(text: Path, output: Path, steps: int, force: bool) -> None:
    data = torch.tensor(list(text.read_bytes()))
    if len(data) < 2 * HELD_OUT:
        raise click.UsageError(f"{text} is too short; give at least {2 * HELD_OUT:,} bytes")
    if output.exists() and not force:  # found out now, not after the training
        raise click.UsageError(f"{output} exists; give --force to replace it")
    weights = train(data[:-HELD_OUT], steps).state_dict()
    trained = Checkpoint(
        DEPLOYED, weights, "txl-export", str(output), "evaluation", ByteTokenizer()
    )
    save_checkpoint(trained, output, force=force, half=True)
    held_out = bits_per_byte(load_checkpoint(output).model(), data[-HELD_OUT:])
    click.echo(f"{held_out:.3f} bits per byte on the last {HELD_OUT:,} bytes")


if __name__ == "__main__":
    main()
