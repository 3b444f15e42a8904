"""Segment-level recurrence (Dai et al., 2019, section 3.2)."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.model import ModelConfig
from txl_export.model.reference.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_export.model.reference.attention import RelativeAttention, inverse_frequencies, sinusoids
from txl_export.model.reference.blocks import ACTIVATIONS, Chain, Gate, Sum


class FeedForward(nn.Module):
    """The position-wise network, with its residual connection and norm."""

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.expand = nn.Linear(config.d_model, config.d_inner)
        self.contract = nn.Linear(config.d_inner, config.d_model)
        self.norm = nn.LayerNorm(config.d_model, config.norm_eps)
        self.gate = Gate(config.d_model) if config.gated else Sum()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        inner = self.expand(self.norm(x) if config.pre_norm else x)
        y = self.contract(ACTIVATIONS[config.activation](inner))
        x = self.gate(x, self.dropout(y.relu() if config.feed_forward_relu else y))
        return x if config.pre_norm else self.norm(x)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        self.pre_norm, self.relu = config.pre_norm, config.attention_relu
        self.attention = RelativeAttention(config)
        self.norm = nn.LayerNorm(config.d_model, config.norm_eps)
        self.gate = Gate(config.d_model) if config.gated else Sum()
        self.feed_forward = FeedForward(config, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        context: Tensor,
        positions: Tensor,
        u: Tensor,
        v: Tensor,
        masked: Tensor,
        types: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        normed = self.norm(context) if self.pre_norm else context
        y = self.attention(normed, positions, u, v, masked, types)
        x = self.gate(context[:, -len(masked) :], self.dropout(y.relu() if self.relu else y))
        return self.feed_forward(x if self.pre_norm else self.norm(x))


class TransformerXL(nn.Module):
    """The PyTorch reference. It has an `embedding` and a `softmax` where its config calls for them."""

    inv_freq: Tensor

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        if config.vocab_size:
            self.embedding = AdaptiveEmbedding(config)
        self.inputs = Chain(config.input_layers)
        self.layers = nn.ModuleList(Layer(config, dropout) for _ in range(config.n_layers))
        self.final_norm = (
            nn.LayerNorm(config.d_model, config.norm_eps) if config.final_norm else nn.Identity()
        )
        if config.has_softmax:
            self.softmax = AdaptiveSoftmax(config, self.embedding)
        self.outputs = Chain(config.output_layers)
        biases = (config.n_layers if config.untied_biases else 1, config.n_heads, config.d_head)
        self.content_bias = nn.Parameter(torch.empty(biases))  # the paper's u
        self.position_bias = nn.Parameter(torch.empty(biases))  # the paper's v
        if config.token_types:
            self.type_bias = nn.Parameter(torch.empty(biases))
        # Saved with the weights: a half-precision model was trained with the rounded values.
        self.register_buffer("inv_freq", inverse_frequencies(config.d_model))
        if not self.content_bias.is_meta:
            initialise(self)

    @classmethod
    def from_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> TransformerXL:
        """Returns a model for inference that uses these tensors without copying them."""
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict(weights, assign=True)
        return model.eval().requires_grad_(False)

    def fresh_memory(self, batch: int) -> list[Tensor]:
        """Returns each layer's memory at the start of a stream."""
        config = self.config
        length = config.mem_len if config.zero_start else 0
        return [self.content_bias.new_zeros(batch, length, config.d_model) for _ in self.layers]

    def biases_of(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns a layer's u and v."""
        index = layer if self.config.untied_biases else 0
        return self.content_bias[index], self.position_bias[index]

    def type_bias_of(self, layer: int) -> Tensor:
        """Returns the bias that a layer adds to its queries for the term of token types."""
        return self.type_bias[layer if self.config.untied_biases else 0]

    def forward(
        self, segment: Tensor, memory: list[Tensor] | None = None, token_types: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Reads ids [batch, length], or vectors, and returns the last values and the new memory.

        The last values come after the final norm and the dense output layers, if there are any.
        The memory holds each layer's most recent inputs, [batch, at most mem_len, d_model].
        Token types are [batch, length], and 0 if not given. All of the memory counts as type 0.
        """
        config = self.config
        x = self.inputs(segment) if segment.is_floating_point() else self.embedding(segment)
        if memory is None:
            memory = self.fresh_memory(len(x))

        remembered, length = memory[0].shape[1], x.shape[1]
        keys = torch.arange(remembered + length, device=x.device)
        distance = keys[remembered:, None] - keys  # [queries, keys]
        nearest = 1 - length if config.bidirectional else 0
        masked = distance < nearest
        if config.same_length:
            masked |= distance >= config.mem_len + config.inclusive_window
        falling = torch.arange(len(keys) - 1, nearest - 1, -1, device=x.device)
        if config.clamp_len > 0:
            falling = falling.clamp(-config.clamp_len, config.clamp_len)
        positions = sinusoids(falling, self.inv_freq).to(x.dtype)
        differ = None
        if config.token_types and token_types is not None:
            differ = token_types[:, :, None] != F.pad(token_types, (remembered, 0))[:, None]

        new_memory = []
        for index, layer in enumerate(self.layers):
            context = torch.cat([memory[index].detach(), x], dim=1)
            new_memory.append(context[:, max(0, len(keys) - config.mem_len) :].detach())
            types = None if differ is None else (self.type_bias_of(index), differ)
            x = layer(context, positions, *self.biases_of(index), masked, types)
        return self.outputs(self.final_norm(x)), new_memory


@torch.no_grad()
def initialise(model: nn.Module, std: float = 0.02) -> None:
    """The paper's scheme: normal matrices, zero biases, norms at one."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=std)
        else:
            parameter.fill_(1.0 if name.endswith("norm.weight") else 0.0)
