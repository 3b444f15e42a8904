"""A model that only the user's map describes. It has the conventions of the authors' PyTorch."""

import dataclasses

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import authors_pytorch
from txl_export.checkpoints.name_map import LAYER_PARTS, without_wrappers
from txl_export.checkpoints.settings import Options

NAME = "fork"


def recognises(contents: Contents) -> bool:
    parts = contents.name_map.parts
    return any(
        contents.has(without_wrappers(parts[part]).replace("*", "0"))
        for part in LAYER_PARTS
        if part in parts
    )


def load(contents: Contents, options: Options) -> Checkpoint:
    return dataclasses.replace(authors_pytorch.load(contents, options), family=NAME)
