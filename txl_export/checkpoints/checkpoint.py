"""A loaded model, in the same form whichever family it came from."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import torch

from txl_export.config import ModelConfig
from txl_export.reference import TransformerXL
from txl_export.text.tokenizer import Tokenizer

# What the config's lengths are worth: chosen for evaluation, left over from training, or
# placeholders, because the family records none and the user has to give the memory length.
LengthsOrigin = Literal["evaluation", "training", "unknown"]


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    weights: dict[str, torch.Tensor]  # fp32, under the reference model's names
    family: str
    source: str  # what to give `load_checkpoint` to get this again
    lengths: LengthsOrigin
    tokenizer: Tokenizer | None = None
    random_weights: bool = False
    notes: tuple[str, ...] = ()  # what the user should know about how it was read
    has_head: bool = True  # if not, hidden states are exact but probabilities mean nothing
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # what else loading took

    def model(self) -> TransformerXL:
        return TransformerXL.from_weights(self.config, self.weights)

    def with_config(self, config: ModelConfig) -> "Checkpoint":
        return dataclasses.replace(self, config=config)

    def fingerprint(self) -> str:
        """Identifies the weights, whatever file they were stored in."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(name.encode())
            digest.update(self.weights[name].contiguous().numpy().data)
        return digest.hexdigest()


def weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """The names and shapes of a checkpoint's weights."""
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in TransformerXL(config).state_dict().items()}
