"""A deserialized engine: its device, its scratch memory and its execution contexts."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from txl_export.backends.cuda import driver as cuda
from txl_export.backends.cuda.driver_device import DriverDevice, address
from txl_export.backends.cuda.interface import Span, Work
from txl_export.backends.cuda.kernels import binary
from txl_export.bundle.operator import OLDEST_SM
from txl_export.errors import UnavailableError
from txl_export.tensorrt import plugin as python_form
from txl_export.tensorrt.builders import RTX_CHIPS
from txl_export.tensorrt.libraries import RTX, TITLES, load_library, message_log
from txl_export.tensorrt.manifest import BODY, KERNELS, Engine, sized
from txl_export.tensorrt.plugin_library import load_plugin_library

_REBUILD = "build it again on this machine: txl-export build BUNDLE -o DIR"


class LoadedEngine:
    """All contexts share the device's stream and one scratch buffer."""

    def __init__(self, engine: Engine, *, whole: bool) -> None:
        file = engine.whole_file() if whole else engine.files[BODY]
        self.gpu, self.engine = cuda.require_gpu(), engine
        self._trt = trt = load_library(engine.manifest.library)
        self.title = f"{TITLES[engine.manifest.library]} {trt.__version__}"
        self._check_fits()
        self.device = DriverDevice(
            {} if whole else binary.unpack(engine.files[KERNELS].read_bytes())
        )
        if engine.plugin_library:
            load_plugin_library(trt, engine.plugin_library)
        elif engine.manifest.needs_python:
            python_form.register(trt)
        self._log = message_log(trt)
        self._runtime = trt.Runtime(self._log)
        self._plan = self._runtime.deserialize_cuda_engine(file.read_bytes())
        if self._plan is None:
            raise UnavailableError(
                f"{self.title} can't load {file} on {self.gpu.name} ({self._log.reason()}); {_REBUILD}"
            )
        self._io = (
            engine.manifest if whole or engine.manifest.body is None else engine.manifest.body
        )
        self._scratch = self.device.allocate(self._plan.device_memory_size_v2)
        self._our_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def prepare(self, batch: int, length: int, seats: int, spans: Mapping[str, Span]) -> Work:
        """What queues one run, in a context of its own: a CUDA graph needs that to stay as it is."""
        specializes, stream = self.engine.manifest.library == RTX, self.device.stream.handle
        context = self._plan.create_execution_context(
            self._settings if specializes else self._our_scratch
        )
        self._check(context is not None, "create an execution context")
        if profile := self._profile_for(length):
            context.set_optimization_profile_async(profile, stream)
        context.set_device_memory(address(self._scratch), self._scratch.n_bytes)
        for spec in self._io.inputs:
            shaped = context.set_input_shape(spec.name, sized(spec, batch, length, seats))
            self._check(shaped, f"take {batch} rows of {length} tokens")
        bound = {spec.name: spans[spec.name] for spec in self._io.inputs + self._io.outputs}
        for name, span in bound.items():
            self._check(context.set_tensor_address(name, address(span)), f"bind {name}")
        return functools.partial(self._enqueue, context, bound)

    def _enqueue(self, context: Any, bound: object) -> None:
        """`bound` is here to live as long as the context."""
        self._check(context.execute_async_v3(self.device.stream.handle), "run the step")

    @functools.cached_property
    def _settings(self) -> Any:
        """TensorRT-RTX would specialize in the background, after the graph took generic kernels."""
        settings = self._plan.create_runtime_config()
        settings.set_execution_context_allocation_strategy(self._our_scratch)
        eagerly = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        settings.dynamic_shapes_kernel_specialization_strategy = eagerly
        # Shared, so that each new context doesn't compile the same kernels again.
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
        portable = [sm for sm in RTX_CHIPS if sm >= OLDEST_SM]
        if gpu.sm not in ([built.sm] if built.sm else portable):
            wanted = f"SM {built.sm or ', '.join(map(str, portable))}"
            raise UnavailableError(
                f"this engine was built for {wanted}, and {gpu.name} is SM {gpu.sm}; {_REBUILD}"
            )
