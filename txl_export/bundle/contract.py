"""The graph contract: the name, type and shape of everything that an exported graph exchanges."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.integrity import digest_of
from txl_export.errors import InputError
from txl_export.limits import check_choice
from txl_export.model import ModelConfig

MemoryForm = Literal["kv", "hidden"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
InputKind = Literal["tokens", "embeddings"]
OutputKind = Literal["log_probs", "hidden"]

Target = Literal["cpu", "onnx", "all"]

BATCH, LENGTH = "batch", "length"
LENGTHS, SEEN, TOKEN_TYPES = "lengths", "seen", "token_types"
# What a Hugging Face tokenizer gives. Padding may be on either side.
INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS = "input_ids", "attention_mask", "token_type_ids"
NEW = "new_"  # a prefix, so that inputs and outputs sort in the same order
_SHORTEST_DEFAULT_MAXIMUM = 64
_CHOICES = {"memory": MemoryForm, "precision": Precision, "input": InputKind, "output": OutputKind}
_STORED = ("max_segment_len", *_CHOICES)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def sized(self, batch: int, length: int = 1) -> tuple[int, ...]:
        sizes = {BATCH: batch, LENGTH: length}
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)


@dataclass(frozen=True)
class Contract:
    config: ModelConfig
    max_segment_len: int
    memory: MemoryForm = "kv"
    precision: Precision = "fp32"
    input: InputKind = "tokens"
    output: OutputKind = "log_probs"
    tokenizer_inputs: tuple[str, ...] = ()  # what model.onnx takes in place of tokens and lengths

    def __post_init__(self) -> None:
        limits.check_range("max_segment_len", self.max_segment_len, 1, limits.MAX_SEGMENT_LEN)
        self.check_segment_len(self.config.segment_len)
        for name, allowed in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(allowed))
        names = (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS)
        if self.tokenizer_inputs not in ((), names[:2], names[: 2 + self.config.token_types]):
            raise InputError(f"the graph can't take {self.tokenizer_inputs}; export it again")
        if self.input == "tokens" and not self.config.vocab_size:
            raise InputError("this model has no vocabulary; give --input-kind embeddings")
        if self.output == "log_probs" and not self.config.predicts_tokens:
            raise InputError("this model doesn't predict the next token; give --output-kind hidden")

    @classmethod
    def default(cls, config: ModelConfig) -> Contract:
        """Training segments can be very short, so the maximum is never less than a useful one."""
        return cls(
            config,
            max(config.segment_len, _SHORTEST_DEFAULT_MAXIMUM),
            input="tokens" if config.vocab_size else "embeddings",
            output="log_probs" if config.predicts_tokens else "hidden",
        )

    @property
    def with_lengths(self) -> Contract:
        """The same model, whose graph takes rows that start with their tokens, and lengths."""
        return replace(self, tokenizer_inputs=())

    @property
    def takes_token_types(self) -> bool:
        if self.tokenizer_inputs:
            return TOKEN_TYPE_IDS in self.tokenizer_inputs
        return self.config.token_types

    @property
    def input_width(self) -> int:
        """Of the vectors that a graph reads in place of ids."""
        return self.config.input_width

    @property
    def hidden_width(self) -> int:
        """Of the body's last values: after any final norm and dense output layers."""
        return self.config.hidden_width

    @property
    def output_width(self) -> int:
        """Of model.onnx's first output."""
        return self.config.vocab_size if self.output == "log_probs" else self.hidden_width

    @property
    def memory_dtype(self) -> str:
        return {"fp16": "float16", "bf16": "bfloat16"}.get(self.precision, "float32")

    @property
    def capacity(self) -> int:
        """How many states each of model.onnx's memories has room for."""
        return self.capacity_for(self.max_segment_len)

    def capacity_for(self, segment_len: int) -> int:
        """A ring for what a segment can see and for the segment, then one place for padding."""
        return self.config.reach + segment_len + 1

    def remembered(self, seen: int) -> int:
        """How many states a stream's memory holds after `seen` tokens."""
        return self.config.mem_len if self.config.zero_start else min(seen, self.config.mem_len)

    def memory_names_of(self, layer: int) -> list[str]:
        number = str(layer).zfill(max(2, len(str(self.config.n_layers - 1))))
        return [f"mem_k_{number}", f"mem_v_{number}"] if self.memory == "kv" else [f"mem_{number}"]

    @property
    def memory_names(self) -> list[str]:
        return [name for i in range(self.config.n_layers) for name in self.memory_names_of(i)]

    def memory_shape(self, states: int) -> tuple[int, ...]:
        """One row of one memory tensor. States are always the last axis but one."""
        if self.memory == "kv":
            return self.config.n_heads, states, self.config.d_head
        return states, self.config.d_model

    @property
    def state_bytes(self) -> int:
        """The state of one stream."""
        width = DTYPES[self.memory_dtype].itemsize
        return 8 + len(self.memory_names) * math.prod(self.memory_shape(self.capacity)) * width

    @property
    def states(self) -> list[TensorSpec]:
        if self.tokenizer_inputs and not self.config.mem_len:
            return []
        shape: tuple[int | str, ...] = (BATCH, *self.memory_shape(self.capacity))
        memories = [TensorSpec(name, self.memory_dtype, shape) for name in self.memory_names]
        return [TensorSpec(SEEN, "int64", (BATCH, 1)), *memories]

    @property
    def inputs(self) -> list[TensorSpec]:
        if self.tokenizer_inputs:
            given = [TensorSpec(name, "int64", (BATCH, LENGTH)) for name in self.tokenizer_inputs]
            return [*given, *self.states]
        if self.input == "tokens":
            segment = TensorSpec("tokens", "int64", (BATCH, LENGTH))
        else:
            segment = TensorSpec("embeddings", "float32", (BATCH, LENGTH, self.input_width))
        types = [TensorSpec(TOKEN_TYPES, "int64", (BATCH, LENGTH))] * self.config.token_types
        return [segment, TensorSpec(LENGTHS, "int64", (BATCH, 1)), *self.states, *types]

    @property
    def outputs(self) -> list[TensorSpec]:
        states = [TensorSpec(NEW + state.name, state.dtype, state.shape) for state in self.states]
        return [TensorSpec(self.output, "float32", (BATCH, LENGTH, self.output_width)), *states]

    def state_id(self, fingerprint: str) -> str:
        """Hashes all that decides what a memory means. Saved states hold it, so this is fixed."""
        config = self.config
        window = [config.mem_len, config.clamp_len, config.same_length]
        window += [config.inclusive_window, config.zero_start]
        # These change the function without changing a weight.
        layout = [config.pre_norm, config.norm_eps, config.cutoffs, config.reversed_clusters]
        form = [self.memory, self.precision, self.output]
        options = [config.options()] if config.options() else []
        return digest_of([fingerprint, window, layout, form, *options])

    def feed(
        self, segment: NDArray[Any], lengths: NDArray[Any], token_types: NDArray[Any] | None
    ) -> dict[str, NDArray[Any]]:
        """Returns the graph's inputs but for its state, for rows that start with their tokens."""
        types = np.zeros(segment.shape[:2], np.int64) if token_types is None else token_types
        if not self.tokenizer_inputs:
            given = {self.input: segment, LENGTHS: lengths[:, None]}
            return given | {TOKEN_TYPES: types} if self.config.token_types else given
        if types.any() and not self.takes_token_types:
            raise InputError(
                "this graph takes no token types, as its tokenizer gives none; omit them"
            )
        mask = (np.arange(segment.shape[1]) < lengths[:, None]).astype(np.int64)
        return dict(zip(self.tokenizer_inputs, (segment * mask, mask, types), strict=False))

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED} | {
            "tokenizer_inputs": list(self.tokenizer_inputs),
            # These follow from the rest. They are spelt out for runtimes in other languages.
            "capacity": self.capacity,
            "state_bytes": self.state_bytes,
            "inputs": [asdict(spec) for spec in self.inputs],
            "outputs": [asdict(spec) for spec in self.outputs],
        }

    @classmethod
    def from_dict(cls, config: ModelConfig, values: dict[str, Any]) -> Contract:
        choices = {name: values[name] for name in _STORED}
        return cls(config, **choices, tokenizer_inputs=tuple(values.get("tokenizer_inputs", ())))

    def check_segment_len(self, segment_len: int | None) -> int:
        """The segment length to use: this one if the graph can take it, or the default."""
        if segment_len is None:
            return self.config.segment_len
        limits.check_range("the segment length", segment_len, 1, limits.MAX_SEGMENT_LEN)
        if segment_len > self.max_segment_len:
            raise InputError(
                f"a segment of {segment_len} tokens is over the maximum of {self.max_segment_len}; "
                f"use a shorter one, or export with --max-segment-len {segment_len}"
            )
        return segment_len

    def check_batch(self, batch: int) -> int:
        limits.check_range("the batch size", batch, 1, limits.MAX_BATCH)
        limits.check_fits(
            f"the state of {batch:,} streams",
            batch * self.state_bytes,
            "use fewer streams or a shorter memory",
        )
        return batch
