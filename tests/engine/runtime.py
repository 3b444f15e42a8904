"""TensorRT's runtime on the simulated GPU, since the real one needs a real GPU.

Each plugin layer is the real Python plugin, deserialized from the real plan's bytes. ONNX's
reference evaluator computes the layers that would be TensorRT's own. The backend is held to the
rules that NVIDIA documents for contexts, addresses and CUDA graphs.
"""

import functools
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.engine.engines import ORIGINS
from txl_export.backends.cuda.attention import MAGIC, Program
from txl_export.backends.cuda.compiler import pack
from txl_export.bundle.contract import NEW
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.weights import Weights
from txl_export.tensorrt import plugin
from txl_export.tensorrt.graph import PluginOptions, body_graph, whole_graph
from txl_export.tensorrt.manifest import BodyLayout, sized

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")
pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")

from tests.simulator import SimulatedGpu

_SCRATCH_BYTES = 4096


def programs_in(plan):
    """The bytes that each plugin layer serialized into a plan."""
    rests = (plan[found.start() :] for found in re.finditer(re.escape(pack(MAGIC)), plan))
    return [rest[: len(Program.unpack(rest).pack())] for rest in rests]


def python_plugin(packed):
    """Returns the `enqueue` of a plugin that is deserialized, serialized, and deserialized again."""
    creator, phase = plugin.register(trt), trt.TensorRTPhase.RUNTIME
    field = trt.PluginField("program", packed, trt.PluginFieldType.UNKNOWN)
    first = creator.create_plugin("", trt.PluginFieldCollection([field]), phase)
    layer = creator.create_plugin("", first.get_fields_to_serialize(), phase).attach_to_context(
        None
    )

    def enqueue(addresses, shapes, workspace, stream):
        descriptions = [
            SimpleNamespace(dims=trt.Dims(shapes[name])) for name in layer.program.inputs
        ]
        inputs, outputs = (
            [addresses[n] for n in names] for names in (shapes, layer.program.outputs)
        )
        layer.on_shape_change(descriptions, [])
        layer.enqueue(descriptions, [], inputs, outputs, workspace, stream)

    return enqueue


@functools.cache
def _graph_of(plan):
    """Returns the plan's inputs, its outputs and an evaluator of its graph."""
    bundle, engine, whole = ORIGINS[plan]
    weights, io = Weights.of(bundle), engine
    options = PluginOptions(engine.manifest.sm) if engine.attention == "plugin" else None
    if whole:
        graph = whole_graph(bundle.contract, weights, options)
    else:
        io = BodyLayout(bundle.contract, weights, engine.attention)
        graph = body_graph(bundle.contract, weights, io, options)
    model = onnx.load_from_string(graph)
    onnx.load_external_data_for_model(model, str(bundle.folder))

    class RelativeAttention(OpRun):
        op_domain = "txl"

        def _run(self, *inputs, program, in_place, plugin_namespace, plugin_version):
            (packed,) = set(programs_in(plan))
            assert packed == program.tobytes()
            return _run_plugin(packed, inputs, in_place)

    return io.inputs, io.outputs, ReferenceEvaluator(model, new_ops=[RelativeAttention])


def _run_plugin(packed, inputs, in_place):
    gpu, program = SimulatedGpu.current, Program.unpack(packed)
    arrays = dict(zip(program.inputs, inputs, strict=True))
    addresses = {name: gpu.store(array) for name, array in arrays.items()}
    for name, like in program.outputs.items():
        shared = in_place and like != "query"
        addresses[name] = addresses[like] if shared else gpu.memory.allocate(arrays[like].nbytes)
    workspace = gpu.memory.allocate(program.workspace_bytes)
    with mock.patch.object(gpu, "calls", gpu.calls.copy()):  # they are the engine's, not the host's
        python_plugin(packed)(addresses, {k: a.shape for k, a in arrays.items()}, workspace, 1)
    outputs = [
        gpu.array(addresses[name], arrays[like].shape, arrays[like].dtype).copy()
        for name, like in program.outputs.items()
    ]
    for address in {workspace, *addresses.values()}:
        del gpu.memory.allocations[address]
    return tuple(outputs)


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

    def __init__(self, gpu, log, plan):
        self._gpu, self._log, (_, self._engine, self._whole) = gpu, log, ORIGINS[plan]
        self._inputs, self._outputs, self._evaluator = _graph_of(plan)

    def create_runtime_config(self):
        return _Settings()

    def create_execution_context(self, settings):
        strategy = getattr(settings, "_strategy", settings)
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        assert self._gpu.captured is None
        self._gpu.calls["create_execution_context"] += 1
        return _Context(self)


