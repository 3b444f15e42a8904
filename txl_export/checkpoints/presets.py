"""The published models: their shapes with random weights, and the lengths of their evaluation."""

from collections.abc import Mapping
from typing import Any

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
_LENGTHS = ("segment_len", "mem_len", "clamp_len")
# For each training length of the authors' and NVIDIA's scripts, the lengths that they evaluate at.
_EVALUATION = {
    **dict.fromkeys((150, 192), (64, 640, 400)),
    32: (32, 128, -1),
    384: (128, 1600, 1000),
    512: (80, 2100, 820),
    768: (128, 3800, 1000),
}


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


def evaluation_lengths(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the lengths to deploy at in place of those of training, apart from those given."""
    config, memory = checkpoint.config, given.get("mem_len")
    if checkpoint.lengths == "evaluation":
        return {}
    if checkpoint.family == "xlnet" or config.bidirectional:  # a document is one segment
        return {"mem_len": 0} if "max_length" in checkpoint.task else {}
    if checkpoint.lengths == "unknown":
        shape = ("n_layers", "d_model", "vocab_size")
        for name, preset in read_json(resources.PRESETS).items():
            if name != "base" and all(preset[key] == getattr(config, key) for key in shape):
                return {key: preset[key] for key in _LENGTHS} | {"same_length": memory != 0}
        return {}
    # Asking for the training's segment, or for no more memory than it had, is asking for training's.
    as_trained = given.get("segment_len") == config.segment_len
    as_trained = as_trained if memory is None else memory <= config.mem_len
    has_no_script = checkpoint.family == "fork" or not checkpoint.has_head
    if as_trained or has_no_script or config.same_length or not config.mem_len:
        return {}
    # With other lengths than a script's, every token sees as far as any did in training.
    farthest = config.segment_len + config.mem_len - 1
    clamp = config.clamp_len if config.clamp_len > 0 else farthest
    found = (config.segment_len, farthest + (not config.inclusive_window), clamp)
    if config.segment_len == config.mem_len and config.clamp_len < 0:
        found = _EVALUATION.get(config.mem_len, found)
    return dict(zip(_LENGTHS, found, strict=True), same_length=True)
