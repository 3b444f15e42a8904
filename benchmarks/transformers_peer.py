"""transformers 4.37.2 as a worker, run by benchmarks/peers.py in a Python of its own.

It makes a random model, saves it for the other contenders, and runs a step for each line it reads.
"""

import json
import math
import sys
from typing import Any

import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel, logging


def make_model(sizes: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    same_names = ("vocab_size", "cutoffs", "d_model", "d_embed", "d_head", "d_inner", "div_val")
    config = TransfoXLConfig(
        n_layer=sizes["n_layers"],
        n_head=sizes["n_heads"],
        untie_r=False,
        **{name: sizes[name] for name in (*same_names, "mem_len", "clamp_len", "same_length")},
    )
    model = TransfoXLLMHeadModel(config).eval()
    # Random weights would put nearly all the mass in the shortlist, and sampling would never
    # pay for a tail. These biases give each word and each tail its share under Zipf's law.
    model.crit.out_layers[0].bias.copy_(-torch.arange(1.0, config.vocab_size + 1).log())
    edges = [*config.cutoffs, config.vocab_size]
    for i in range(len(config.cutoffs)):
        model.crit.cluster_weight[i] = 0
        model.crit.cluster_bias[i] = math.log(math.log(edges[i + 1] / edges[i]))
    return model


@torch.no_grad()
def main() -> None:
    logging.set_verbosity_error()
    job = json.loads(input())
    torch.set_num_threads(job["threads"])
    model = make_model(job["sizes"])
    model.save_pretrained(job["folder"])
    memory = None
    print("{}", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        ids = torch.tensor([request["ids"]])
        with torch.inference_mode():
            hidden, memory = model.transformer(ids[:, :-1], mems=memory, return_dict=False)
            if request["task"] == "score":
                # Its head drops the last state and the first label, so add a state to drop.
                padded = torch.cat([hidden, hidden[:, -1:]], dim=1)
                result = model.crit(padded, ids, keep_order=True)
            else:
                result = torch.multinomial(model.crit(hidden[:, -1:]).exp(), 1)
        print(json.dumps(result.flatten().tolist()), flush=True)


if __name__ == "__main__":
    main()
