"""One module for each implementation that writes checkpoints."""

from typing import Protocol

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import (
    authors_pytorch,
    authors_tensorflow,
    huggingface,
    native,
    nvidia,
)
from txl_export.checkpoints.settings import Options


class Family(Protocol):
    def recognises(self, contents: Contents) -> bool: ...

    def load(self, contents: Contents, options: Options) -> Checkpoint: ...


# The first that recognises a file loads it. The authors' names are the others' ancestors.
FAMILIES: tuple[Family, ...] = (native, authors_tensorflow, nvidia, huggingface, authors_pytorch)
