"""The PyTorch reference: run beside a backend, recorded for a bundle, and with rounded weights."""

import dataclasses
import functools
from collections.abc import Iterator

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
from txl_export.model.reference.model import Layer
from txl_export.parity.compare import Expected, by_layer, pieces
from txl_export.parity.recording import COARSE_FORMATS, LikelyText, Recording, sample_states
from txl_export.parity.scenario import Scenario, Segment, random_ids
from txl_export.progress import Progress, no_progress

_COLUMNS, _STATES, _FEATURES = 16, 3, 32  # what a recording keeps
# The reference is slow token by token, so it writes many short samples at once, which are joined.
_SAMPLES, _SAMPLE_LEN = 16, 32
_ROWS, _LONGEST_SEGMENT, _KEPT_IDS = 2, 64, 16
_MATRICES = (
    "attention.query", "attention.key_value", "attention.output",
    "feed_forward.expand", "feed_forward.contract",
)  # fmt: skip


def as_backend(model: TransformerXL, contract: Contract) -> EagerBackend:
    return EagerBackend(model, contract, torch.get_num_threads())


@torch.inference_mode()
def in_form(model: TransformerXL, contract: Contract, memory: Memory) -> Memory:
    """The reference's hidden-state memory, as the contract's form holds it."""
    if contract.memory == "hidden":
        return memory
    config, tensors = model.config, []
    for layer, states in zip(model.layers, memory.tensors, strict=True):
        assert isinstance(layer, Layer)
        hidden = torch.tensor(states)
        if config.pre_norm:
            hidden = layer.norm(hidden) - layer.norm.bias  # measured from a zero state
        projected = layer.attention.key_value(hidden).unflatten(
            1, (2, config.n_heads, config.d_head)
        )
        tensors += list(projected.permute(1, 2, 0, 3).numpy())
    return Memory(memory.seen, tensors)


@torch.inference_mode()
def reference_outputs(
    model: TransformerXL, contract: Contract, prediction: Prediction, row: int, positions: slice
) -> Floats:
    """By the reference's own softmax, so that backends share no code with it."""
    hidden = prediction.hidden()[row, positions]
    if contract.output == "hidden":
        return hidden
    return model.softmax.log_probs(torch.from_numpy(hidden)).numpy()


class LiveSegment(Expected):
    def __init__(
        self,
        model: TransformerXL,
        contract: Contract,
        memories: list[Memory],
        prediction: Prediction,
    ) -> None:
        self.model, self._contract, self._prediction = model, contract, prediction
        self.hidden_memories = memories
        self.nll = prediction.nll() if contract.output == "log_probs" else None

    @functools.cached_property
    def after(self) -> list[Memory]:
        return [in_form(self.model, self._contract, memory) for memory in self.hidden_memories]

    def outputs(self, row: int, positions: slice) -> tuple[Floats, Ints, None]:
        values = reference_outputs(self.model, self._contract, self._prediction, row, positions)
        return values, values.argmax(-1), None

    def memory(self, row: int) -> list[Floats]:
        return self.view(self.after[row])

    def view(self, memory: Memory) -> list[Floats]:
        return by_layer(self._contract, memory)


def run_reference(
    model: TransformerXL, contract: Contract, scenario: Scenario, *, one_step: bool = True
) -> Iterator[LiveSegment]:
    """With `one_step`, each segment also carries the memory that went into it."""
    rows = scenario.lengths.shape[1]
    pool = as_backend(model, contract).pool
    slots, before = [pool.take() for _ in range(rows)], [Memory.fresh(contract)] * rows
    for segment in scenario.segments(contract):
        prediction = segment.feed(slots)
        expected = LiveSegment(model, contract, list(map(pool.memory, slots)), prediction)
        if one_step:
            expected.before, before = before, expected.after
        yield expected


