"""Runs a backend beside a reference, live or recorded in the bundle, and finds its first miss."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.backends import Backend, Prediction
from txl_export.backends.pool import Slot
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import Floats, Ints
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import InputError
from txl_export.parity.scenario import Scenario, Segment
from txl_export.progress import Progress

COARSE_FORMATS = {"bf16", "int8", "int4"}
_LIKELY, _REMEDY = "likely_", "export the bundle again"


@dataclass(frozen=True)
class Expected:
    """One segment of a reference. A recording knows only some `columns` and `features`."""

    outputs: Callable[[int, slice], tuple[Floats, Ints]]  # at a row's positions, and their argmax
    memory: Callable[[int], Sequence[Floats]]  # a row's new one, as `by_layer` gives it
    nll: Floats | None
    before: list[Memory] | None = None  # the reference's memory going in, if it is known
    columns: Ints | None = None
    features: Ints | None = None


@dataclass(frozen=True)
class Errors:
    """Relative errors are near 1.4 for unrelated values. NaN means that something wasn't finite."""

    max_abs: float  # in nats, for log-probabilities
    output: float  # RMS error over the standard deviation of the reference's outputs
    memory: list[float]  # for each layer, the worst state's RMS error over the memory's RMS
    top1: float  # the share of positions at which both favour the same token


@dataclass(frozen=True)
class SegmentResult:
    index: int
    lengths: list[int]
    drift: Errors  # the backend on its own memory
    one_step: Errors | None  # the backend on the reference's memory


@dataclass(frozen=True, kw_only=True)
class Failure(Segment):
    """The segment of the first miss, with what it takes to run that step again."""

    segment: int
    kind: str  # "one-step", "drift", or "divergence", whose segments are the likely text's
    layer: int | None  # None: the memories are right and the output is not
    error: float
    tolerance: float
    backend: Backend = field(repr=False)
    scenario: Scenario = field(repr=False)
    reference: Expected | None = field(default=None, repr=False)

    @classmethod
    def at(cls, backend: Backend, scenario: Scenario, index: int, **miss: Any) -> Failure:
        step = next(s for i, s in enumerate(scenario.segments(backend.contract)) if i == index)
        return cls(**vars(step), segment=index, backend=backend, scenario=scenario, **miss)

    def memories(self) -> list[Memory]:
        """Runs up to the step again, since a copy before every step would double parity's memory."""
        if self.kind == "one-step" and self.reference and self.reference.before:
            return self.reference.before
        for index, segment, slots in self.scenario.steps(self.backend):
            if index == self.segment:
                break
            segment.feed(slots)
        return list(map(self.backend.pool.memory, slots))

    def expected(self) -> dict[str, Floats]:
        """Returns the reference's output for the step, unless only a sample of it is known."""
        if self.reference is None or self.reference.columns is not None:
            return {}
        rows = [self.reference.outputs(row, slice(None))[0] for row in range(len(self.lengths))]
        return {self.backend.contract.output: np.stack(rows)}


@dataclass(frozen=True)
class Divergence:
    """From the reference with the same rounded weights, on text that the model finds likely."""

    nats: float  # KL for each token; without a vocabulary, the mean squared relative error
    limit: float
    top1: float
    tokens: int
    worst_segment: int

    @property
    def passed(self) -> bool:
        return self.nats <= self.limit


