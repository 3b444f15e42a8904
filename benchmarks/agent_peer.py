"""An RLlib policy as a worker, run by benchmarks/agent.py in a Python of its own.

It saves a fresh policy. For each line that it reads, it acts on those observations, and rolls its
memory as RLlib leaves its callers to do.
"""

import json
import sys

import numpy as np
import torch

from examples.agent.train import make_worker  # it forbids Ray to start a cluster


def main() -> None:
    job = json.loads(input())
    policy = make_worker(job["model"]).get_policy()
    torch.set_num_threads(job["threads"])
    policy.export_checkpoint(job["folder"])
    model = policy.config["model"]
    print("{}", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        steps = np.load(request["observations"])
        shape = (steps.shape[1], model["attention_memory_inference"], model["attention_dim"])
        memory = [np.zeros(shape, np.float32)] * model["attention_num_transformer_units"]
        for observations in steps:
            _, states, extras = policy.compute_actions(observations, memory, explore=False)
            memory = [
                np.concatenate([old[:, 1:], new[:, None]], axis=1)
                for old, new in zip(memory, states, strict=True)
            ]
        print(json.dumps(extras["vf_preds"].tolist()), flush=True)


if __name__ == "__main__":
    main()
