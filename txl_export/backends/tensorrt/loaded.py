"""A deserialized engine: its stream, its scratch memory and its execution contexts."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any

from txl_export.backends.tensorrt import python_form
from txl_export.bundle.engine import Engine
from txl_export.errors import UnavailableError
from txl_export.kernels.geometry import OLDEST_SM
from txl_export.machine import cuda
from txl_export.machine.tensorrt import RTX, TITLES, load_library, message_log

_REBUILD = "build it again on this machine: txl-export build BUNDLE -o DIR"


class LoadedEngine:
    """All contexts share one stream and one scratch buffer, so callers hold `lock`."""

    def __init__(self, engine: Engine) -> None:
        self.gpu, self.engine = cuda.require_gpu(), engine
        self._trt = trt = load_library(engine.manifest.library)
        self.title = f"{TITLES[engine.manifest.library]} {trt.__version__}"
        self._check_fits()
        self.gpu.activate()
        if engine.manifest.needs_python:
            python_form.register(trt)
        self._log = message_log(trt)
        self._runtime = trt.Runtime(self._log)
        self._plan = self._runtime.deserialize_cuda_engine(engine.file.read_bytes())
        if self._plan is None:
            raise UnavailableError(
                f"{self.title} can't load {engine.file} on {self.gpu.name} ({self._log.reason()}); {_REBUILD}"
            )
        self.stream, self.lock = cuda.Stream(), threading.Lock()
        self._scratch = cuda.DeviceBuffer(self._plan.device_memory_size_v2)
        self._our_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._shared: dict[int, Any] = {}

    def shared_context(self, length: int) -> Any:
        """For shapes that come once. Bind it before each use."""
        profile = self._profile_for(length)
        if profile not in self._shared:
            self._shared[profile] = self.new_context(length, steady=False)
        return self._shared[profile]

    def new_context(self, length: int, *, steady: bool) -> Any:
        """A steady context keeps one shape, as a CUDA graph that is captured from it requires."""
        specializes = steady and self.engine.manifest.library == RTX
        settings = self._steady_settings if specializes else self._our_scratch
        context = self._plan.create_execution_context(settings)
        self._check(context is not None, "create an execution context")
        if profile := self._profile_for(length):
            context.set_optimization_profile_async(profile, self.stream.handle)
        context.set_device_memory(self._scratch.pointer, self._plan.device_memory_size_v2)
        return context

    def bind(self, context: Any, batch: int, length: int, pointers: Mapping[str, int]) -> None:
        for spec in self.engine.inputs:
            shaped = context.set_input_shape(spec.name, spec.sized(batch, length))
            self._check(shaped, f"take {batch} rows of {length} tokens")
        for name, pointer in pointers.items():
            self._check(context.set_tensor_address(name, pointer), f"bind {name}")

    def enqueue(self, context: Any) -> None:
        self._check(context.execute_async_v3(self.stream.handle), "run the step")

    @functools.cached_property
    def _steady_settings(self) -> Any:
        """TensorRT-RTX would specialize in the background, after the graph took generic kernels."""
        settings = self._plan.create_runtime_config()
        settings.set_execution_context_allocation_strategy(self._our_scratch)
        eagerly = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        settings.dynamic_shapes_kernel_specialization_strategy = eagerly
        # Shared, so that each new batch of streams doesn't compile the same kernels again.
        self._kernel_cache = settings.create_runtime_cache()
        self._check(settings.set_runtime_cache(self._kernel_cache), "make a kernel cache")
        return settings

    def _profile_for(self, length: int) -> int:
        """Profiles go from the general to the specific, and the last that fits is the best."""
        profiles = enumerate(self.engine.manifest.profiles)
        return max(index for index, shapes in profiles if length <= shapes.max_length)

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise UnavailableError(
                f"{self.title} couldn't {action} ({self._log.reason()}); run: txl-export doctor"
            )

    def _check_fits(self) -> None:
        built, gpu = self.engine.manifest, self.gpu
        if built.library_version.split(".")[:3] != self._trt.__version__.split(".")[:3]:
            raise UnavailableError(
                f"this engine was built by {TITLES[built.library]} {built.library_version}, and "
                f"this machine has {self._trt.__version__}; {_REBUILD}"
            )
        if gpu.sm < OLDEST_SM if built.sm is None else gpu.sm != built.sm:
            wanted = f"SM {built.sm}" if built.sm else f"SM {OLDEST_SM} or later"
            raise UnavailableError(
                f"this engine was built for {wanted}, and {gpu.name} is SM {gpu.sm}; {_REBUILD}"
            )
