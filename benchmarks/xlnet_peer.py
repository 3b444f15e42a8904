"""transformers' XLNet classifier as a worker, run by benchmarks/xlnet.py in a Python of its own.

It saves a random model and its plain ONNX export, and classifies each line that it reads.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import XLNetConfig, XLNetForSequenceClassification, logging


class Classifier(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, token_type_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, token_type_ids=token_type_ids, use_mems=False).logits


@torch.no_grad()
def main() -> None:
    logging.set_verbosity_error()
    job = json.loads(input())
    torch.set_num_threads(job["threads"])
    torch.manual_seed(0)
    classifier = Classifier(XLNetForSequenceClassification(XLNetConfig(**job["sizes"]))).eval()
    classifier.model.save_pretrained(job["folder"])
    names, example = ["input_ids", "token_type_ids"], torch.zeros(1, 8, dtype=torch.int64)
    torch.onnx.export(
        classifier,
        (example, example.clone()),
        Path(job["folder"], "plain.onnx"),
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
    )
    print("{}", flush=True)
    for line in sys.stdin:
        inputs = {name: torch.tensor([values]) for name, values in json.loads(line).items()}
        with torch.inference_mode():
            print(json.dumps(classifier(**inputs)[0].tolist()), flush=True)


if __name__ == "__main__":
    main()
