"""Checkpoints of every family, read into one form."""

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.load import load_checkpoint, save_checkpoint
from txl_export.checkpoints.presets import preset_config, preset_names, random_checkpoint

__all__ = [
    "Checkpoint",
    "load_checkpoint",
    "preset_config",
    "preset_names",
    "random_checkpoint",
    "save_checkpoint",
]
