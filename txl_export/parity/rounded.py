"""The reference with a bundle's rounded weights, and what it gives on the model's own text."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.model.reference import TransformerXL, quantization
from txl_export.parity.expected import pieces
from txl_export.parity.likely import LikelyText
from txl_export.parity.live import as_backend, reference_outputs
from txl_export.parity.scenario import Scenario, Segment, random_ids
from txl_export.streams import Sampler

# The reference is slow token by token, so it writes many short samples at once, which are joined.
_SAMPLES, _SAMPLE_LEN = 16, 32
_ROWS, _LONGEST_SEGMENT, _DRAWS = 2, 64, 16
_MATRICES = (
    "attention.query", "attention.key_value", "attention.output",
    "feed_forward.expand", "feed_forward.contract",
)  # fmt: skip


def record_likely_text(model: TransformerXL, contract: Contract) -> LikelyText:
    random = np.random.default_rng(0)
    scenario = _in_segments(_sample(model, contract, random), contract)
    shape = scenario.ids[..., 1:].shape
    text = LikelyText(
        scenario.ids, scenario.lengths, np.zeros((*shape, _DRAWS), np.int64),
        np.zeros((*shape, _DRAWS), np.float32), np.zeros(shape, np.int64),
    )  # fmt: skip
    rounded = with_rounded_weights(model, contract.precision)
    pool = as_backend(rounded, contract).pool
    slots = [pool.take() for _ in range(_ROWS)]
    for index, segment in enumerate(scenario.segments(contract)):
        prediction = segment.feed(slots)
        for row, positions in pieces(segment):
            at = index, row, positions
            values = reference_outputs(rounded, contract, prediction, row, positions)
            text.columns[at] = _draw(values, contract, random)
            text.outputs[at] = np.take_along_axis(values, text.columns[at], axis=-1)
            text.top_ids[at] = values.argmax(-1)
    return text


def with_rounded_weights(model: TransformerXL, precision: str) -> TransformerXL:
    """Only integer formats round coarsely enough to matter."""
    if precision not in ("int8", "int4"):
        return model
    config, weights = model.config, model.state_dict()
    rounded = _through_int4 if precision == "int4" else _through_int8
    for layer in range(config.n_layers):
        for name in (f"layers.{layer}.{matrix}.weight" for matrix in _MATRICES):
            weights[name] = rounded(weights[name])
    for table in range(len(config.tables)):
        sizes = [len(ids) for i, ids in enumerate(config.clusters) if config.table_of(i) == table]
        for name in {f"embedding.tables.{table}", f"softmax.tables.{table}"} & weights.keys():
            weights[name] = torch.cat([_through_table(part) for part in weights[name].split(sizes)])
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


def _through_table(rows: Tensor) -> Tensor:
    return _through_int8(rows) if len(rows) >= quantization.SMALLEST_QUANTIZED_TABLE else rows


def _sample(model: TransformerXL, contract: Contract, random: np.random.Generator) -> Ints:
    """A model that can't write gets random inputs."""
    ids = random_ids(contract, random, _SAMPLES * (_SAMPLE_LEN + 1)).reshape(-1, _SAMPLES)
    if (contract.input, contract.output) == ("tokens", "log_probs"):
        config = model.config.with_lengths(1, min(model.config.mem_len, _SAMPLE_LEN))
        writer = TransformerXL.from_weights(config, model.state_dict())
        pool = as_backend(writer, dataclasses.replace(contract, config=config)).pool
        slots, sampler = [pool.take() for _ in range(_SAMPLES)], Sampler(seed=0)
        for step in range(_SAMPLE_LEN):
            prediction = Segment(ids[step, :, None], np.ones(_SAMPLES, np.int64), None).feed(slots)
            ids[step + 1] = list(map(sampler.sample, prediction.next_tokens(range(_SAMPLES))))
    return ids.T.reshape(_ROWS, -1)


def _in_segments(ids: Ints, contract: Contract) -> Scenario:
    length = min(contract.max_segment_len, _LONGEST_SEGMENT)
    starts = np.arange(0, ids.shape[1] - length, length)
    windows = ids[:, starts[:, None] + np.arange(length + 1)].swapaxes(0, 1)
    return Scenario(windows, np.full(windows.shape[:2], length, np.int64))


def _draw(values: Floats, contract: Contract, random: np.random.Generator) -> Ints:
    if contract.output != "log_probs":
        return random.integers(values.shape[1], size=(len(values), _DRAWS))
    # One from each sixteenth of the distribution, which is steadier than independent draws.
    shares = (np.arange(_DRAWS) + random.random((len(values), 1))) / _DRAWS
    totals = np.exp(values).cumsum(-1, dtype=np.float64)
    drawn = [total.searchsorted(s * total[-1]) for total, s in zip(totals, shares, strict=True)]
    return np.minimum(drawn, values.shape[1] - 1)
