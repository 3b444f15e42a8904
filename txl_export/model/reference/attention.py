"""Relative positional attention (Dai et al., 2019, section 3.3)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.model import ModelConfig


def inverse_frequencies(d_model: int) -> Tensor:
    return 1 / 10000 ** (torch.arange(0, d_model, 2, dtype=torch.float32, device="cpu") / d_model)


def sinusoids(distances: Tensor, inv_freq: Tensor) -> Tensor:
    """The paper's R, [distances, d_model]: all sines, then all cosines."""
    # Half precision can't count past 2,048, so angles are at least fp32.
    wide = torch.promote_types(inv_freq.dtype, torch.float32)
    angles = torch.outer(distances.to(wide), inv_freq.to(wide))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def relative_shift(scores: Tensor) -> Tensor:
    """Turn scores by falling distance into scores by key (the paper's appendix B).

    Entries for keys after the query are meaningless and must be masked.
    """
    *batch, queries, keys = scores.shape
    padded = F.pad(scores, (1, 0)).view(*batch, keys + 1, queries)
    return padded[..., 1:, :].reshape(*batch, queries, keys)


def two_way_shift(scores: Tensor) -> Tensor:
    """The same, for distances that fall on past 0 to 1 - queries (Yang et al., 2019)."""
    *batch, queries, distances = scores.shape
    keys = torch.arange(distances - queries + 1, device=scores.device)
    own_start = torch.arange(queries, device=scores.device).flip(0)
    return scores.gather(-1, (own_start[:, None] + keys).expand(*batch, -1, -1))


class RelativeAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.scale = config.d_head**-0.5
        self.query = nn.Linear(config.d_model, config.d_attention, bias=False)
        self.key_value = nn.Linear(config.d_model, 2 * config.d_attention, bias=False)
        self.position = nn.Linear(config.d_model, config.d_attention, bias=False)
        self.output = nn.Linear(config.d_attention, config.d_model, bias=config.attention_bias)
        self.shift = two_way_shift if config.bidirectional else relative_shift
        if config.token_types:  # for a key of the query's own type, then for one of another
            self.type_embedding = nn.Parameter(torch.empty(2, config.n_heads, config.d_head))

    def forward(
        self,
        context: Tensor,  # [batch, keys, d_model]: the memory, then the segment
        positions: Tensor,  # [distances, d_model]: R, from distance keys - 1 downwards
        u: Tensor,  # [heads, d_head]
        v: Tensor,  # [heads, d_head]
        masked: Tensor,  # [queries, keys]
        types: tuple[Tensor, Tensor] | None = None,  # their bias, and which pairs' types differ
    ) -> Tensor:
        q = self._heads(self.query(context[:, -len(masked) :]))
        k, values = map(self._heads, self.key_value(context).chunk(2, dim=-1))
        r = self._heads(self.position(positions))

        content = (q + u[:, None]) @ k.mT  # terms (a) and (c)
        position = self.shift((q + v[:, None]) @ r.mT)  # terms (b) and (d)
        if types is not None:
            bias, differ = types
            same, other = ((q + bias[:, None]) * self.type_embedding[:, None, :, None]).sum(-1)
            content = content + torch.where(differ[:, None], other[..., None], same[..., None])
        scores = ((content + position) * self.scale).masked_fill_(masked, -torch.inf)
        attended = scores.softmax(dim=-1) @ values
        return self.output(attended.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        """[..., length, heads * d_head] to [..., heads, length, d_head]."""
        return x.unflatten(-1, (self.n_heads, -1)).transpose(-3, -2)
