"""Each slot is a stream of the library. A step names them, so a change of batch copies nothing."""

from __future__ import annotations

import ctypes

import numpy as np

from txl_export.backends.cpu.binding import Batch, address
from txl_export.backends.cpu.model import OpenModel
from txl_export.backends.head import Head
from txl_export.backends.pool import Pool, Slot, Step
from txl_export.backends.prediction import HiddenPrediction, Prediction
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints

_STRIP = 64


class FusedPool(Pool):
    def __init__(self, contract: Contract, model: OpenModel, head: Head) -> None:
        super().__init__(contract)
        self._model, self._head = model, head
        self._library, self._streams = model.library, model.streams
        self._input_type = np.int64 if contract.input == "tokens" else np.float32
        self._token_shape = () if contract.input == "tokens" else (contract.input_width,)
        self._width = contract.hidden_width

    @property
    def state_bytes(self) -> int:
        return self._model.stream_bytes

    def peek(self, slot: Slot, segment: Ints, lengths: Ints, targets: Ints) -> Floats:
        with self._turn(), self._lock:
            prediction = self._run(Step([slot.index], [slot.seen], segment, lengths, targets), True)
        return prediction.nll()

    def _states_held(self, seen: int) -> int:
        """Pages are taken a strip at a time, and in the end for the ring's spare slots too."""
        return min(-(-seen // _STRIP) * _STRIP, self._full_after)

    def _put(self, index: int, memory: Memory) -> None:
        stream = ctypes.c_void_p()
        self._library.txl_stream_new(self._model.handle, ctypes.byref(stream))
        self._streams[index] = stream.value
        if memory.seen:
            floats = np.array(memory.tensors, np.float32, order="C")
            self._library.txl_stream_set_memory(
                stream, memory.seen, floats.ctypes.data, floats.size
            )

    def _get(self, index: int, seen: int) -> Memory:
        shape = self.contract.memory_shape(self.contract.remembered(seen))
        floats = np.empty((len(self.contract.memory_names), *shape), np.float32)
        self._library.txl_stream_get_memory(self._streams[index], floats.ctypes.data, floats.size)
        return Memory(seen, list(floats))

    def _copy(self, source: int, target: int, seen: int) -> None:
        twin = ctypes.c_void_p()
        self._library.txl_stream_fork(self._streams[source], ctypes.byref(twin))
        self._streams[target] = twin.value

    def _drop(self, index: int) -> None:
        self._library.txl_stream_free(self._streams.pop(index, None))

    def _step(self, step: Step) -> Prediction:
        return self._run(step, False)

    def _run(self, step: Step, peek: bool) -> Prediction:
        inputs = np.ascontiguousarray(step.segment, self._input_type)
        lengths = np.ascontiguousarray(step.lengths, np.int64)
        shape = len(lengths), inputs.shape[1]
        types = (
            None if step.token_types is None else np.ascontiguousarray(step.token_types, np.int64)
        )
        if (
            inputs.shape != (*shape, *self._token_shape)
            or (types is not None and types.shape != shape)
            or len(step.slots) != (1 if peek else shape[0])
        ):
            raise ValueError("a step's arrays don't fit each other")
        hidden = np.zeros((*shape, self._width), np.float32)
        streams = (ctypes.c_void_p * len(step.slots))(*map(self._streams.__getitem__, step.slots))
        batch = Batch(
            *shape, ctypes.addressof(streams), address(lengths), address(inputs),
            None if types is None else address(types), address(hidden), peek,
        )  # fmt: skip
        self._library.txl_step(self._model.handle, ctypes.byref(batch))
        return HiddenPrediction(self._head, hidden, lengths, step.targets)
