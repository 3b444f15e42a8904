"""One description of a Transformer-XL, whichever implementation trained it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from txl_export import limits
from txl_export.errors import InputError
from txl_export.limits import check_range

Projection = Literal["none", "tied", "own"]


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    n_layers: int
    d_model: int
    n_heads: int
    d_head: int
    d_inner: int

    # Adaptive embedding and softmax. Cluster i has width d_embed // div_val**i. The embedding has
    # one table for all clusters if div_val is 1, and one for each otherwise.
    cutoffs: tuple[int, ...] = ()
    d_embed: int = 0  # 0 means d_model
    div_val: int = 1
    tie_weights: bool = True
    embed_projections: tuple[bool, ...] = ()  # per table; empty means upstream's default
    output_projections: tuple[Projection, ...] = ()  # per cluster; "tied" is the embedding's

    pre_norm: bool = False
    norm_eps: float = 1e-5
    untied_biases: bool = False  # u and v for each layer

    # Where the upstream implementations silently disagree.
    reversed_clusters: bool = False  # tail i is head column -i, not cutoffs[0] + i - 1
    inclusive_window: bool = False  # same_length shows distances <= mem_len, not < mem_len
    zero_start: bool = False  # a stream starts by attending to mem_len zero states

    # Lengths change no weight, so they can be chosen afresh for deployment.
    segment_len: int = 64
    mem_len: int = 64
    clamp_len: int = -1  # a clamp applies when above 0
    same_length: bool = False

    def __post_init__(self) -> None:
        self._set("d_embed", self.d_embed or self.d_model)
        self._check_scalars()
        self._set("clamp_len", self.clamp_len if self.clamp_len > 0 else -1)
        self._check_clusters()
        self._check_projections()
        check_range("the number of parameters", self.n_parameters, 1, limits.MAX_PARAMETERS)

    @property
    def clusters(self) -> list[range]:
        """The ids in each cluster; the first is the shortlist."""
        return [range(low, high) for low, high in pairwise((0, *self.cutoffs, self.vocab_size))]

    @property
    def tables(self) -> list[range]:
        """The ids in each embedding table."""
        return [range(self.vocab_size)] if self.div_val == 1 else self.clusters

    def table_of(self, cluster: int) -> int:
        return 0 if self.div_val == 1 else cluster

    def width_of(self, cluster: int) -> int:
        return int(self.d_embed // self.div_val**cluster)

    @property
    def d_attention(self) -> int:
        return self.n_heads * self.d_head

    @property
    def reach(self) -> int:
        """How many tokens before a segment its first query can see."""
        return self.mem_len - (self.same_length and not self.inclusive_window)

    @property
    def n_parameters(self) -> int:
        """As the reference model counts them: a tied weight counts once."""
        # After the matrices come the two norms and the feed-forward biases.
        layer = self.d_model * (5 * self.d_attention + 2 * self.d_inner + 5) + self.d_inner
        u_and_v = 2 * self.d_attention * (self.n_layers if self.untied_biases else 1)
        words = sum(len(ids) * self.width_of(i) for i, ids in enumerate(self.clusters))
        widths = [self.width_of(i) for i, used in enumerate(self.embed_projections) if used]
        widths += [self.width_of(i) for i, p in enumerate(self.output_projections) if p == "own"]
        tables = words * (2 - self.tie_weights) + self.d_model * sum(widths)
        biases_and_tails = self.vocab_size + len(self.cutoffs) * (self.d_embed + 1)
        return self.n_layers * layer + u_and_v + tables + biases_and_tails

    def with_lengths(
        self,
        segment_len: int | None = None,
        mem_len: int | None = None,
        clamp_len: int | None = None,
        same_length: bool | None = None,
    ) -> ModelConfig:
        """A copy with the lengths that are given; the others stay."""
        given: dict[str, Any] = {
            "segment_len": segment_len,
            "mem_len": mem_len,
            "clamp_len": clamp_len,
            "same_length": same_length,
        }
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ModelConfig:
        if not isinstance(values, Mapping):
            raise InputError("the model config is not a JSON object; restore the file")
        fields = dataclasses.fields(cls)
        if unknown := sorted(set(values) - {field.name for field in fields}):
            raise InputError(f"the model config has an unknown key {unknown[0]!r}; remove it")
        for field in fields:
            if field.default is dataclasses.MISSING and field.name not in values:
                raise InputError(f"the model config lacks {field.name!r}; add it")
        return cls(**values)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_scalars(self) -> None:
        for name, (low, high) in _RANGES.items():
            self._set(name, check_range(name, getattr(self, name), low, high))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool) and not isinstance(value, bool):
                raise InputError(f"{field.name} is {value!r}; give true or false")
            if isinstance(field.default, tuple):
                if not isinstance(value, list | tuple):
                    raise InputError(f"{field.name} is {value!r}; give a list")
                self._set(field.name, tuple(value))
        if not isinstance(self.norm_eps, int | float) or not 0 < self.norm_eps < math.inf:
            raise InputError(f"norm_eps is {self.norm_eps!r}; give a small positive number")
        if self.d_model % 2:
            raise InputError(f"d_model is {self.d_model}; sines and cosines need an even width")
        if self.same_length and self.mem_len == 0:
            raise InputError(
                "same_length with mem_len 0 leaves nothing to attend to; "
                "raise --mem-len or give --no-same-length"
            )

    def _check_clusters(self) -> None:
        check_range("the number of cutoffs", len(self.cutoffs), 0, limits.MAX_CLUSTERS - 1)
        last_id = self.vocab_size - 1
        self._set("cutoffs", tuple(check_range("a cutoff", c, 1, last_id) for c in self.cutoffs))
        if not all(self.clusters):
            raise InputError(f"cutoffs are {list(self.cutoffs)}; give them in increasing order")
        if self.width_of(len(self.cutoffs)) == 0:
            raise InputError(f"div_val {self.div_val} leaves the last cluster no width; lower it")

    def _check_projections(self) -> None:
        projected = self.div_val > 1 or self.d_embed != self.d_model
        if not self.embed_projections:
            self._set("embed_projections", (projected,) * len(self.tables))
        if not self.output_projections:
            self._set("output_projections", ("own" if projected else "none",) * len(self.clusters))
        if len(self.embed_projections) != len(self.tables):
            raise InputError(f"embed_projections needs {len(self.tables)} entries, one per table")
        if len(self.output_projections) != len(self.clusters):
            raise InputError(f"output_projections needs {len(self.clusters)}, one per cluster")
        for cluster, output in enumerate(self.output_projections):
            embed = self.embed_projections[self.table_of(cluster)]
            if output not in ("none", "tied", "own") or (output == "tied" and not embed):
                raise InputError(
                    f"output projection {cluster} is {output!r}; give 'none', 'own', or 'tied' "
                    "where the embedding has a projection"
                )
            if self.width_of(cluster) != self.d_model and (output == "none" or not embed):
                raise InputError(f"cluster {cluster} is not d_model wide; give it projections")


_RANGES = {
    "vocab_size": (1, limits.MAX_VOCAB),
    "n_layers": (1, limits.MAX_LAYERS),
    "d_model": (2, limits.MAX_WIDTH),
    "n_heads": (1, limits.MAX_HEADS),
    "d_head": (1, limits.MAX_WIDTH),
    "d_inner": (1, limits.MAX_WIDTH),
    "d_embed": (1, limits.MAX_WIDTH),
    "div_val": (1, limits.MAX_WIDTH),
    "segment_len": (1, limits.MAX_SEGMENT_LEN),
    "mem_len": (0, limits.MAX_MEM_LEN),
    "clamp_len": (-1, 2**31 - 1),
}