@dataclass(frozen=True)
class LikelyText(Scenario):
    """Finds a broken model under coarse rounding, where plain errors are large anyway.

    The backend reads text that the model itself wrote. Its distributions are held to those of a
    reference with the same rounded weights, so that little but a fault can part them. At each
    position this keeps a few outputs: for a vocabulary, those of ids sampled from the reference.
    """

    columns: Ints  # [segments, rows, length, samples]
    outputs: Floats  # the same shape
    top_ids: Ints  # [segments, rows, length]

    @np.errstate(all="ignore")
    def measure(self, backend: Backend, limit: float) -> Divergence:
        got, agreed = np.empty(self.outputs.shape), np.empty(self.top_ids.shape, bool)
        for index, segment, slots in self.steps(backend):
            prediction = segment.feed(slots)
            for piece in segment.pieces():
                at, values = (index, *piece), outputs_of(backend.contract, prediction, *piece)
                got[at] = np.take_along_axis(values, self.columns[at], axis=-1)
                agreed[at] = values.argmax(-1) == self.top_ids[at]
        difference = got - self.outputs
        if backend.contract.output == "log_probs":
            # For ids drawn from p, q/p - 1 - log(q/p) has the mean KL(p, q), and is never negative.
            each = np.expm1(difference) - difference
        else:
            each = np.square(difference) / (np.square(self.outputs).mean() or 1.0)
        worst = int(each.mean(axis=(1, 2, 3)).argmax())
        return Divergence(float(each.mean()), limit, float(agreed.mean()), agreed.size, worst)


@dataclass(frozen=True)
class Recording(Scenario):
    """Lets parity run without PyTorch: every loss, 16 outputs a position, and 3 states a layer."""

    columns: Ints  # the outputs that were kept at each position
    features: Ints  # the features that were kept of each sampled state
    outputs: Floats  # [segments, rows, length, columns]
    top_ids: Ints  # [segments, rows, length]
    nll: Floats  # [segments, rows, length]
    memory: Floats  # [segments, rows, layers, states, features]
    likely: LikelyText | None = None  # for coarse precisions

    def save(self, path: Path) -> None:
        likely = {_LIKELY + k: v for k, v in vars(self.likely).items()} if self.likely else {}
        named = (vars(self) | likely).items()
        write_tensors(path, [(name, a) for name, a in named if isinstance(a, np.ndarray)], {})

    @classmethod
    def of(cls, bundle: Bundle) -> Recording:
        is_old = files.OLD_RECORDING in bundle.manifest.files
        path = bundle.path(files.OLD_RECORDING if is_old else files.RECORDING)
        arrays: dict[str, Any]
        try:
            if is_old:
                with np.load(path, allow_pickle=False) as file:
                    arrays = {name.replace("favourites", "top_ids"): file[name] for name in file}
            else:
                arrays = {name: e.read() for name, e in read_entries(path, _REMEDY)[0].items()}
            names = [name for name in arrays if name.startswith(_LIKELY)]
            likely = {name.removeprefix(_LIKELY): arrays.pop(name) for name in names}
            return cls(**arrays, likely=LikelyText(**likely) if likely else None)
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a recording ({error}); {_REMEDY}") from error

    def replay(self, contract: Contract) -> Iterator[Expected]:
        for index, lengths in enumerate(self.lengths):

            def outputs(*piece: Any, index: int = index) -> tuple[Floats, Ints]:
                return self.outputs[index][piece], self.top_ids[index][piece]

            nll = self.nll[index, :, : lengths.max()] if contract.output == "log_probs" else None
            memory = self.memory[index].__getitem__
            yield Expected(outputs, memory, nll, None, self.columns, self.features)


def compare_segments(
    backend: Backend,
    scenario: Scenario,
    references: Iterable[Expected],
    tolerance: float,
    progress: Progress,
) -> dict[str, Any]:
    """Returns the report's `segments`, its `failure`, and both mean losses."""
    results, failure, losses = [], None, np.zeros(2)
    for (index, segment, slots), expected in zip(scenario.steps(backend), references, strict=True):
        drift, one_step = _measure(slots, segment, expected, losses), None
        if expected.before:
            one_step = _measure([*map(backend.pool.take, expected.before)], segment, expected)
        for kind, errors in ("one-step", one_step), ("drift", drift):
            for layer, error in (
                [*enumerate(errors.memory), (None, errors.output)] if errors else ()
            ):
                if failure is None and not error <= tolerance:  # so NaN misses
                    miss = {"kind": kind, "layer": layer, "error": error, "tolerance": tolerance}
                    failure = Failure.at(backend, scenario, index, reference=expected, **miss)
        results.append(SegmentResult(index, segment.lengths.tolist(), drift, one_step))
        progress(index + 1, len(scenario.lengths))
    means = (losses / scenario.lengths.sum()).tolist()
    theirs, ours = (None, None) if expected.nll is None else means
    return {"segments": results, "failure": failure, "reference_nll": theirs, "backend_nll": ours}


