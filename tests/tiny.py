"""Tiny models whose random weights are large enough for every term to matter."""

import torch

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.model import ModelConfig
from txl_export.model.reference import TransformerXL

# A model of each kind that the options exist for, as changes for `tiny_checkpoint`.
FORK = {"activation": "gelu_tanh", "pre_norm": True, "final_norm": True, "attention_bias": True}
XLNET = {
    "activation": "gelu",
    "scale_embeddings": False,
    "untied_biases": True,
    "same_length": False,
    "bidirectional": True,
    "token_types": True,
    "clamp_len": 4,
    "output_widths": (32, 3),
    "output_activations": ("tanh", "none"),
}
AGENT = {
    "vocab_size": 0,
    "pre_norm": True,
    "zero_start": True,
    "same_length": False,
    "gated": True,
    "attention_relu": True,
    "feed_forward_relu": True,
    "d_input": 5,
    "side_inputs": 2,
    "input_widths": (24, 32),
    "input_activations": ("tanh", "none"),
    "output_widths": (4,),
    "output_activations": ("none",),
    "output_names": ("logits", "value"),
    "output_sizes": (3, 1),
}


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
    return Checkpoint(
        config,
        weights,
        "txl-export",
        "tiny",
        "evaluation",
        tokenizer,
        True,
        has_head=config.predicts_tokens,
    )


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