class _Context(_Imitation, real=trt.IExecutionContext):
    def __init__(self, plan):
        self._plan, self._gpu, self._manifest = plan, plan._gpu, plan._engine.manifest
        self._profile, self._shapes, self._addresses = 0, {}, {}
        self._scratch = self._warmed = None
        self._in_a_graph = False

    def set_optimization_profile_async(self, profile, stream):
        assert not self._shapes, "the profile comes before the shapes"
        self._profile = profile
        return True

    def set_device_memory(self, address, n_bytes):
        assert n_bytes >= _SCRATCH_BYTES
        self._scratch = self._gpu.memory.at(address, n_bytes)

    def set_input_shape(self, name, shape):
        assert not self._in_a_graph, "changing a context spoils the graph that was captured from it"
        (spec,) = (spec for spec in self._plan._inputs if spec.name == name)
        limits, self._shapes[name] = self._manifest.profiles[self._profile], shape
        largest = sized(spec, limits.max_batch, limits.max_length, self._manifest.max_streams)
        return all(1 <= n <= most for n, most in zip(shape, largest, strict=True))

    def set_tensor_address(self, name, address):
        assert not self._in_a_graph
        assert address % 256 == 0
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        gpu, plan, capturing = self._gpu, self._plan, self._gpu.captured is not None
        assert stream, "the default stream would synchronize the device"
        assert self._scratch is not None
        if capturing:
            assert self._warmed == self._shapes, "a first run at a shape can't be captured"
            self._in_a_graph = True
        if gpu.error and (capturing or not gpu.only_in_capture):
            plan._log.log(trt.ILogger.ERROR, gpu.error)
            return False
        self._warmed = dict(self._shapes)
        # Axes of one name have to agree, and every tensor needs an address.
        streams = next((s[0] for name, s in self._shapes.items() if name.startswith("mem_")), 0)
        sizes = *self._shapes[plan._inputs[0].name][:2], streams
        assert self._shapes == {spec.name: sized(spec, *sizes) for spec in plan._inputs}
        assert self._addresses.keys() == {spec.name for spec in plan._inputs + plan._outputs}
        gpu.enqueued.append((self._profile, *sizes[:2]))
        gpu.submit(functools.partial(self._run, sizes, dict(self._addresses)))
        return True

    def _run(self, sizes, addresses):
        plan, gpu = self._plan, self._gpu
        inputs, outputs = (
            {
                s.name: gpu.array(addresses[s.name], sized(s, *sizes), DTYPES[s.dtype].numpy)
                for s in side
            }
            for side in (plan._inputs, plan._outputs)
        )
        aliased = self._manifest.aliased if plan._whole else "slots" in inputs
        for name, output in outputs.items():
            shared = [k for k, v in (inputs | outputs).items() if np.shares_memory(v, output)]
            assert shared == [name.removeprefix(NEW)] * (aliased and "mem_" in name) + [name]
        with np.errstate(all="ignore"):
            results = dict(zip(outputs, plan._evaluator.run(list(outputs), inputs), strict=True))
        gpu.tamper(plan._engine, results)
        for name, output in outputs.items():
            assert (results[name].shape, results[name].dtype) == (output.shape, output.dtype)
            output[:] = results[name]


@contextmanager
def gpu_with_tensorrt(**properties):
    """The GPU. Set its `error` to fail an enqueue, or its `tamper` to spoil the results."""

    def runtime(log):
        def deserialize_cuda_engine(plan):
            if plan not in ORIGINS:
                log.log(trt.ILogger.ERROR, "Serialization assertion failed")
                return None
            return _Plan(gpu, log, plan)

        return SimpleNamespace(deserialize_cuda_engine=deserialize_cuda_engine)

    with SimulatedGpu(**properties) as gpu, mock.patch.object(trt, "Runtime", runtime):
        gpu.enqueued, gpu.error, gpu.only_in_capture = [], None, False
        gpu.tamper = lambda engine, results: None
        yield gpu