def record(
    model: TransformerXL,
    contract: Contract,
    scenario: Scenario,
    progress: Progress = no_progress,
) -> Recording:
    """Returns the sample of the reference's outputs that a bundle keeps."""
    config, shape = contract.config, scenario.ids[..., 1:].shape
    spans = config.clusters if contract.output == "log_probs" else [range(contract.hidden_width)]
    columns = np.concatenate([_spread(span, max(2, _COLUMNS // len(spans))) for span in spans])
    features = _spread(
        range(2 * config.d_attention if contract.memory == "kv" else config.d_model), _FEATURES
    )
    recording = Recording(
        scenario.ids, scenario.lengths, columns, features,
        outputs=np.zeros((*shape, len(columns)), np.float32),
        top_ids=np.zeros(shape, np.int64),
        nll=np.zeros(shape, np.float32),
        memory=np.zeros((*shape[:2], config.n_layers, _STATES * bool(config.mem_len), len(features)), np.float32),
    )  # fmt: skip
    steps = zip(
        scenario.segments(contract),
        run_reference(model, contract, scenario, one_step=False),
        strict=True,
    )
    for index, (segment, live) in enumerate(steps):
        for row, positions in pieces(segment):
            values, top_ids, _ = live.outputs(row, positions)
            recording.outputs[index, row, positions] = values[:, columns]
            recording.top_ids[index, row, positions] = top_ids
        if live.nll is not None:
            recording.nll[index, :, : live.nll.shape[1]] = live.nll
        for row, memory in enumerate(live.hidden_memories):
            layers = by_layer(contract, in_form(model, contract, sample_states(memory)))
            recording.memory[index, row] = np.stack(layers)[..., features]
        progress(index + 1, len(scenario))
    if not (np.isfinite(recording.outputs).all() and np.isfinite(recording.memory).all()):
        raise CheckError(
            "the model gives NaN or infinity even in fp32 PyTorch; its weights are far too "
            "large, as when training has diverged, so export an earlier checkpoint"
        )
    if contract.precision in COARSE_FORMATS:
        return dataclasses.replace(recording, likely=record_likely_text(model, contract))
    return recording


def record_likely_text(model: TransformerXL, contract: Contract) -> LikelyText:
    random = np.random.default_rng(0)
    scenario = _in_segments(_sample(model, contract, random), contract)
    shape = scenario.ids[..., 1:].shape
    text = LikelyText(
        scenario.ids, scenario.lengths, np.zeros((*shape, _KEPT_IDS), np.int64),
        np.zeros((*shape, _KEPT_IDS), np.float32), np.zeros(shape, np.int64),
    )  # fmt: skip
    rounded = with_rounded_weights(model, contract.precision)
    pool = as_backend(rounded, contract).pool
    slots = [pool.take() for _ in range(_ROWS)]
    for index, segment in enumerate(scenario.segments(contract)):
        prediction = segment.feed(slots)
        for row, positions in pieces(segment):
            at = index, row, positions
            values = reference_outputs(rounded, contract, prediction, row, positions)
            text.columns[at] = _kept_columns(values, contract, random)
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
        slots, uniforms = [pool.take() for _ in range(_SAMPLES)], Uniforms(0)
        for step in range(_SAMPLE_LEN):
            prediction = Segment(ids[step, :, None], np.ones(_SAMPLES, np.int64), None).feed(slots)
            distributions = prediction.next_tokens(range(_SAMPLES))
            ids[step + 1] = sample_batch(distributions, [Rule()] * _SAMPLES, [uniforms] * _SAMPLES)
    return ids.T.reshape(_ROWS, -1)


def _in_segments(ids: Ints, contract: Contract) -> Scenario:
    length = min(contract.max_segment_len, _LONGEST_SEGMENT)
    starts = np.arange(0, ids.shape[1] - length, length)
    windows = ids[:, starts[:, None] + np.arange(length + 1)].swapaxes(0, 1)
    return Scenario(windows, np.full(windows.shape[:2], length, np.int64))


def _kept_columns(values: Floats, contract: Contract, random: np.random.Generator) -> Ints:
    if contract.output != "log_probs":
        return random.integers(values.shape[1], size=(len(values), _KEPT_IDS))
    # One from each sixteenth of the distribution, which is steadier than independent samples.
    shares = (np.arange(_KEPT_IDS) + random.random((len(values), 1))) / _KEPT_IDS
    totals = np.exp(values).cumsum(-1, dtype=np.float64)
    drawn = [total.searchsorted(s * total[-1]) for total, s in zip(totals, shares, strict=True)]
    return np.minimum(drawn, values.shape[1] - 1)


def _spread(span: range, count: int) -> Ints:
    return np.unique(np.linspace(span.start, span.stop - 1, count).astype(np.int64))
