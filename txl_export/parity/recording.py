"""A sample of the reference's outputs, kept in the bundle so that parity needs no PyTorch.

It has every loss, about 16 outputs at each position, and three states of each layer.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import Floats, Ints
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import InputError
from txl_export.parity.compare import Expected, by_layer, outputs_of, pieces
from txl_export.parity.report import Divergence
from txl_export.parity.scenario import Scenario

COARSE_FORMATS = ("bf16", "int8", "int4")
_LIKELY = "likely_"


@dataclass(frozen=True)
class LikelyText:
    """Finds a broken model under coarse rounding, where plain errors are large anyway.

    The backend reads text that the model itself wrote. Its distributions are held to those of a
    reference with the same rounded weights, so that little but a fault can part them. At each
    position this keeps a few outputs: for a vocabulary, those of ids sampled from the reference.
    """

    ids: Ints
    lengths: Ints
    columns: Ints  # [segments, rows, length, samples]
    outputs: Floats  # the same shape
    top_ids: Ints  # [segments, rows, length]

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.ids, self.lengths)

    @np.errstate(all="ignore")
    def measure(self, backend: Backend, limit: float) -> Divergence:
        contract, slots = backend.contract, [backend.pool.take() for _ in self.lengths[0]]
        got, top_ids = np.empty_like(self.outputs), np.empty_like(self.top_ids)
        for index, segment in enumerate(self.scenario.segments(contract)):
            prediction = segment.feed(slots)
            for row, positions in pieces(segment):
                at, values = (
                    (index, row, positions),
                    outputs_of(contract, prediction, row, positions),
                )
                got[at] = np.take_along_axis(values, self.columns[at], axis=-1)
                top_ids[at] = values.argmax(-1)
        by_segment = _divergences(contract, got, self.outputs).mean(axis=(1, 2, 3))
        return Divergence(
            float(by_segment.mean()), limit, float((top_ids == self.top_ids).mean()),
            self.top_ids.size, int(by_segment.argmax()),
        )  # fmt: skip


def _divergences(contract: Contract, got: Floats, wanted: Floats) -> NDArray[np.float64]:
    difference = got.astype(np.float64) - wanted
    if contract.output != "log_probs":
        return np.square(difference) / (np.square(wanted).mean() or 1.0)
    # For ids drawn from p, q/p - 1 - log(q/p) has the mean KL(p, q), and is never negative.
    return np.expm1(difference) - difference


@dataclass(frozen=True)
class Recording:
    ids: Ints
    lengths: Ints
    columns: Ints  # the outputs that were kept at each position
    features: Ints  # the features that were kept of each sampled state
    outputs: Floats  # [segments, rows, length, columns]
    top_ids: Ints  # [segments, rows, length]
    nll: Floats  # [segments, rows, length]
    memory: Floats  # [segments, rows, layers, states, features]
    likely: LikelyText | None = None  # for coarse precisions

    def save(self, path: Path) -> None:
        arrays = dict(vars(self))
        if likely := arrays.pop("likely"):
            arrays |= {_LIKELY + name: array for name, array in vars(likely).items()}
        write_tensors(path, arrays.items(), {})

    @classmethod
    def of(cls, bundle: Bundle) -> Recording:
        is_old = files.OLD_RECORDING in bundle.manifest.files
        path, remedy = (
            bundle.path(files.OLD_RECORDING if is_old else files.RECORDING),
            "export the bundle again",
        )
        try:
            if is_old:
                with np.load(path, allow_pickle=False) as stored:
                    arrays = {
                        name.replace("favourites", "top_ids"): stored[name] for name in stored
                    }
            else:
                arrays = {name: each.read() for name, each in read_entries(path, remedy)[0].items()}
            likely = None
            if f"{_LIKELY}ids" in arrays:
                likely = LikelyText(*(arrays[_LIKELY + f.name] for f in fields(LikelyText)))
            names = [field.name for field in fields(cls) if field.name != "likely"]
            return cls(**{name: arrays[name] for name in names}, likely=likely)
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a recording ({error}); {remedy}") from error

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.ids, self.lengths)

    def replay(self, contract: Contract) -> Iterator[Expected]:
        return (_RecordedSegment(self, contract, index) for index in range(len(self.lengths)))


class _RecordedSegment(Expected):
    def __init__(self, recording: Recording, contract: Contract, index: int) -> None:
        self._recording, self._contract, self._index = recording, contract, index
        length = recording.lengths[index].max()
        self.nll = recording.nll[index, :, :length] if contract.output == "log_probs" else None

    def outputs(self, row: int, positions: slice) -> tuple[Floats, Ints, Ints]:
        recording, at = self._recording, (self._index, row, positions)
        return recording.outputs[at], recording.top_ids[at], recording.columns

    def memory(self, row: int) -> list[Floats]:
        return list(self._recording.memory[self._index, row])

    def view(self, memory: Memory) -> list[Floats]:
        return [
            layer[:, self._recording.features]
            for layer in by_layer(self._contract, sample_states(memory))
        ]


def sample_states(memory: Memory) -> Memory:
    """The oldest, the middle and the newest state."""
    last = memory.tensors[0].shape[-2] - 1
    states = [0, last // 2, last] if last >= 0 else []
    return Memory(memory.seen, [tensor[..., states, :] for tensor in memory.tensors])
