"""The interface that every way of running a model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.backends.prediction import Prediction
from txl_export.backends.validation import check_ids, check_lengths, check_memory, check_segment
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Ints, Memory
from txl_export.errors import InputError


class Backend(ABC):
    """A loaded model. It holds no stream's state, so threads may share it."""

    name: str
    device: str  # for reports, such as "CPU, 2 threads"
    contract: Contract

    @property
    def gives_hidden(self) -> bool:
        """Whether predictions have hidden states. model.onnx has them only as its own output."""
        return self.contract.output == "hidden"

    @abstractmethod
    def load(self, memories: Sequence[Memory]) -> State:
        """Put these memories where the model runs, one row each."""

    def fresh(self, batch: int = 1) -> State:
        return self.load([Memory.fresh(self.contract)] * self.contract.check_batch(batch))


class State(ABC):
    """The memories of a batch of streams, advanced in place by one thread at a time."""

    # Where a device can time itself: how long the last step computed, without transfers.
    device_seconds: float | None = None

    def __init__(self, contract: Contract, memories: Sequence[Memory]) -> None:
        contract.check_batch(len(memories))
        for memory in memories:
            check_memory(contract, memory)
        self.contract = contract
        self.seen: Ints = np.array([memory.seen for memory in memories], np.int64)

    def step(
        self, segment: ArrayLike, lengths: ArrayLike | None = None, targets: ArrayLike | None = None
    ) -> Prediction:
        """Read one segment: ids [batch, length], or embeddings [batch, length, d_model].

        Row b holds `lengths[b]` tokens and then padding. With `targets`, [batch, length], the
        prediction can give their losses. Bad input is refused before any row changes.
        """
        contract = self.contract
        inputs = check_segment(contract, segment, len(self.seen))
        valid = check_lengths(lengths, *inputs.shape[:2])
        wanted = None
        if targets is not None:
            wanted = check_ids(targets, contract.config.vocab_size)
            if wanted.shape != inputs.shape[:2]:
                raise InputError(f"targets have shape {wanted.shape}; give {inputs.shape[:2]}")
        prediction = self._step(inputs, valid, wanted)
        self.seen = self.seen + valid
        return prediction

    @abstractmethod
    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        """Advance the memories by checked inputs. `seen` still has its old values."""

    @abstractmethod
    def memory(self, row: int) -> Memory:
        """A copy of one row's memory."""
