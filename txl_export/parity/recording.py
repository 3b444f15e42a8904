"""A sample of the reference's outputs, kept in the bundle so that parity needs no PyTorch.

It has every loss, about 16 outputs at each position, and three states of each layer.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import Floats, Ints
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import CheckError, InputError
from txl_export.parity.expected import Expected, by_layer, pieces
from txl_export.parity.likely import COARSE_FORMATS, LikelyText
from txl_export.parity.scenario import Scenario
from txl_export.progress import Progress, no_progress

if TYPE_CHECKING:
    from txl_export.model.reference import TransformerXL

_COLUMNS, _STATES, _FEATURES = 16, 3, 32
_LIKELY = "likely_"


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

    @classmethod
    def make(
        cls,
        model: TransformerXL,
        contract: Contract,
        scenario: Scenario,
        progress: Progress = no_progress,
    ) -> Recording:
        from txl_export.parity.live import in_form, run_reference
        from txl_export.parity.rounded import record_likely_text

        config, shape = contract.config, scenario.ids[..., 1:].shape
        spans = (
            config.clusters if contract.output == "log_probs" else [range(contract.hidden_width)]
        )
        columns = np.concatenate([_spread(span, max(2, _COLUMNS // len(spans))) for span in spans])
        features = _spread(
            range(2 * config.d_attention if contract.memory == "kv" else config.d_model), _FEATURES
        )
        recording = cls(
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
                layers = by_layer(contract, in_form(model, contract, _sample_states(memory)))
                recording.memory[index, row] = np.stack(layers)[..., features]
            progress(index + 1, len(scenario))
        if not (np.isfinite(recording.outputs).all() and np.isfinite(recording.memory).all()):
            raise CheckError(
                "the model gives NaN or infinity even in fp32 PyTorch; its weights are far too "
                "large, as when training has diverged, so export an earlier checkpoint"
            )
        if contract.precision in COARSE_FORMATS:
            return replace(recording, likely=record_likely_text(model, contract))
        return recording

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
            for layer in by_layer(self._contract, _sample_states(memory))
        ]


def _spread(span: range, count: int) -> Ints:
    return np.unique(np.linspace(span.start, span.stop - 1, count).astype(np.int64))


def _sample_states(memory: Memory) -> Memory:
    """The oldest, the middle and the newest state."""
    last = memory.tensors[0].shape[-2] - 1
    states = [0, last // 2, last] if last >= 0 else []
    return Memory(memory.seen, [tensor[..., states, :] for tensor in memory.tensors])
