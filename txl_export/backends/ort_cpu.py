"""ONNX Runtime on the CPU, with each memory bound as both input and output."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.backend import Backend, State
from txl_export.backends.ort_session import open_session, runtime
from txl_export.backends.prediction import DensePrediction, HiddenPrediction, Prediction
from txl_export.bundle import Bundle, Memory, files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.bundle.memory import Floats, Ints, from_rings, resized_rings, to_rings
from txl_export.errors import UnavailableError

ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}

_SMALLEST_GROWTH = 64
_STEPS_BEFORE_SHRINKING = 8
_WORTH_WAKING_THREADS = 2**18  # weights in a cluster


class OrtBackend(Backend):
    """Runs body.onnx, and then only those clusters of the vocabulary that are needed.

    With `whole`, it runs model.onnx instead, as any other host of the bundle would.
    """

    def __init__(self, bundle: Bundle, threads: int, *, whole: bool = False) -> None:
        self.contract, self.whole = bundle.contract, whole
        self.name = "onnxruntime-whole" if whole else "onnxruntime"
        self.device = f"CPU, {threads} thread{'s' * (threads > 1)}"
        if self.contract.precision == "bf16":
            if whole:
                raise UnavailableError(
                    "ONNX Runtime has no bf16 products on a CPU, so it can't run this model.onnx; "
                    "use --backend onnxruntime, or a GPU"
                )
            self.device += ", bf16 values with fp32 arithmetic"
        self.session = open_session(bundle.path(files.MODEL if whole else files.BODY), threads)
        self._bundle, self._threads = bundle, threads
        self._clusters: dict[int, Any] = {}
        self._opening = threading.Lock()

    @property
    def gives_hidden(self) -> bool:
        return not self.whole or super().gives_hidden

    def load(self, memories: Sequence[Memory]) -> State:
        return _OrtState(self, memories)

    def cluster(self, index: int, hidden: Floats) -> Floats:
        with self._opening:
            if index not in self._clusters:
                config, graph = self.contract.config, self._bundle.path(files.cluster(index))
                weights = len(config.clusters[index]) * config.width_of(index)
                threads = self._threads if weights > _WORTH_WAKING_THREADS else 1
                self._clusters[index] = open_session(graph, threads)
        return self._clusters[index].run(["log_probs"], {"hidden": hidden})[0]


class _OrtState(State):
    _segment: NDArray[Any]
    _oversized_steps: int

    def __init__(self, backend: OrtBackend, memories: Sequence[Memory]) -> None:
        super().__init__(backend.contract, memories)
        self._backend = backend
        self._output = self.contract.output if backend.whole else "hidden"
        self._counts = self.seen[:, None].copy()
        self._lengths, self._new_counts = np.empty_like(self._counts), np.empty_like(self._counts)
        _, capacity = self._capacity_for(self.contract.config.segment_len)
        self._bind(to_rings(self.contract, memories, capacity))

    def memory(self, row: int) -> Memory:
        return from_rings(self.contract, self._rings, row, int(self._counts[row, 0]))

    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        self._fit(segment.shape[1])
        if self._segment.shape != segment.shape:
            self._segment = np.empty_like(segment)
            _bind_array(self._binding.bind_input, self.contract.input, self._segment)
        self._segment[:], self._lengths[:, 0] = segment, lengths
        config, dense = self.contract.config, self._output == "log_probs"
        width = config.vocab_size if dense else config.d_model
        output = np.empty((*segment.shape[:2], width), np.float32)
        _bind_array(self._binding.bind_output, self._output, output)
        self._backend.session.run_with_iobinding(self._binding)
        self._counts[:] = self._new_counts
        if dense:
            return DensePrediction(output, lengths, targets)
        return HiddenPrediction(self.contract, output, lengths, targets, self._backend.cluster)

    def _capacity_for(self, length: int) -> tuple[int, int]:
        """The fewest slots that serve a segment now, and how many to allot.

        Attention reads every slot, so a young stream or a one-token step gains from a small ring.
        """
        contract = self.contract
        if self._backend.whole:
            return contract.capacity, contract.capacity
        most = contract.capacity_for(length)
        needed = min(contract.remembered(max(self.seen.tolist())) + length + 1, most)
        return needed, min(needed + max(_SMALLEST_GROWTH, needed // 4), most)

    def _fit(self, length: int) -> None:
        """Resizing copies the memory, so it grows in proportion and shrinks with a delay."""
        capacity = self._rings[0].shape[-2]
        needed, allotted = self._capacity_for(length)
        self._oversized_steps = self._oversized_steps + 1 if capacity > 1.05 * allotted else 0
        if capacity < needed or self._oversized_steps > _STEPS_BEFORE_SHRINKING:
            self._bind(resized_rings(self.contract, self._rings, self.seen, allotted))

    def _bind(self, rings: list[NDArray[Any]]) -> None:
        binding = self._backend.session.io_binding()
        onnx_type, wrap = ONNX_TYPES[self.contract.memory_dtype], runtime().OrtValue
        for name, ring in zip(self.contract.memory_names, rings, strict=True):
            value = wrap.ortvalue_from_numpy_with_onnx_type(ring, onnx_type)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(NEW + name, value)
        _bind_array(binding.bind_input, LENGTHS, self._lengths)
        _bind_array(binding.bind_input, SEEN, self._counts)
        _bind_array(binding.bind_output, NEW + SEEN, self._new_counts)
        self._rings, self._binding, self._oversized_steps = rings, binding, 0
        self._segment = np.empty(0)  # bound when its shape is known


def _bind_array(bind: Callable[..., None], name: str, array: NDArray[Any]) -> None:
    """The runtime uses the array where it lies, so the caller must keep it alive."""
    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
