"""The paper's baseline: absolute positions and no memory, so each token recomputes a window."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.model import ModelConfig
from txl_export.model.reference.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_export.model.reference.attention import inverse_frequencies, sinusoids
from txl_export.model.reference.model import FeedForward, initialise


class VanillaLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.query = nn.Linear(config.d_model, config.d_attention, bias=False)
        self.key_value = nn.Linear(config.d_model, 2 * config.d_attention, bias=False)
        self.output = nn.Linear(config.d_attention, config.d_model, bias=False)
        self.norm = nn.LayerNorm(config.d_model, config.norm_eps)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, last_only: bool) -> Tensor:
        normed = self.norm(x) if self.config.pre_norm else x
        wanted = slice(-1 if last_only else 0, None)
        q, k, v = (
            part.unflatten(-1, (self.config.n_heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, wanted]), *self.key_value(normed).chunk(2, dim=-1))
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=not last_only)
        x = x[:, wanted] + self.output(attended.transpose(1, 2).flatten(2))
        return self.feed_forward(x if self.config.pre_norm else self.norm(x))


class VanillaTransformer(nn.Module):
    """It has a Transformer-XL's sizes, less the relative position weights."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = AdaptiveEmbedding(config)
        self.layers = nn.ModuleList(VanillaLayer(config) for _ in range(config.n_layers))
        self.softmax = AdaptiveSoftmax(config, self.embedding)
        initialise(self)

    def forward(self, window: Tensor, last_only: bool = False) -> Tensor:
        """Hidden states for ids [batch, length]. Evaluation needs only the last of them."""
        x = self.embedding(window)
        frequencies = inverse_frequencies(self.config.d_model).to(x.device)
        x = x + sinusoids(torch.arange(x.shape[1], device=x.device), frequencies).to(x.dtype)
        for layer in self.layers:
            x = layer(x, last_only and layer is self.layers[-1])
        return x

    def next_log_probs(self, history: Tensor, window: int) -> Tensor:
        """The distribution after ids [batch, n], from the last `window` of them."""
        return self.softmax.log_probs(self(history[:, -window:], last_only=True)[:, 0])
