"""From what the user names to a checkpoint."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from txl_export import resources
from txl_export.checkpoints import native
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.presets import preset_config, random_checkpoint

UNKNOWN_LENGTHS_HINT = "a TensorFlow checkpoint doesn't record its memory length; give --mem-len"


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    vocab: Path | None = None,
    config: Path | None = None,
    overrides: Mapping[str, object] | None = None,
    corpus: str | None = None,
) -> Checkpoint:
    name = os.fspath(source)
    if Path(name).exists():
        return native.load(Path(name).absolute())
    if name == "demo":
        return dataclasses.replace(native.load(resources.DEMO_CHECKPOINT), source=name)
    return dataclasses.replace(random_checkpoint(preset_config(name)), source=name)
