"""One module for each implementation that writes checkpoints.

To add one, write `recognises(contents)` and `load(contents, options)`, and list the module in
`FAMILIES`. `contents` has the tensors by name, unwrapped and still unread, and `Claims` accounts for
each of them. `remi_xl.py` is a short example.
"""

from typing import Protocol

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import (
    authors_pytorch,
    authors_tensorflow,
    commu,
    huggingface,
    native,
    nvidia,
    remi,
    remi_xl,
    rllib,
    xlnet,
)
from txl_export.checkpoints.settings import Options


class Family(Protocol):
    """One may also have `locate(path) -> Path | None`, to find the weights in its own folders."""

    def recognises(self, contents: Contents) -> bool: ...

    def load(self, contents: Contents, options: Options) -> Checkpoint: ...


# The first that recognises a file loads it. The authors' names are the others' ancestors.
FAMILIES: tuple[Family, ...] = (
    native,
    xlnet,
    rllib,
    remi,
    authors_tensorflow,
    huggingface,
    remi_xl,
    commu,
    nvidia,
    authors_pytorch,
)
