"""A TensorRT engine as a backend. Memories, hidden states and distributions stay on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from txl_export.backends.backend import Backend
from txl_export.backends.cuda.compiler import AMPERE, Unpacker
from txl_export.backends.cuda.device import Buffer, Device, Work
from txl_export.backends.cuda.head import DeviceHead, DeviceVectors
from txl_export.backends.cuda.pool import DevicePool, Rings, bytes_of
from txl_export.backends.cuda.weights import Rows, upload_tables
from txl_export.backends.head import ComputedHead, Head
from txl_export.backends.pool import Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.contract import NEW
from txl_export.bundle.memory import Floats
from txl_export.bundle.weights import Weights
from txl_export.errors import UnavailableError
from txl_export.tensorrt import plugin
from txl_export.tensorrt.libraries import RTX, RTX_CHIPS, TITLES, load_library, message_log
from txl_export.tensorrt.manifest import BODY, KERNELS, REBUILD, BodyLayout, Engine, sized


class TensorRtBackend(Backend):
    """Runs the folder's body engine, or its whole engine if it has no other or `whole` is set.

    It never loads the folder's plugin library: the Python plugin launches the same kernels.
    """

    name = "tensorrt"
    on_gpu = True

    def __init__(self, bundle: Bundle, engine_path: Path, *, whole: bool = False) -> None:
        self.contract, self.engine = bundle.contract, Engine(engine_path)
        self.engine.check_matches(bundle)
        self.whole = whole or not self.engine.manifest.body
        self.gives_hidden = not self.whole or self.contract.output == "hidden"
        packed = None if self.whole else self.engine.files[KERNELS].read_bytes()
        self._device = Device(Unpacker(packed).kernels() if packed else {})
        with self._device.in_use():
            file = self.engine.whole_file() if self.whole else self.engine.files[BODY]
            self._plan = plan = _Plan(self.engine, file, self._device)
            self.pool = _WholePool(self.contract, plan) if self.whole else _BodyPool(bundle, plan)

    @property
    def can_capture(self) -> bool:
        return self._device.can_capture

    @property
    def device(self) -> str:  # type: ignore[override]
        title = f"{self._device.gpu.name}, {self._plan.title}, {self.engine.attention} attention"
        return title if self.can_capture else f"{title}, without CUDA graphs (capture failed)"


class _Plan:
    """A deserialized engine. All its execution contexts share one stream and one scratch buffer."""

    def __init__(self, engine: Engine, file: Path, device: Device) -> None:
        self.engine, self.device = engine, device
        self._trt = trt = load_library(engine.manifest.library)
        self.title = f"{TITLES[engine.manifest.library]} {trt.__version__}"
        self._log = message_log(trt)
        self._check_fits()
        if engine.attention == "plugin":
            plugin.register(trt)
        self._runtime = trt.Runtime(self._log)
        self._plan = self._runtime.deserialize_cuda_engine(file.read_bytes())
        if self._plan is None:
            raise UnavailableError(
                f"{self.title} can't load {file} on {device.gpu.name} ({self._log.reason()}); {REBUILD}"
            )
        self._scratch = device.allocate(self._plan.device_memory_size_v2)
        self._our_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def prepare(
        self, io: Engine | BodyLayout, sizes: tuple[int, int, int], buffers: Mapping[str, Buffer]
    ) -> Work:
        """Returns what queues one run, in a context of its own, which a CUDA graph needs unchanged."""
        manifest, (batch, length, _) = self.engine.manifest, sizes
        settings = self._rtx_settings if manifest.library == RTX else self._our_scratch
        context = self._plan.create_execution_context(settings)
        self._check(context is not None, "create an execution context")
        # Profiles go from the general to the specific, and the last that fits is the best.
        fitting = [i for i, each in enumerate(manifest.profiles) if length <= each.max_length]
        if profile := fitting[-1]:
            context.set_optimization_profile_async(profile, self.device.stream)
        context.set_device_memory(self._scratch.address, self._scratch.n_bytes)
        for spec in io.inputs:
            shaped = context.set_input_shape(spec.name, sized(spec, *sizes))
            self._check(shaped, f"take {batch} rows of {length} tokens")
        bound = {spec.name: buffers[spec.name] for spec in io.inputs + io.outputs}
        for name, buffer in bound.items():
            self._check(context.set_tensor_address(name, buffer.address), f"bind {name}")
        return functools.partial(self._enqueue, context, bound)

    def _enqueue(self, context: Any, bound: object) -> None:
        """`bound` is here to live as long as the context."""
        self._check(context.execute_async_v3(self.device.stream), "run the step")

    @functools.cached_property
    def _rtx_settings(self) -> Any:
        """TensorRT-RTX would specialize in the background, after the graph took generic kernels."""
        settings = self._plan.create_runtime_config()
        settings.set_execution_context_allocation_strategy(self._our_scratch)
        eagerly = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        settings.dynamic_shapes_kernel_specialization_strategy = eagerly
        # Shared, so that each new context doesn't compile the same kernels again.
        self._kernel_cache = settings.create_runtime_cache()
        self._check(settings.set_runtime_cache(self._kernel_cache), "make a kernel cache")
        return settings

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise UnavailableError(
                f"{self.title} couldn't {action} ({self._log.reason()}); run: txl-export doctor"
            )

    def _check_fits(self) -> None:
        built, gpu = self.engine.manifest, self.device.gpu
        if built.library_version.split(".")[:3] != self._trt.__version__.split(".")[:3]:
            raise UnavailableError(
                f"this engine was built by {TITLES[built.library]} {built.library_version}, and "
                f"this machine has {self._trt.__version__}; {REBUILD}"
            )
        chips = [built.sm] if built.sm else [sm for sm in RTX_CHIPS if sm >= AMPERE]
        if gpu.sm not in chips:
            raise UnavailableError(
                f"this engine was built for SM {', '.join(map(str, chips))}, "
                f"and {gpu.name} is SM {gpu.sm}; {REBUILD}"
            )


class _BodyPool(DevicePool):
    def __init__(self, bundle: Bundle, plan: _Plan) -> None:
        super().__init__(bundle.contract, plan.device)
        weights, engine = Weights.of(bundle), plan.engine
        tables = upload_tables(self.device, self.contract, weights.shared)
        self._plan, self._layout = plan, BodyLayout(self.contract, weights, engine.attention)
        layout, self._max_batch = self._layout, engine.max_batch
        self.inputs, self.results = layout.step_inputs, layout.outputs[:1]
        first, most = engine.max_batch + 1, engine.manifest.max_streams
        self.rings = Rings(self.device, layout.contract, layout.capacity, first, most)
        self._tables = {name: tables[name].values for name in layout.tables}
        self.head = DeviceHead(self.device, self.contract, weights.shared, tables)

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Buffer]) -> Work:
        layout, rings = self._layout, self.rings
        buffers = {**tensors, **self._tables}
        for name, ring in zip(self.contract.memory_names, rings.buffers, strict=True):
            buffers[name] = buffers[NEW + name] = ring
        if layout.has_slots:
            return self._plan.prepare(layout, (batch, length, rings.n_rows), buffers)
        spec = layout.outputs[1]
        buffers[spec.name] = self.device.allocate(bytes_of(spec, batch, length))
        enqueue = self._plan.prepare(layout, (batch, length, batch), buffers)
        states = Rows(buffers[spec.name], 0, spec.sized(batch)[-1], spec.dtype, is_padded=False)

        def step() -> None:
            enqueue()
            rings.remember(states, batch, length, tensors)

        return step


class _WholePool(DevicePool):
    """model.engine computes every distribution on every step, and the host samples them."""

    def __init__(self, contract: Contract, plan: _Plan) -> None:
        super().__init__(contract, plan.device)
        self._plan, engine, self.head = plan, plan.engine, ComputedHead(contract)
        self._max_batch = engine.max_batch
        self.rings = Rings(self.device, contract, contract.capacity, engine.max_batch + 1)
        self.inputs = [spec for spec in engine.inputs if spec.name not in contract.memory_names]
        self.results = [spec for spec in engine.outputs if not spec.name.startswith(NEW)]
        apart = contract.states[:1] if engine.manifest.aliased else contract.states
        self._new_states = {
            NEW + spec.name: self.device.allocate(bytes_of(spec, engine.max_batch, 1))
            for spec in apart
        }

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Buffer]) -> Work:
        device, engine, n_bytes = self.device, self._plan.engine, batch * self.rings.row_bytes
        rings = dict(zip(self.contract.memory_names, self.rings.buffers, strict=True))
        buffers = {**tensors, **rings, **{NEW + name: ring for name, ring in rings.items()}}
        buffers |= self._new_states
        enqueue = self._plan.prepare(engine, (batch, length, batch), buffers)

        def step() -> None:
            enqueue()
            for name, ring in rings.items():
                if buffers[NEW + name] is not ring:
                    device.copy(ring, buffers[NEW + name].part(0, n_bytes))

        return step

    def _predict(self, step: Step, *results: DeviceVectors) -> Prediction:
        if step.targets is None or len(results) == 1:
            return super()._predict(step, *results)
        return _ScoredPrediction(self.head, step, *results)


class _ScoredPrediction(Prediction):
    """Its losses are the engine's own, so scoring downloads no distribution."""

    def __init__(
        self, head: Head, step: Step, log_probs: DeviceVectors, losses: DeviceVectors
    ) -> None:
        super().__init__(head, log_probs, step.lengths, step.targets)
        self._losses = losses

    def nll(self) -> Floats:
        losses = np.asarray(self._losses).reshape(len(self._lengths), -1)
        return np.where(np.arange(losses.shape[1]) < self._lengths[:, None], losses, np.float32(0))
