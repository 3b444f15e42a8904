"""A loaded model, in the same form whichever family it came from."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from txl_export.errors import InputError
from txl_export.model import ModelConfig, weight_table
from txl_export.model.reference import TransformerXL
from txl_export.text.tokenizer import Tokenizer

LENGTHS = ("segment_len", "mem_len", "clamp_len", "same_length")

# What the config's lengths are worth: chosen for evaluation, left over from training, or
# placeholders, because the family records none and the user has to give the memory length.
LengthsOrigin = Literal["evaluation", "training", "unknown"]


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, weights and tokenizer, as `load_checkpoint` gives them."""

    config: ModelConfig
    weights: dict[str, torch.Tensor]  # fp32, under the reference model's names
    family: str
    source: str  # what to give `load_checkpoint` to get this again
    lengths: LengthsOrigin
    tokenizer: Tokenizer | None = None
    random_weights: bool = False
    notes: tuple[str, ...] = ()  # what the user should know about how it was read
    has_head: bool = True  # if not, hidden states are exact but probabilities mean nothing
    options: dict[str, Any] = field(default_factory=dict)  # what else loading took
    task: dict[str, Any] = field(default_factory=dict)  # labels and such, as JSON
    host_weights: dict[str, torch.Tensor] = field(default_factory=dict)  # of the task's steps
    guessed: tuple[str, ...] = ()  # settings that nothing states, which export won't take on trust

    def model(self) -> TransformerXL:
        """Returns the PyTorch reference, which shares these weights."""
        return TransformerXL.from_weights(self.config, self.weights)

    def with_config(self, config: ModelConfig) -> "Checkpoint":
        """Returns a copy with other settings, such as other lengths, which an export then keeps."""
        deciding = ("mem_len",) if self.lengths == "unknown" else LENGTHS
        is_chosen = any(getattr(config, name) != getattr(self.config, name) for name in deciding)
        return replace(self, config=config, lengths="evaluation" if is_chosen else self.lengths)

    def check(self) -> None:
        """Refuses weights that were built or edited in memory and that no file would pass with."""
        shapes = weight_table(self.config)
        if odd := sorted(shapes.keys() ^ self.weights.keys()):
            problem = "lacks" if odd[0] in shapes else "has no use for"
            raise InputError(f"this checkpoint {problem} the weight {odd[0]!r}; mend its config")
        for name, tensor in self.weights.items():
            if tensor.shape != shapes[name] or not tensor.is_floating_point():
                raise InputError(
                    f"the weight {name!r} is {tensor.dtype} {list(tensor.shape)}; "
                    f"give floats of shape {list(shapes[name])}"
                )
            check_finite(tensor, f"the weight {name!r}")

    def fingerprint(self) -> str:
        """Identifies the weights, whatever file they were stored in."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(name.encode())
            digest.update(self.weights[name].contiguous().numpy().data)
        return digest.hexdigest()


def check_finite(tensor: torch.Tensor, name: str) -> None:
    # The extremes show any NaN or infinity, and need no second tensor of this size.
    if not torch.stack(tensor.detach().aminmax()).isfinite().all():
        raise InputError(
            f"{name} holds NaN or infinity, as after training diverges; give an earlier checkpoint"
        )