def by_layer(contract: Contract, memory: Memory, features: Ints | None = None) -> list[Floats]:
    """Returns each layer's memory as [states, features], with keys and values side by side."""
    layers = memory.tensors
    if contract.memory == "kv":
        pairs = (np.concatenate(layers[i : i + 2]) for i in range(0, len(layers), 2))
        width = 2 * contract.config.d_attention
        layers = [pair.swapaxes(0, 1).reshape(-1, width) for pair in pairs]
    return layers if features is None else [layer[:, features] for layer in layers]


def sample_states(memory: Memory) -> Memory:
    """Keeps the oldest, the middle and the newest state."""
    last = memory.tensors[0].shape[-2] - 1
    states = [0, last // 2, last] if last >= 0 else []
    return Memory(memory.seen, [tensor[..., states, :] for tensor in memory.tensors])


def outputs_of(contract: Contract, prediction: Prediction, row: int, positions: slice) -> Floats:
    if contract.output == "hidden":
        return prediction.hidden()[row, positions]
    return prediction.log_probs(row, positions)


@np.errstate(all="ignore")
def _measure(slots: list[Slot], segment: Segment, expected: Expected, losses: Any = None) -> Errors:
    """Advances the slots by the segment, and adds the reference's and their losses to `losses`."""
    prediction, contract = segment.feed(slots), slots[0].pool.contract
    largest, squares, spreads, agreed = [], [], [], []
    for row, positions in segment.pieces():
        wanted, top_ids = expected.outputs(row, positions)
        got = outputs_of(contract, prediction, row, positions)
        known = got if expected.columns is None else got[:, expected.columns]
        difference = known - wanted + 0 * got.sum(-1, keepdims=True)  # so that any NaN misses
        agreed.append(got.argmax(-1) == top_ids)
        largest.append(np.abs(difference).max())
        squares.append(np.square(difference).mean(-1))
        spreads.append(wanted.var(-1))
    mean_square = np.concatenate(squares).mean()
    if expected.nll is not None:  # losses take their own path through the adaptive softmax
        missed = np.abs((nll := prediction.nll()) - expected.nll)
        largest.append(missed.max())
        mean_square = np.maximum(mean_square, np.square(missed).sum() / segment.lengths.sum())
        if losses is not None:
            losses += expected.nll.sum(dtype=np.float64), nll.sum(dtype=np.float64)
    del prediction  # a large vocabulary's is as big as the copy of the memory that comes next
    # An untrained model's outputs hardly differ from each other, but round like any others.
    output = float(np.sqrt(mean_square / max(float(np.concatenate(spreads).mean()), 1.0)))
    layers = np.max([_memory_errors(slot, row, expected) for row, slot in enumerate(slots)], axis=0)
    top1 = float(np.concatenate(agreed).mean())
    return Errors(float(np.max(largest)), output, layers.tolist(), top1)


def _memory_errors(slot: Slot, row: int, expected: Expected) -> list[float]:
    memory, features, errors = slot.pool.memory(slot), expected.features, []
    ours = memory if features is None else sample_states(memory)
    layers = by_layer(slot.pool.contract, ours, features)
    for got, wanted in zip(layers, expected.memory(row), strict=True):
        if got.shape != wanted.shape or memory.seen != slot.seen:
            errors.append(np.inf)
            continue
        sizes = np.square(wanted).mean(-1)
        scale = sizes[sizes > 0].mean() if sizes.any() else 1  # a fresh memory's zeros set no scale
        errors.append(float(np.sqrt(np.square(got - wanted).mean(-1).max(initial=0) / scale)))
    return errors
