"""Exports NVIDIA's Parakeet speech model with transformers, fuses it, and transcribes with both.

    python -m models.parakeet out/parakeet RECORDING.wav...

It needs transformers 5, librosa and this package. The weights, 2.4 GB, come from the Hugging Face
hub, and are licensed CC BY 4.0.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from transformers import AutoProcessor, ParakeetForCTC

import txl_export

NAME, RATE = "nvidia/parakeet-ctc-0.6b", 16_000


def export(sample: dict[str, Any], path: Path) -> None:
    model = ParakeetForCTC.from_pretrained(NAME, attn_implementation="eager", dtype=torch.float32)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, torch.no_grad():
        torch.onnx.export(
            model.eval(),
            tuple(map(torch.from_numpy, sample.values())),
            f"{folder}/model.onnx",
            input_names=list(sample),
            output_names=["logits"],
            dynamic_axes={name: {0: "batch", 1: "frames"} for name in sample},
            opset_version=17,
            dynamo=False,
        )
        # The exporter writes a file for each weight.
        ir.save(ir.load(f"{folder}/model.onnx"), path, external_data=f"{path.name}.data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    arguments = parser.parse_args()
    original, fused, inputs = (
        arguments.folder / n for n in ("model.onnx", "fused.onnx", "sample.npz")
    )
    arguments.folder.mkdir(parents=True, exist_ok=True)

    processor = AutoProcessor.from_pretrained(NAME)
    sounds = [librosa.load(path, sr=RATE)[0] for path in arguments.recordings]
    features = processor(sounds, sampling_rate=RATE, return_tensors="np")
    sample = {name: features[name] for name in ("input_features", "attention_mask")}
    np.savez(inputs, **sample)
    if not original.exists():
        export(sample, original)
    report = txl_export.fuse_model(original, inputs, fused)
    if not report.fused:
        raise SystemExit(f"Nothing was fused: {report.skipped}")
    error = max(check.error for check in report.checks)
    print(f"Fused {report.fused} attentions. The largest relative error is {error:.1e}.")

    def transcribe(path: Path) -> list[str]:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        ids = session.run(["logits"], sample)[0].argmax(-1)
        frames = -(-sample["attention_mask"].sum(1) // 8)  # the encoder keeps one in eight
        return processor.batch_decode([row[:n] for row, n in zip(ids, frames, strict=True)])

    before, after = transcribe(original), transcribe(fused)
    print(*after, sep="\n")
    if after != before:
        raise SystemExit(f"The original's transcripts differ: {before}")
    print("The original model gives the same transcripts.")


if __name__ == "__main__":
    main()
