"""The PyTorch reference model as a backend: the oracle for parity and the baseline for speed."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.head import Head
from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import UnavailableError
from txl_export.model.reference import TransformerXL


class EagerBackend(Backend):
    """Whatever the bundle's form, it keeps hidden-state memories and computes in `dtype`."""

    def __init__(
        self,
        model: TransformerXL,
        contract: Contract,
        threads: int,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UnavailableError("PyTorch sees no CUDA device; run: txl-export doctor")
        torch.set_num_threads(threads)
        precision = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype, "fp32")
        self.contract = dataclasses.replace(contract, memory="hidden", precision=precision)  # type: ignore[arg-type]
        self.on_gpu = device != "cpu"
        self.name = "eager-cuda" if self.on_gpu else "eager"
        self.device = torch.cuda.get_device_name() if self.on_gpu else cpu_device(threads)
        inv_freq = model.inv_freq
        self.model = model.to(device=device, dtype=dtype)
        self.model.inv_freq = inv_freq.to(device)  # rounding it would change the model
        self.pool = _EagerPool(self.contract, self.model)


class _EagerHead(Head):
    def __init__(self, contract: Contract, model: TransformerXL) -> None:
        super().__init__(contract)
        self._model = model

    @torch.inference_mode()
    def cluster(self, index: int, vectors: Tensor) -> Floats:
        return self._model.softmax.cluster(index, vectors).cpu().numpy()

    def hidden(self, vectors: Tensor) -> Floats:
        return vectors.float().cpu().numpy()

    def upload(self, hidden: Floats) -> Tensor:
        return _tensor(self._model, hidden)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    @torch.inference_mode()
    def losses(self, vectors: Tensor, targets: Ints) -> Floats:
        """The reference's own softmax gives them, so that they share no code with other backends."""
        return self._model.softmax.nll(vectors, _tensor(self._model, targets)).cpu().numpy()


def _tensor(model: TransformerXL, array: NDArray[Any]) -> Tensor:
    like = model.content_bias
    dtype = like.dtype if array.dtype.kind == "f" else None
    return torch.tensor(array, device=like.device, dtype=dtype)


class _EagerPool(Pool):
    """The reference has no padding, so rows run together only while they have the same shape."""

    def __init__(self, contract: Contract, model: TransformerXL) -> None:
        super().__init__(contract)
        self._model, self.head = model, _EagerHead(contract, model)
        # For each slot: the layers' memories of the group that it last ran in, and its place there.
        self._rows: dict[int, tuple[list[Tensor], int]] = {}
        self._before: dict[int, tuple[int, tuple[list[Tensor], int]]] = {}  # the last step's start

    def _put(self, index: int, memory: Memory) -> None:
        self._rows[index] = [_tensor(self._model, t)[None] for t in memory.tensors], 0

    def _get(self, index: int, seen: int) -> Memory:
        layers, place = self._rows[index]
        return Memory(seen, [layer[place].float().cpu().numpy().copy() for layer in layers])

    def _copy(self, source: int, target: int, seen: int) -> None:
        self._rows[target] = self._rows[source]  # the reference never writes to a memory

    def _drop(self, index: int) -> None:
        self._rows.pop(index, None)
        self._before.pop(index, None)

    def _rewind(self, index: int, seen: int) -> None:
        if index in self._before and self._before[index][0] == seen:
            self._rows[index] = self._before[index][1]

    @torch.inference_mode()
    def _step(self, step: Step) -> Prediction:
        model, inputs = self._model, _tensor(self._model, step.segment)
        self._before = {i: (n, self._rows[i]) for i, n in zip(step.slots, step.seen, strict=True)}
        groups = defaultdict(list)
        for row in np.flatnonzero(step.lengths).tolist():
            groups[self.contract.remembered(step.seen[row]), int(step.lengths[row])].append(row)
        hidden = model.content_bias.new_zeros(*step.segment.shape[:2], self.contract.hidden_width)
        types = None if step.token_types is None else _tensor(self._model, step.token_types)
        for (_, length), rows in groups.items():
            slots = [step.slots[row] for row in rows]
            hidden[rows, :length], layers = model(
                inputs[rows, :length],
                self._memories_of(slots),
                None if types is None else types[rows, :length],
            )
            self._rows.update({slot: (layers, place) for place, slot in enumerate(slots)})
        return Prediction(self.head, hidden.flatten(0, 1), step.lengths, step.targets)

    def _memories_of(self, slots: list[int]) -> list[Tensor]:
        entries = [self._rows[slot] for slot in slots]
        first = entries[0][0]
        in_order = all(layers is first and place == i for i, (layers, place) in enumerate(entries))
        if in_order and len(first[0]) == len(slots):
            return first  # the same group as last time, so there is nothing to copy
        return [
            torch.stack([layers[i][place] for layers, place in entries]) for i in range(len(first))
        ]
