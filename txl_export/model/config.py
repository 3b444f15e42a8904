"""A model's sizes, its layer, its two ends and its lengths."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, get_args

from txl_export import limits
from txl_export.errors import InputError
from txl_export.limits import check_choice, check_range
from txl_export.model.weights import weight_table

Projection = Literal["none", "tied", "own"]
Activation = Literal["relu", "gelu", "gelu_tanh"]
DenseActivation = Literal["none", "relu", "gelu", "gelu_tanh", "tanh"]

INT4_BLOCK = 64  # inputs that share a scale: the fewest that TensorRT takes


@dataclass(frozen=True)
class Dense:
    """activation(x W + b)"""

    inputs: int
    outputs: int
    activation: DenseActivation
    side: int = 0  # how many of its last inputs are the last columns of the chain's own input


@dataclass(frozen=True)
class ModelConfig:
    """A model's sizes, conventions, lengths and layer options. Making one checks them all."""

    vocab_size: int  # 0 for a model that reads vectors and has no vocabulary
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

    # From here on, the options: how a fork or a descendant differs from the paper's model.
    activation: Activation = "relu"  # inside the feed-forward network
    attention_bias: bool = False  # on attention's output
    attention_relu: bool = False  # on a branch's output, before it joins the stream
    feed_forward_relu: bool = False
    gated: bool = False  # a GRU gate in place of each residual sum
    final_norm: bool = False
    scale_embeddings: bool = True  # by sqrt(d_model)
    bidirectional: bool = False  # a query also sees the rest of its segment
    token_types: bool = False  # scores depend on whether two tokens have the same type

    # Dense layers in place of the embedding, from vectors of d_input to d_model, and in place of
    # the softmax, at every position. Each layer has a width (its output's) and an activation.
    d_input: int = 0
    side_inputs: int = 0  # the last of those columns, which go straight to the last input layer
    input_widths: tuple[int, ...] = ()
    input_activations: tuple[DenseActivation, ...] = ()
    output_widths: tuple[int, ...] = ()
    output_activations: tuple[DenseActivation, ...] = ()
    output_names: tuple[str, ...] = ()  # for runs of the last columns, such as logits and value
    output_sizes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._set("d_embed", self.d_embed or self.d_model)
        self._check_scalars()
        self._set("clamp_len", self.clamp_len if self.clamp_len > 0 else -1)
        self._check_ends()
        self._check_clusters()
        self._check_projections()
        check_range("the number of parameters", self.n_parameters, 1, limits.MAX_PARAMETERS)

    @property
    def clusters(self) -> list[range]:
        """The ids in each cluster; the first is the shortlist."""
        bounds = (0, *self.cutoffs, self.vocab_size) if self.vocab_size else ()
        return [range(low, high) for low, high in pairwise(bounds)]

    @property
    def tables(self) -> list[range]:
        """The ids in each embedding table."""
        return [range(self.vocab_size)] if self.div_val == 1 and self.cutoffs else self.clusters

    def table_of(self, cluster: int) -> int:
        """Returns the number of the embedding table that holds a cluster's ids."""
        return 0 if self.div_val == 1 else cluster

    def width_of(self, cluster: int) -> int:
        """Returns the width of a cluster's embeddings."""
        return int(self.d_embed // self.div_val**cluster)

    @property
    def d_attention(self) -> int:
        """The width of all the heads together."""
        return self.n_heads * self.d_head

    @property
    def reach(self) -> int:
        """How many tokens before a segment its first query can see."""
        return self.mem_len - (self.same_length and not self.inclusive_window)

    @property
    def has_softmax(self) -> bool:
        """Whether the model ends in a softmax over its vocabulary."""
        return self.vocab_size > 0 and not self.output_widths

    @property
    def predicts_tokens(self) -> bool:
        """A model that sees the next token has nothing to predict."""
        return self.has_softmax and not self.bidirectional

    @property
    def input_layers(self) -> list[Dense]:
        """The dense layers that stand in place of the embedding."""
        widths, activations = self.input_widths, self.input_activations
        return _chain("input", self.d_input, widths, activations, self.side_inputs)

    @property
    def output_layers(self) -> list[Dense]:
        """The dense layers that stand in place of the softmax."""
        return _chain("output", self.d_model, self.output_widths, self.output_activations)

    @property
    def input_width(self) -> int:
        """The width of the vectors that the model reads in place of ids."""
        return self.d_input or self.d_model

    @property
    def hidden_width(self) -> int:
        """The width of the model's last values at each position, short of any softmax."""
        return self.output_widths[-1] if self.output_widths else self.d_model

    @property
    def named_outputs(self) -> dict[str, slice]:
        """Where each named output lies among those values."""
        return _named_columns(self.output_names, self.output_sizes, self.hidden_width)

    @property
    def n_parameters(self) -> int:
        """A tied weight counts once, and the frequencies aren't learnt."""
        return sum(math.prod(s) for name, s in weight_table(self).items() if name != "inv_freq")

    def options(self) -> dict[str, Any]:
        """Returns the layer options that aren't at their defaults. Saved states hash this."""
        values = {field: getattr(self, field.name) for field in _OPTIONS}
        return {field.name: value for field, value in values.items() if value != field.default}

    def with_lengths(
        self,
        segment_len: int | None = None,
        mem_len: int | None = None,
        clamp_len: int | None = None,
        same_length: bool | None = None,
    ) -> ModelConfig:
        """Returns a copy with the lengths that are given; the others stay."""
        given: dict[str, Any] = {"segment_len": segment_len, "mem_len": mem_len}
        given |= {"clamp_len": clamp_len, "same_length": same_length}
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})

    def to_dict(self) -> dict[str, Any]:
        """Returns every setting by name, as `from_dict` takes them."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ModelConfig:
        """Returns the config with these settings; those left out have their defaults."""
        if not isinstance(values, Mapping):
            raise InputError("the model config is not a JSON object; restore the file")
        if unknown := sorted(set(values) - {field.name for field in _FIELDS}):
            raise InputError(f"the model config has an unknown key {unknown[0]!r}; remove it")
        for field in _FIELDS:
            if field.default is dataclasses.MISSING and field.name not in values:
                raise InputError(f"the model config lacks {field.name!r}; add it")
        return cls(**values)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_scalars(self) -> None:
        for name, (low, high) in _RANGES.items():
            self._set(name, check_range(name, getattr(self, name), low, high))
        for field in _FIELDS:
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
        if self.same_length and self.bidirectional:
            raise InputError("same_length needs attention in one direction; give --no-same-length")
        check_choice("activation", self.activation, get_args(Activation))

    def _check_ends(self) -> None:
        self._set("input_widths", tuple(dense.outputs for dense in self.input_layers))
        self._set("output_widths", tuple(dense.outputs for dense in self.output_layers))
        self._set("output_sizes", tuple(int(s.stop - s.start) for s in self.named_outputs.values()))
        if self.input_widths[-1:] != ((self.d_model,) if self.d_input else ()):
            raise InputError(
                f"d_input is {self.d_input} and input_widths are {list(self.input_widths)}; "
                f"give both or neither, and end the widths with d_model, {self.d_model}"
            )
        if self.d_input and self.vocab_size:
            raise InputError("dense input layers replace the vocabulary; give vocab_size 0")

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


def pools_exactly(pooling: str | None, activations: Sequence[str]) -> bool:
    """Says whether pooling after these dense layers gives what pooling before them would."""
    if pooling == "mean":
        return set(activations) <= {"none"}
    return not activations or pooling in (None, "none", "first", "last")


def _chain(
    end: str,
    inputs: int,
    widths: Sequence[int],
    activations: Sequence[DenseActivation],
    side: int = 0,
) -> list[Dense]:
    """The layers of the "input" or "output" end, checked."""
    check_range(f"the number of {end}_widths", len(widths), 0, limits.MAX_LAYERS)
    if len(activations) != len(widths):
        raise InputError(f"{end}_activations needs {len(widths)} entries, one per dense layer")
    layers: list[Dense] = []
    inputs -= check_range("side_inputs", side, 0, max(0, inputs - 1))
    for width, activation in zip(widths, activations, strict=True):
        check_choice(f"one of {end}_activations", activation, get_args(DenseActivation))
        outputs = check_range(f"one of {end}_widths", width, 1, limits.MAX_WIDTH)
        joining = side if len(layers) == len(widths) - 1 else 0
        layers.append(Dense(inputs + joining, outputs, activation, joining))
        inputs = outputs
    return layers


def _named_columns(names: Sequence[str], sizes: Sequence[int], width: int) -> dict[str, slice]:
    """Consecutive runs of columns that cover the width, checked."""
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise InputError(f"output_names are {list(names)!r:.60}; give different, non-empty names")
    stops = list(accumulate(check_range("one of output_sizes", n, 1, width) for n in sizes))
    if len(sizes) != len(names) or (stops and stops[-1] != width):
        raise InputError(
            f"output_sizes are {list(sizes)!r:.60}; give one for each of {len(names)} "
            f"output_names, adding up to {width}"
        )
    return {
        name: slice(stop - size, stop) for name, size, stop in zip(names, sizes, stops, strict=True)
    }


_FIELDS = dataclasses.fields(ModelConfig)
_OPTIONS = _FIELDS[[field.name for field in _FIELDS].index("activation") :]
_RANGES = {
    "vocab_size": (0, limits.MAX_VOCAB),
    "n_layers": (1, limits.MAX_LAYERS),
    "d_model": (2, limits.MAX_WIDTH),
    "n_heads": (1, limits.MAX_HEADS),
    "d_head": (1, limits.MAX_WIDTH),
    "d_inner": (1, limits.MAX_WIDTH),
    "d_embed": (1, limits.MAX_WIDTH),
    "d_input": (0, limits.MAX_WIDTH),
    "side_inputs": (0, limits.MAX_WIDTH),
    "div_val": (1, limits.MAX_WIDTH),
    "segment_len": (1, limits.MAX_SEGMENT_LEN),
    "mem_len": (0, limits.MAX_MEM_LEN),
    "clamp_len": (-1, 2**31 - 1),
}
