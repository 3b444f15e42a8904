"""Checkpoints of every family, read into one form."""

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.load import UNKNOWN_LENGTHS_HINT, load_checkpoint
from txl_export.checkpoints.presets import preset_config, preset_names, random_checkpoint
from txl_export.checkpoints.save import save_checkpoint

__all__ = [
    "UNKNOWN_LENGTHS_HINT",
    "Checkpoint",
    "load_checkpoint",
    "preset_config",
    "preset_names",
    "random_checkpoint",
    "save_checkpoint",
]
