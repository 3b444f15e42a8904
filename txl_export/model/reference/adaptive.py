"""Adaptive input embeddings (Baevski and Auli, 2019) and softmax (Grave et al., 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.model import ModelConfig, weight_table


def _parameters(config: ModelConfig, scope: str) -> nn.ParameterDict:
    """Returns the numbered weights that the config calls for under a name."""
    shapes = {k: shape for k, shape in weight_table(config).items() if k.startswith(scope)}
    return nn.ParameterDict({k.removeprefix(scope): torch.empty(s) for k, s in shapes.items()})


class AdaptiveEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tables = _parameters(config, "embedding.tables.")
        self.projections = _parameters(config, "embedding.projections.")

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.tables["0"].new_zeros(*tokens.shape, self.config.d_model)
        for i, ids in enumerate(self.config.tables):
            here = (tokens >= ids.start) & (tokens < ids.stop)
            rows = F.embedding(tokens[here] - ids.start, self.tables[str(i)])
            if str(i) in self.projections:
                rows = F.linear(rows, self.projections[str(i)])
            embedded[here] = rows.to(embedded.dtype)
        return embedded * self.config.d_model**0.5 if self.config.scale_embeddings else embedded


class AdaptiveSoftmax(nn.Module):
    """The head scores the shortlist and each tail cluster as one; a tail shares out its total."""

    def __init__(self, config: ModelConfig, embedding: AdaptiveEmbedding) -> None:
        super().__init__()
        self.config = config
        # In a tuple, so that tied weights aren't registered and saved a second time.
        self._tied = (embedding,)
        self.tables = _parameters(config, "softmax.tables.")
        self.biases = _parameters(config, "softmax.biases.")
        self.projections = _parameters(config, "softmax.projections.")
        if config.cutoffs:
            self.cluster_weight = nn.Parameter(torch.empty(len(config.cutoffs), config.d_embed))
            self.cluster_bias = nn.Parameter(torch.empty(len(config.cutoffs)))

    def weights_of(self, cluster: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """A cluster's word weights, word biases and projection, with ties resolved."""
        config, (embedding,) = self.config, self._tied
        table = config.table_of(cluster)
        ids, first = config.clusters[cluster], config.tables[table].start
        rows = slice(ids.start - first, ids.stop - first)
        weight = (embedding if config.tie_weights else self).tables[str(table)][rows]
        if config.output_projections[cluster] == "tied":
            projection = embedding.projections[str(table)]
        else:
            projection = self.projections.get(str(cluster))
        return weight, self.biases[str(table)][rows], projection

    def cluster(self, index: int, hidden: Tensor) -> Tensor:
        """Log-probabilities within a cluster. The head's end with the tails' totals, in order."""
        weight, bias, projection = self.weights_of(index)
        if projection is not None:
            hidden = hidden @ projection
        logits = F.linear(hidden, weight, bias)
        if index == 0 and self.config.cutoffs:
            tails = F.linear(hidden, self.cluster_weight, self.cluster_bias)
            logits = torch.cat(
                [logits, tails.flip(-1) if self.config.reversed_clusters else tails], -1
            )
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Returns the full distribution, [..., vocab_size]."""
        head = self.cluster(0, hidden)
        shortlist = len(self.config.clusters[0])
        tails = [
            head[..., shortlist + i, None] + self.cluster(i + 1, hidden)
            for i in range(len(self.config.cutoffs))
        ]
        return torch.cat([head[..., :shortlist], *tails], dim=-1)

    def nll(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's loss in nats, from the head and the target's own cluster alone."""
        head = self.cluster(0, hidden)
        shortlist = len(self.config.clusters[0])
        log_probs = head.gather(-1, targets.clamp(max=shortlist - 1)[..., None])[..., 0].clone()
        for i, ids in enumerate(self.config.clusters[1:]):
            here = (targets >= ids.start) & (targets < ids.stop)
            if here.any():
                tail = self.cluster(i + 1, hidden[here])
                within = tail.gather(1, targets[here, None] - ids.start)
                log_probs[here] = head[..., shortlist + i][here] + within[:, 0]
        return -log_probs
