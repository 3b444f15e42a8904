"""ONNX Runtime's CUDA and TensorRT providers, with the memories bound on the device."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.backend import Backend, State
from txl_export.backends.head import Head
from txl_export.backends.ort.clusters import ClusterSessions
from txl_export.backends.ort.session import open_session, runtime
from txl_export.backends.prediction import HiddenPrediction, Prediction
from txl_export.bundle import Bundle, Memory, files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.bundle.memory import Ints, from_rings, to_rings
from txl_export.errors import UnavailableError
from txl_export.machine.onnx_runtime import load_onnxruntime
from txl_export.plugin.cuda import find_gpu

_CUDA = ("CUDAExecutionProvider", {"use_tf32": "0"})  # fp32 means fp32
_DEVICE = "cuda"


class OrtGpuBackend(Backend):
    """Runs body_gpu.onnx, and then only those clusters of the vocabulary that are needed."""

    on_gpu = True

    def __init__(self, bundle: Bundle, threads: int, *, tensorrt: bool) -> None:
        self.contract, self._bundle, self._threads = bundle.contract, bundle, threads
        self.name = "onnxruntime-tensorrt" if tensorrt else "onnxruntime-cuda"
        if self.contract.precision not in ("fp32", "fp16"):
            raise UnavailableError(
                f"{self.name} would run part of a {self.contract.precision} bundle on the CPU; "
                "export in fp16, or build an engine and give --engine"
            )
        load_onnxruntime(gpu=True)
        providers: list[Any] = [_CUDA]
        if tensorrt:
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # this provider has no such option
            half = self.contract.precision == "fp16"
            options = {"trt_fp16_enable": half, "trt_layer_norm_fp32_fallback": half}
            providers.insert(0, ("TensorrtExecutionProvider", options))
        self.session = self._open(files.GPU_BODY, providers)
        # The CUDA provider's ScatterND works in place. TensorRT promises no such thing.
        self.in_place = not tensorrt
        self.device = gpu.name if (gpu := find_gpu()) else "CUDA device 0"
        # Always on the CUDA provider: the row count varies, and TensorRT would rebuild for each.
        self.head = Head(self.contract, ClusterSessions(bundle, threads, [_CUDA]))

    def load(self, memories: Sequence[Memory]) -> State:
        return _OrtGpuState(self, memories)

    def _open(self, name: str, providers: list[Any]) -> Any:
        return open_session(self._bundle.path(name), self._threads, providers)


class _OrtGpuState(State):
    def __init__(self, backend: OrtGpuBackend, memories: Sequence[Memory]) -> None:
        super().__init__(backend.contract, memories)
        self._backend, self._counts = backend, self.seen[:, None].copy()
        rings = to_rings(self.contract, memories, self.contract.capacity)

        def on_device() -> list[Any]:
            return [
                runtime().OrtValue.ortvalue_from_numpy(ring.copy(), _DEVICE, 0) for ring in rings
            ]

        old = on_device()
        new = old if backend.in_place else on_device()
        self._turns = [(old, self._binding(old, new)), (new, self._binding(new, old))]

    def memory(self, row: int) -> Memory:
        rings = [ring.numpy() for ring in self._turns[0][0]]
        return from_rings(self.contract, rings, row, int(self._counts[row, 0]))

    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        contract, binding = self.contract, self._turns[0][1]
        hidden = np.empty((*segment.shape[:2], contract.config.d_model), np.float32)
        counts = np.empty_like(self._counts)
        inputs = {contract.input: segment, LENGTHS: lengths[:, None], SEEN: self._counts}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, array in ("hidden", hidden), (NEW + SEEN, counts):
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.synchronize_inputs()
        self._backend.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        self._counts = counts
        self._turns.reverse()
        return HiddenPrediction(self._backend.head, hidden, lengths, targets)

    def _binding(self, old: list[Any], new: list[Any]) -> Any:
        binding = self._backend.session.io_binding()
        for name, source, result in zip(self.contract.memory_names, old, new, strict=True):
            binding.bind_ortvalue_input(name, source)
            binding.bind_ortvalue_output(NEW + name, result)
        return binding
