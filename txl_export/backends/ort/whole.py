"""model.onnx as any host would run it, on ONNX Runtime's CPU, CUDA or TensorRT provider."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.head import ComputedHead
from txl_export.backends.ort.session import CPU, open_session, runtime
from txl_export.backends.pool import Pool, Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.contract import NEW, SEEN
from txl_export.bundle.integrity import digest_of
from txl_export.bundle.memory import from_rings, to_rings
from txl_export.errors import InputError, UnavailableError
from txl_export.machine.onnx_runtime import GPU_PRECISIONS, load_onnxruntime

_CUDA = "CUDAExecutionProvider", {"use_tf32": "0"}  # fp32 means fp32
_PROFILED_BATCH = 64
_GPU = "cuda"


class WholeGraphBackend(Backend):
    """`name` is onnxruntime-whole for the CPU, onnxruntime-cuda or onnxruntime-tensorrt."""

    def __init__(self, bundle: Bundle, name: str, threads: int) -> None:
        self.contract, self.name, self.on_gpu = bundle.contract, name, name != "onnxruntime-whole"
        self.gives_hidden, precision = self.contract.output == "hidden", self.contract.precision
        if self.on_gpu and precision not in GPU_PRECISIONS:
            raise UnavailableError(
                f"{name} would run part of a {precision} bundle on the CPU; "
                "export in fp16, or build an engine and give --engine"
            )
        if precision == "bf16":
            raise UnavailableError(
                "ONNX Runtime has no bf16 products on a CPU, so it can't run this model.onnx; "
                "use --backend onnxruntime, or a GPU"
            )
        load_onnxruntime(gpu=self.on_gpu)
        providers: list[Any] = [_CUDA if self.on_gpu else CPU]
        if tensorrt := name == "onnxruntime-tensorrt":
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # this provider has no such option
            providers.insert(0, ("TensorrtExecutionProvider", _tensorrt_options(bundle)))
        self.session = open_session(bundle.path(files.MODEL), threads, providers)
        self.device = "CUDA device 0" if self.on_gpu else cpu_device(threads)
        self.pool = _BoundPool(
            self.contract, self.session, _GPU if self.on_gpu else "cpu", tensorrt
        )


class _BoundPool(Pool):
    """The last batch's memories stay bound on the device. A change of batch goes through the host."""

    def __init__(self, contract: Contract, session: Any, device: str, tensorrt: bool) -> None:
        super().__init__(contract)
        self._session, self._device, self._tensorrt = session, device, tensorrt
        self.head, self._names = ComputedHead(contract), [s.name for s in contract.states[1:]]
        self._parked: dict[int, Memory] = {}
        self._batch: list[int | None] = []
        self._seen: list[int] = []
        self._rings: list[Any] = []

    def _put(self, index: int, memory: Memory) -> None:
        copies = [np.array(tensor) for tensor in memory.tensors] if memory.seen else memory.tensors
        self._parked[index] = Memory(memory.seen, copies)

    def _get(self, index: int, seen: int) -> Memory:
        if index in self._parked:
            return Memory(seen, [np.array(tensor) for tensor in self._parked[index].tensors])
        rings = [ring.numpy() for ring in self._rings]
        return from_rings(self.contract, rings, self._batch.index(index), seen)

    def _drop(self, index: int) -> None:
        self._parked.pop(index, None)
        self._batch = [None if slot == index else slot for slot in self._batch]

    def _rewind(self, index: int, seen: int) -> None:
        if index in self._batch:
            self._seen[self._batch.index(index)] = seen

    def _step(self, step: Step) -> Prediction:
        if self._tensorrt and len(step.slots) > (most := _largest_batch(self.contract)):
            raise InputError(
                f"this provider takes up to {most} streams in a step, not {len(step.slots)}; "
                "use fewer, or --backend onnxruntime-cuda"
            )
        binding = self._session.io_binding()
        inputs = self.contract.feed(step.segment, step.lengths, step.token_types)
        binding.bind_output(self.contract.output)
        if self._names:
            self._bind_memories(binding, step)
            inputs[SEEN] = np.array(step.seen, np.int64)[:, None]
        for name, values in inputs.items():
            binding.bind_cpu_input(name, np.ascontiguousarray(values))
        self._session.run_with_iobinding(binding)
        values, *new_rings = binding.get_outputs()
        self._rings = new_rings if self._tensorrt else self._rings
        self._seen = (step.seen + step.lengths).tolist()
        vectors = values.numpy().reshape(-1, self.contract.output_width)
        return Prediction(self.head, vectors, step.lengths, step.targets)

    def _bind_memories(self, binding: Any, step: Step) -> None:
        if step.slots != self._batch:
            rings = [ring.numpy() for ring in self._rings]
            for row, slot in enumerate(self._batch):
                if slot is not None:
                    self._parked[slot] = from_rings(self.contract, rings, row, self._seen[row])
            self._batch, upload = [], runtime().OrtValue.ortvalue_from_numpy
            rings = to_rings(
                self.contract, [self._parked[s] for s in step.slots], self.contract.capacity
            )
            self._rings = [upload(ring, self._device) for ring in rings]
            self._batch, self._seen = list(step.slots), list(step.seen)
            for slot in step.slots:
                del self._parked[slot]
        for name, ring in zip(self._names, self._rings, strict=True):
            binding.bind_ortvalue_input(name, ring)
            if self._tensorrt:  # it doesn't promise to work in place, as ScatterND does
                binding.bind_output(NEW + name, self._device)
            else:
                binding.bind_ortvalue_output(NEW + name, ring)


def _tensorrt_options(bundle: Bundle) -> dict[str, Any]:
    """Without a profile the provider builds again for each new shape, and without a cache each run."""
    contract, half = bundle.contract, bundle.contract.precision == "fp16"
    options: dict[str, Any] = {"trt_fp16_enable": half, "trt_layer_norm_fp32_fallback": half}
    for bound, sizes in {
        "min": (1, 1),
        "opt": (1, contract.config.segment_len),
        "max": (_largest_batch(contract), contract.max_segment_len),
    }.items():
        shapes = (f"{s.name}:{'x'.join(map(str, s.sized(*sizes)))}" for s in contract.inputs)
        options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    with suppress(OSError, RuntimeError):  # a read-only or absent home only makes loading slower
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        # The provider's own key covers neither the weights nor TensorRT's release.
        folder = home / "txl-export" / f"onnxruntime-{_cache_key(bundle)}"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            for kind in ("engine", "timing"):
                options |= {f"trt_{kind}_cache_enable": True, f"trt_{kind}_cache_path": str(folder)}
    return options


def _cache_key(bundle: Bundle) -> str:
    packages = (f"{each.name} {each.version}" for each in metadata.distributions())
    releases = sorted(name for name in packages if name.startswith(("onnxruntime", "tensorrt")))
    return digest_of([bundle.graph_id, releases])[:16]


def _largest_batch(contract: Contract) -> int:
    """For TensorRT's profile. None of its tensors may have 2^31 elements."""
    config = contract.config
    widest = max(contract.max_segment_len, config.d_head) * config.n_heads * contract.capacity
    most = (2**31 - 1) // max(widest, contract.capacity * config.d_model)
    return max(1, min(_PROFILED_BATCH, most))
