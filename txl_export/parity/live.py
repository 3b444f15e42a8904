"""The PyTorch reference: run beside a backend, recorded for a bundle, and with rounded weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from txl_export.backends import Prediction
from txl_export.backends.eager import EagerBackend
from txl_export.backends.head import sample_batch
from txl_export.backends.sampling import Rule, Uniforms
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import CheckError
from txl_export.model.reference import TransformerXL, quantization
from txl_export.parity.compare import (
    COARSE_FORMATS,
    Expected,
    LikelyText,
    Recording,
    by_layer,
    sample_states,
)
from txl_export.parity.scenario import Scenario, Segment, random_ids
from txl_export.progress import Progress, no_progress

_COLUMNS, _STATES, _FEATURES = 16, 3, 32  # what a recording keeps
# The reference is slow token by token, so it writes many short samples at once, which are joined.
_SAMPLES, _SAMPLE_LEN, _ROWS, _LONGEST_SEGMENT = 16, 32, 2, 64
_MATRIX = re.compile(r"layers\.\d+\.\w+\.(query|key_value|output|expand|contract)\.weight")


def as_backend(model: TransformerXL, contract: Contract) -> EagerBackend:
    return EagerBackend(model, contract, torch.get_num_threads())


def run_reference(
    model: TransformerXL, contract: Contract, scenario: Scenario
) -> Iterator[Expected]:
    after = [Memory.fresh(contract)] * scenario.lengths.shape[1]
    for _, segment, slots in scenario.steps(as_backend(model, contract)):
        prediction = segment.feed(slots)
        before, after = after, [_in_form(model, contract, s.pool.memory(s)) for s in slots]

        def memory(row: int, after: list[Memory] = after) -> list[Floats]:
            return by_layer(contract, after[row])

        nll = prediction.nll() if contract.output == "log_probs" else None
        yield Expected(partial(_outputs, model, contract, prediction), memory, nll, before)


def record(
    model: TransformerXL, contract: Contract, scenario: Scenario, progress: Progress = no_progress
) -> Recording:
    """Returns the sample of the reference's outputs that a bundle keeps."""
    config, shape = contract.config, scenario.ids[..., 1:].shape
    spans = config.clusters if contract.output == "log_probs" else [range(contract.hidden_width)]
    columns = np.concatenate([_spread(span, max(2, _COLUMNS // len(spans))) for span in spans])
    width = 2 * config.d_attention if contract.memory == "kv" else config.d_model
    features, states = _spread(range(width), _FEATURES), _STATES * bool(config.mem_len)
    outputs, top_ids = np.zeros((*shape, len(columns)), np.float32), np.zeros(shape, np.int64)
    memory = np.zeros((*shape[:2], config.n_layers, states, len(features)), np.float32)
    nll = np.zeros(shape, np.float32)
    for index, segment, slots in scenario.steps(as_backend(model, contract)):
        prediction = segment.feed(slots)
        for piece in segment.pieces():
            values, top_ids[index][piece] = _outputs(model, contract, prediction, *piece)
            outputs[index][piece] = values[:, columns]
        if contract.output == "log_probs":
            nll[index, :, : segment.lengths.max()] = prediction.nll()
        for row, slot in enumerate(slots):
            kept = _in_form(model, contract, sample_states(slot.pool.memory(slot)))
            memory[index, row] = by_layer(contract, kept, features)
        progress(index + 1, len(nll))
    if not (np.isfinite(outputs).all() and np.isfinite(memory).all()):
        raise CheckError(
            "the model gives NaN or infinity even in fp32 PyTorch; its weights are far too "
            "large, as when training has diverged, so export an earlier checkpoint"
        )
    likely = record_likely_text(model, contract) if contract.precision in COARSE_FORMATS else None
    sample = columns, features, outputs, top_ids, nll, memory
    return Recording(scenario.ids, scenario.lengths, *sample, likely)


def record_likely_text(model: TransformerXL, contract: Contract) -> LikelyText:
    random, length = np.random.default_rng(0), min(contract.max_segment_len, _LONGEST_SEGMENT)
    ids = _sample(model, contract, random)
    starts = np.arange(0, ids.shape[1] - length, length)
    ids = ids[:, starts[:, None] + np.arange(length + 1)].swapaxes(0, 1)
    lengths, top_ids = np.full(ids.shape[:2], length, np.int64), np.zeros_like(ids[..., 1:])
    columns = np.zeros((*top_ids.shape, _COLUMNS), np.int64)
    text = LikelyText(ids, lengths, columns, np.zeros(columns.shape, np.float32), top_ids)
    rounded = _with_rounded_weights(model, contract.precision)
    for index, segment, slots in text.steps(as_backend(rounded, contract)):
        prediction = segment.feed(slots)
        for piece in segment.pieces():
            values, top_ids[index][piece] = _outputs(rounded, contract, prediction, *piece)
            columns[index][piece] = kept = _kept_columns(values, contract, random)
            text.outputs[index][piece] = np.take_along_axis(values, kept, axis=-1)
    return text


@torch.inference_mode()
def _in_form(model: TransformerXL, contract: Contract, memory: Memory) -> Memory:
    """Returns the reference's hidden-state memory as the contract's form holds it."""
    if contract.memory == "hidden":
        return memory
    config, tensors = model.config, []
    for layer, states in zip(list[Any](model.layers), memory.tensors, strict=True):
        hidden = torch.tensor(states)
        if config.pre_norm:
            hidden = layer.norm(hidden) - layer.norm.bias  # measured from a zero state
        both = layer.attention.key_value(hidden).unflatten(1, (2, config.n_heads, config.d_head))
        tensors += list(both.permute(1, 2, 0, 3).numpy())
    return Memory(memory.seen, tensors)


@torch.inference_mode()
def _outputs(
    model: TransformerXL, contract: Contract, prediction: Prediction, row: int, positions: slice
) -> tuple[Floats, Ints]:
    """Uses the reference's own softmax, so that backends share no code with it."""
    values = prediction.hidden()[row, positions]
    if contract.output == "log_probs":
        values = model.softmax.log_probs(torch.from_numpy(values)).numpy()
    return values, values.argmax(-1)


def _with_rounded_weights(model: TransformerXL, precision: str) -> TransformerXL:
    """Only integer formats round coarsely enough to matter."""
    if precision not in ("int8", "int4"):
        return model
    config, weights = model.config, model.state_dict()
    for name in (name for name in weights if _MATRIX.fullmatch(name)):
        weights[name] = (_through_int4 if precision == "int4" else _through_int8)(weights[name])
    for table in range(len(config.tables)):
        sizes = [len(ids) for i, ids in enumerate(config.clusters) if config.table_of(i) == table]
        for name in {f"embedding.tables.{table}", f"softmax.tables.{table}"} & weights.keys():
            parts, fewest = weights[name].split(sizes), quantization.SMALLEST_QUANTIZED_TABLE
            weights[name] = torch.cat([p if len(p) < fewest else _through_int8(p) for p in parts])
    return TransformerXL.from_weights(config, weights)


def _through_int8(matrix: Tensor) -> Tensor:
    """These matrices are [outputs, inputs]."""
    integers, scales = quantization.to_int8(matrix, inputs_axis=1)
    return integers * scales[:, None]


def _through_int4(matrix: Tensor) -> Tensor:
    packed, scales = quantization.to_int4(matrix.T)
    nibbles = torch.stack([packed & 15, packed >> 4], dim=1).to(torch.int8)
    blocks = ((nibbles + 8) % 16 - 8).view(len(scales), -1, len(matrix)) * scales[:, None]
    return blocks.flatten(0, 1)[: matrix.shape[1]].T


def _sample(model: TransformerXL, contract: Contract, random: np.random.Generator) -> Ints:
    """A model that can't write gets random inputs."""
    ids = random_ids(contract, random, _SAMPLES * (_SAMPLE_LEN + 1)).reshape(-1, _SAMPLES)
    if (contract.input, contract.output) == ("tokens", "log_probs"):
        config = model.config.with_lengths(1, min(model.config.mem_len, _SAMPLE_LEN))
        writer = TransformerXL.from_weights(config, model.state_dict())
        pool = as_backend(writer, replace(contract, config=config)).pool
        slots, uniforms = [pool.take() for _ in range(_SAMPLES)], Uniforms(0)
        for step in range(_SAMPLE_LEN):
            prediction = Segment(ids[step, :, None], np.ones(_SAMPLES, np.int64)).feed(slots)
            distributions = prediction.next_tokens(range(_SAMPLES))
            ids[step + 1] = sample_batch(distributions, [Rule()] * _SAMPLES, [uniforms] * _SAMPLES)
    return ids.T.reshape(_ROWS, -1)


def _kept_columns(values: Floats, contract: Contract, random: np.random.Generator) -> Ints:
    if contract.output != "log_probs":
        return random.integers(values.shape[1], size=(len(values), _COLUMNS))
    # One from each sixteenth of the distribution, which is steadier than independent samples.
    shares = (np.arange(_COLUMNS) + random.random((len(values), 1))) / _COLUMNS
    totals = np.exp(values).cumsum(-1, dtype=np.float64)
    drawn = [total.searchsorted(s * total[-1]) for total, s in zip(totals, shares, strict=True)]
    return np.minimum(drawn, values.shape[1] - 1)


def _spread(span: range, count: int) -> Ints:
    return np.unique(np.linspace(span.start, span.stop - 1, count).astype(np.int64))
