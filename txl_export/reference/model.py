"""Segment-level recurrence (Dai et al., 2019, section 3.2)."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from txl_export.config import ModelConfig
from txl_export.reference.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_export.reference.attention import RelativeAttention, inverse_frequencies, sinusoids


class FeedForward(nn.Module):
    """The position-wise network, with its residual connection and norm."""

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.expand = nn.Linear(config.d_model, config.d_inner)
        self.contract = nn.Linear(config.d_inner, config.d_model)
        self.norm = nn.LayerNorm(config.d_model, config.norm_eps)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.expand(self.norm(x) if self.pre_norm else x).relu()
        x = x + self.dropout(self.contract(inner))
        return x if self.pre_norm else self.norm(x)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.attention = RelativeAttention(config)
        self.norm = nn.LayerNorm(config.d_model, config.norm_eps)
        self.feed_forward = FeedForward(config, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, context: Tensor, positions: Tensor, u: Tensor, v: Tensor, masked: Tensor
    ) -> Tensor:
        normed = self.norm(context) if self.pre_norm else context
        x = context[:, -len(masked) :] + self.dropout(
            self.attention(normed, positions, u, v, masked)
        )
        return self.feed_forward(x if self.pre_norm else self.norm(x))


class TransformerXL(nn.Module):
    inv_freq: Tensor

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embedding = AdaptiveEmbedding(config)
        self.layers = nn.ModuleList(Layer(config, dropout) for _ in range(config.n_layers))
        self.softmax = AdaptiveSoftmax(config, self.embedding)
        biases = (config.n_layers if config.untied_biases else 1, config.n_heads, config.d_head)
        self.content_bias = nn.Parameter(torch.empty(biases))  # the paper's u
        self.position_bias = nn.Parameter(torch.empty(biases))  # the paper's v
        # Saved with the weights: a half-precision model was trained with the rounded values.
        self.register_buffer("inv_freq", inverse_frequencies(config.d_model))
        if not self.content_bias.is_meta:
            initialise(self)

    @classmethod
    def from_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> TransformerXL:
        """A model for inference that uses these tensors without copying them."""
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict(weights, assign=True)
        return model.eval().requires_grad_(False)

    def fresh_memory(self, batch: int) -> list[Tensor]:
        config = self.config
        length = config.mem_len if config.zero_start else 0
        return [self.content_bias.new_zeros(batch, length, config.d_model) for _ in self.layers]

    def biases_of(self, layer: int) -> tuple[Tensor, Tensor]:
        index = layer if self.config.untied_biases else 0
        return self.content_bias[index], self.position_bias[index]

    def forward(
        self, segment: Tensor, memory: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Read ids [batch, length], or their embeddings; return hidden states and the new memory.

        The memory holds each layer's most recent inputs, [batch, at most mem_len, d_model].
        """
        config = self.config
        x = segment if segment.is_floating_point() else self.embedding(segment)
        if memory is None:
            memory = self.fresh_memory(len(x))

        remembered = memory[0].shape[1]
        keys = torch.arange(remembered + x.shape[1], device=x.device)
        distance = keys[remembered:, None] - keys  # [queries, keys]
        masked = distance < 0
        if config.same_length:
            masked |= distance >= config.mem_len + config.inclusive_window
        falling = keys.flip(0).clamp(max=config.clamp_len) if config.clamp_len > 0 else keys.flip(0)
        positions = sinusoids(falling, self.inv_freq).to(x.dtype)

        new_memory = []
        for index, layer in enumerate(self.layers):
            context = torch.cat([memory[index].detach(), x], dim=1)
            new_memory.append(context[:, max(0, len(keys) - config.mem_len) :].detach())
            x = layer(context, positions, *self.biases_of(index), masked)
        return x, new_memory


@torch.no_grad()
def initialise(model: nn.Module, std: float = 0.02) -> None:
    """The paper's scheme: normal matrices, zero biases, norms at one."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=std)
        else:
            parameter.fill_(1.0 if name.endswith("norm.weight") else 0.0)
