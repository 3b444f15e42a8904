"""Tiny models whose random weights are large enough for every term to matter."""

import torch

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.config import ModelConfig
from txl_export.reference import TransformerXL


def tiny_config(**changes):
    sizes = {
        "vocab_size": 50,
        "n_layers": 2,
        "d_model": 32,
        "n_heads": 2,
        "d_head": 16,
        "d_inner": 64,
    }
    lengths = {"segment_len": 6, "mem_len": 10, "clamp_len": 7, "same_length": True}
    return ModelConfig(**{**sizes, **lengths, **changes})


def tiny_checkpoint(seed=0, tokenizer=None, **changes):
    config = tiny_config(**changes)
    generator = torch.Generator().manual_seed(seed)
    weights = TransformerXL(config).state_dict()
    for name, tensor in weights.items():
        if name != "inv_freq":
            noise = 0.2 * torch.randn(tensor.shape, generator=generator)
            weights[name] = noise + name.endswith("norm.weight")
    return Checkpoint(config, weights, "txl-export", "tiny", "evaluation", tokenizer, True)


def reference_nll(model, tokens, segment_len):
    """The loss of each token after the first, [rows, n - 1], from fresh memory."""
    tokens = torch.as_tensor(tokens)
    losses, memory = [], None
    inputs, targets = tokens[:, :-1].split(segment_len, 1), tokens[:, 1:].split(segment_len, 1)
    with torch.no_grad():
        for segment, target in zip(inputs, targets, strict=True):
            hidden, memory = model(segment, memory)
            losses.append(model.softmax.nll(hidden, target))
    return torch.cat(losses, 1).numpy()
