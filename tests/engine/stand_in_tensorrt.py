"""TensorRT's runtime on the stand-in driver. ONNX Runtime computes what the plan was built from.

It holds the backend to the rules that NVIDIA documents for contexts, addresses and CUDA graphs.
"""

import functools
import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.engine.engines import ORIGINS
from tests.plugin.graphs import cpu_session
from tests.plugin.stand_in_driver import stand_in
from txl_export.backends.cuda.kernels import binary
from txl_export.backends.cuda.kernels.routines import SCALARS, Routine
from txl_export.bundle.contract import NEW
from txl_export.tensorrt.fusion import Fusion
from txl_export.tensorrt.graph import body_graph, engine_graph
from txl_export.tensorrt.manifest import KERNELS, sized

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")
pytest.importorskip("triton", reason="Triton is not installed")

from tests.plugin.interpreter import interpreted
from txl_export.backends.cuda.kernels.compiler import function_of

_SCRATCH_BYTES = 4096
_ALIGNMENT = 256


@functools.cache
def _session(bundle, engine, whole):
    fusion = Fusion(86) if engine.attention == "plugin" else None
    graph = (
        engine_graph(bundle, fusion) if whole else body_graph(bundle, engine.manifest.body, fusion)
    )
    return cpu_session(bundle, graph)


def _interpret(device, routines, kernel, grid, values):
    """A compiled routine's source, on the arguments as its PTX would read them."""
    routine = Routine(**json.loads(routines[kernel]))
    function, arguments = function_of(routine), {}
    names = [name for name in function.arg_names if name not in routine.constants]
    assert values[len(names) :] == [0, 0]
    for name, value in zip(names, values, strict=False):
        if name in routine.pointers:
            dtype = getattr(torch, routine.pointers[name])
            assert value % (16 if name in routine.aligned else dtype.itemsize) == 0
            arguments[name] = torch.from_numpy(device.bytes_at(value)).view(dtype)
        else:
            arguments[name] = np.int32(value).view(SCALARS[name]).item()
    with interpreted():
        function[grid](**arguments, **routine.constants)


class _Imitation:
    """Has only methods and attributes that the real class has."""

    def __init_subclass__(cls, real):
        assert {name for name in vars(cls) if not name.startswith("_")} <= set(dir(real))
        cls._real = real

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(self._real, name)
        super().__setattr__(name, value)


class _Settings(_Imitation, real=trt.IRuntimeConfig):
    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class _Plan(_Imitation, real=trt.ICudaEngine):
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, device, log, bundle, engine, whole):
        self._device, self._log, self._bundle, self._engine = device, log, bundle, engine
        self._whole, self._io = whole, engine.manifest if whole else engine.manifest.body

    def create_runtime_config(self):
        return _Settings()

    def create_execution_context(self, settings):
        strategy = getattr(settings, "_strategy", settings)
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        assert not self._device.capturing
        self._device.calls.append("create_execution_context")
        return _Context(self)


class _Context(_Imitation, real=trt.IExecutionContext):
    def __init__(self, plan):
        self._plan, self._device, self._engine = plan, plan._device, plan._engine
        self._profile, self._shapes, self._pointers = 0, {}, {}
        self._scratch = self._warmed = None
        self._in_a_graph = False

    def set_optimization_profile_async(self, profile, stream):
        assert not self._shapes, "the profile comes before the shapes"
        self._profile = profile
        return True

    def set_device_memory(self, pointer, n_bytes):
        assert n_bytes >= _SCRATCH_BYTES
        self._scratch = self._device.bytes_at(pointer, n_bytes)

    def set_input_shape(self, name, shape):
        assert not self._in_a_graph, "changing a context spoils the graph that was captured from it"
        (spec,) = (spec for spec in self._plan._io.inputs if spec.name == name)
        limits = self._engine.manifest.profiles[self._profile]
        seats = getattr(self._plan._io, "max_streams", None)
        largest = sized(spec, limits.max_batch, limits.max_length, seats)
        self._shapes[name] = shape
        return all(
            a <= n <= z for a, n, z in zip(sized(spec, 1, 1, 1), shape, largest, strict=True)
        )

    def set_tensor_address(self, name, pointer):
        assert not self._in_a_graph
        assert pointer % _ALIGNMENT == 0
        self._pointers[name] = pointer
        return True

    def execute_async_v3(self, stream):
        device, io = self._device, self._plan._io
        assert stream, "the default stream would synchronize the device"
        assert self._scratch is not None
        if device.capturing:
            assert self._warmed == self._shapes, "a first run at a shape can't be captured"
            self._in_a_graph = True
        if device.error and (device.capturing or not device.only_in_capture):
            self._plan._log.log(trt.ILogger.ERROR, device.error)
            return False
        self._warmed = dict(self._shapes)
        # Axes of one name have to agree, and every tensor needs an address.
        seats = self._shapes[self._plan._bundle.contract.memory_names[0]][0]
        sizes = *self._shapes[io.inputs[0].name][:2], seats
        assert self._shapes == {spec.name: sized(spec, *sizes) for spec in io.inputs}
        assert self._pointers.keys() == {spec.name for spec in io.inputs + io.outputs}
        device.enqueued.append((self._profile, *sizes[:2]))
        device.submit(functools.partial(self._run, sizes, dict(self._pointers)))
        return True

    def _run(self, sizes, pointers):
        engine, bundle, io = self._engine, self._plan._bundle, self._plan._io
        inputs, outputs = (
            {
                s.name: self._device.array_at(pointers[s.name], sized(s, *sizes), s.dtype)
                for s in side
            }
            for side in (io.inputs, io.outputs)
        )
        in_place = bundle.contract.memory_names if engine.attention == "plugin" else []
        for name, output in outputs.items():
            shared = [k for k, v in (inputs | outputs).items() if np.shares_memory(v, output)]
            source = name.removeprefix(NEW)
            assert shared == [source] * (source in in_place) + [name]
        results = _session(bundle, engine, self._plan._whole)(inputs)
        self._device.tamper(engine, results)
        for name, output in outputs.items():
            output[:] = results[name]


class _Routines(dict):
    """The key of each kernel of every engine that has been built, whenever that was."""

    def __iter__(self):
        for _, engine, whole in ORIGINS.values():
            self.update({} if whole else _keys_in(engine.files[KERNELS]))
        return super().__iter__()


@functools.cache
def _keys_in(path):
    return {kernel: key for key, kernel in binary.unpack(path.read_bytes()).items()}


@contextmanager
def stand_in_gpu(**properties):
    """The device. Set its `error` to fail an enqueue, or its `tamper` to spoil the results."""

    def runtime(log):
        def deserialize_cuda_engine(plan):
            if plan not in ORIGINS:
                log.log(trt.ILogger.ERROR, "Serialization assertion failed")
                return None
            return _Plan(device, log, *ORIGINS[plan])

        return SimpleNamespace(deserialize_cuda_engine=deserialize_cuda_engine)

    with stand_in(**properties) as device, mock.patch.object(trt, "Runtime", runtime):
        device.enqueued, device.error, device.only_in_capture = [], None, False
        device.tamper = lambda engine, results: None
        device.kernels = _Routines()
        device.run_kernel = functools.partial(_interpret, device, device.kernels)
        yield device
