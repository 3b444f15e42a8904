"""The published models' shapes with seeded random weights, for timing."""

import torch

from txl_export import limits, resources
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.settings import Settings, build_config
from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.model.reference.attention import inverse_frequencies
from txl_export.storage.jsonfile import read_json
from txl_export.text import ByteTokenizer

_STD = 0.02


def preset_names() -> list[str]:
    return list(read_json(resources.PRESETS))


def preset_config(name: str, changes: Settings | None = None) -> ModelConfig:
    presets = read_json(resources.PRESETS)
    if name not in presets:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(presets)}")
    return build_config(presets[name] | (changes or {}))


def random_checkpoint(config: ModelConfig, seed: int = 0) -> Checkpoint:
    """Weights as at the start of training. A vocabulary of 256 is taken to be bytes."""
    limits.check_fits("this model", 4 * config.n_parameters, "choose a smaller one")
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in weight_table(config).items():
        if name == "inv_freq":
            weights[name] = inverse_frequencies(config.d_model)
        elif len(shape) > 1:
            weights[name] = torch.empty(shape).normal_(std=_STD, generator=generator)
        else:
            weights[name] = torch.full(shape, float(name.endswith("norm.weight")))
    tokenizer = ByteTokenizer() if config.vocab_size == 256 else None
    has_head = config.predicts_tokens
    return Checkpoint(
        config, weights, "preset", "random", "evaluation", tokenizer, True, (), has_head
    )
