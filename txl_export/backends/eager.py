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

from txl_export.backends.backend import Backend, State
from txl_export.backends.prediction import HiddenPrediction, Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import UnavailableError
from txl_export.reference import TransformerXL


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
        self.name = "eager" if device == "cpu" else "eager-cuda"
        self.device = (
            f"CPU, {threads} thread{'s' * (threads > 1)}"
            if device == "cpu"
            else torch.cuda.get_device_name()
        )
        self._place: dict[str, Any] = {"device": device, "dtype": dtype}
        inv_freq = model.inv_freq
        self.model = model.to(**self._place)
        self.model.inv_freq = inv_freq.to(device)  # rounding it would change the model

    @property
    def gives_hidden(self) -> bool:
        return True

    def load(self, memories: Sequence[Memory]) -> State:
        return _EagerState(self, memories)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        if array.dtype.kind == "f":
            return torch.tensor(array, **self._place)
        return torch.tensor(array, device=self._place["device"])

    @torch.inference_mode()
    def cluster(self, index: int, hidden: Floats) -> Floats:
        return self.model.softmax.cluster(index, self.tensor(hidden)).cpu().numpy()


class _EagerPrediction(HiddenPrediction):
    def __init__(
        self, backend: EagerBackend, hidden: Tensor, lengths: Ints, targets: Ints | None
    ) -> None:
        super().__init__(
            backend.contract, hidden.float().cpu().numpy(), lengths, targets, backend.cluster
        )
        self._backend, self._on_device = backend, hidden

    @torch.inference_mode()
    def nll(self) -> Floats:
        """By the reference's own softmax: on its device, and independent of other backends' code."""
        if self._targets is None or self._backend.contract.output == "hidden":
            return super().nll()
        losses = self._backend.model.softmax.nll(
            self._on_device, self._backend.tensor(self._targets)
        )
        valid = np.arange(self._targets.shape[1]) < self._lengths[:, None]
        return np.where(valid, losses.cpu().numpy(), np.float32(0))


class _EagerState(State):
    """The reference has no padding, so rows run together only while they have the same shape."""

    def __init__(self, backend: EagerBackend, memories: Sequence[Memory]) -> None:
        super().__init__(backend.contract, memories)
        self._backend = backend
        # For each row: the layers' memories of the group that it last ran in, and its place there.
        self._rows = [([backend.tensor(t)[None] for t in memory.tensors], 0) for memory in memories]

    def memory(self, row: int) -> Memory:
        layers, place = self._rows[row]
        return Memory(
            int(self.seen[row]), [layer[place].float().cpu().numpy().copy() for layer in layers]
        )

    @torch.inference_mode()
    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        model, inputs = self._backend.model, self._backend.tensor(segment)
        groups = defaultdict(list)
        for row in np.flatnonzero(lengths).tolist():
            groups[self.contract.remembered(int(self.seen[row])), int(lengths[row])].append(row)
        hidden = model.content_bias.new_zeros(*segment.shape[:2], model.config.d_model)
        for (_, length), rows in groups.items():
            hidden[rows, :length], layers = model(inputs[rows, :length], self._memories_of(rows))
            for place, row in enumerate(rows):
                self._rows[row] = layers, place
        return _EagerPrediction(self._backend, hidden, lengths, targets)

    def _memories_of(self, rows: list[int]) -> list[Tensor]:
        entries = [self._rows[row] for row in rows]
        first = entries[0][0]
        if len(first[0]) == len(rows) and all(layers is first for layers, _ in entries):
            return first  # the same group as last time, so there is nothing to copy
        return [
            torch.stack([layers[i][place] for layers, place in entries]) for i in range(len(first))
        ]
