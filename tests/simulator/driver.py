"""The CUDA driver's functions, as C callbacks that the real `cuda.bindings` and our C++ call."""

import ctypes
import functools
import inspect
import itertools
import subprocess
import tempfile
import threading
from collections import Counter
from ctypes import c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.bindings import driver as bindings

from tests.simulator import ptx, threads
from tests.simulator.memory import Fault, GlobalMemory

_NEWEST_PTX = {(12, 0): (8, 0), (12, 2): (8, 2), (12, 6): (8, 5), (12, 8): (8, 7), (13, 0): (9, 0)}
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuCtxPop", "cuGetError")
_NOT_IN_CAPTURE = (
    "cuStreamSync",
    "cuEventSync",
    "cuModuleLoad",
    "cuMemAlloc",
    "cuMemcpyH",
    "cuMemcpyDtoH",
)
_HANDLES = itertools.count(0x1000)
_FOLDER = tempfile.TemporaryDirectory(prefix="txl-simulator-")


class DriverError(Exception):
    """A failure that the real driver reports too, by this CUresult's name."""


class SimulatedGpu:
    """A machine's one GPU while it is entered. A fault is raised when it is left, if not before.

    Work runs as soon as it is queued, which is one of the orders that a single stream allows.
    """

    current = None

    def __init__(self, sm=86, multiprocessors=2, cuda_version=(13, 0)):
        self.sm, self.multiprocessors, self.cuda_version = sm, multiprocessors, cuda_version
        self.memory, self.failures, self.rewrite = GlobalMemory(), {}, lambda ptx: ptx
        self.images, self.objects, self.context = [], {}, next(_HANDLES)
        self.captured, self.faults, self._thread = None, [], threading.local()
        self.reset_counts()

    def reset_counts(self):
        self.calls, self.launches, self.bytes = Counter(), [], Counter()

    @property
    def waits(self):
        return self.calls["cuStreamSynchronize"] + self.calls["cuEventSynchronize"]

    def __enter__(self):
        library()
        self._outer, SimulatedGpu.current = SimulatedGpu.current, self
        return self

    def __exit__(self, *error):
        SimulatedGpu.current = self._outer
        if self.faults:
            raise self.faults[0]

    def store(self, array):
        address = self.memory.allocate(array.nbytes)
        self.array(address, array.shape, array.dtype)[...] = array
        return address

    def array(self, address, shape, dtype):
        n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.memory.at(address, n_bytes).view(dtype).reshape(shape)

    def submit(self, work):
        work() if self.captured is None else self.captured.append(work)

    def dispatch(self, name, arguments):
        try:
            if name in self.failures:
                raise DriverError(self.failures[name])
            if not (self._contexts or name.startswith(_NEED_NO_CONTEXT)):
                raise DriverError("INVALID_CONTEXT")
            if self.captured is not None and name.startswith(_NOT_IN_CAPTURE):
                raise Fault(f"{name} can't be captured")
            self.calls[name] += 1
            getattr(self, name)(*arguments)
        except DriverError as error:
            return int(getattr(bindings.CUresult, f"CUDA_ERROR_{error}"))
        except BaseException as error:  # none can cross the C caller
            self.faults.append(error)
            return int(bindings.CUresult.CUDA_ERROR_LAUNCH_FAILED)
        return 0

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _create(self, result, value=None):
        c_uint64.from_address(result).value = handle = next(_HANDLES)
        self.objects[handle] = value

    def _destroy(self, handle):
        if self.objects.pop(handle, self) is self:
            raise DriverError("INVALID_HANDLE")

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _destroy
    cuModuleUnload = _destroy

    def cuInit(self, flags):
        pass

    def cuGetErrorName(self, status: c_int, name):
        c_char_p.from_address(name).value = self._name = bindings.CUresult(status).name.encode()

    def cuDriverGetVersion(self, version):
        c_int.from_address(version).value = 1000 * self.cuda_version[0] + 10 * self.cuda_version[1]

    def cuDeviceGet(self, device, ordinal: c_int = 0):
        c_int.from_address(device).value = ordinal

    def cuCtxGetDevice(self, device):
        self.cuDeviceGet(device)

    def cuDeviceGetName(self, name, length: c_int, device):
        ctypes.memmove(name, b"Simulated GPU".ljust(length, b"\0"), length)

    def cuDeviceGetAttribute(self, value, attribute: c_int, device):
        c_int.from_address(value).value = {
            "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": self.sm // 10,
            "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": self.sm % 10,
            "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": self.multiprocessors,
        }[bindings.CUdevice_attribute(attribute).name]

    def cuDevicePrimaryCtxRetain(self, context, device):
        c_uint64.from_address(context).value = self.context

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, context):
        c_uint64.from_address(context).value = self._contexts.pop()

    def cuCtxGetCurrent(self, context):
        c_uint64.from_address(context).value = self._contexts[-1]

    def cuStreamCreate(self, stream, flags):
        self._create(stream)

    def cuEventCreate(self, event, flags):
        self._create(event)

    def cuStreamSynchronize(self, stream):
        pass

    def cuEventSynchronize(self, event):
        pass

    def cuEventRecord(self, event, stream):
        pass

    def cuEventElapsedTime(self, milliseconds, start, stop):
        c_float.from_address(milliseconds).value = 0.25

    def cuMemAlloc(self, address, n_bytes):
        c_uint64.from_address(address).value = self.memory.allocate(n_bytes)

    def cuMemFree(self, address):
        if self._contexts[-1] == self.context:  # the collector may free an earlier GPU's memory
            del self.memory.allocations[address]

    def cuMemsetD8Async(self, address, value: ctypes.c_uint8, n_bytes, stream):
        self.submit(lambda: self.memory.at(address, n_bytes).fill(value))

    def cuMemcpyHtoDAsync(self, address, host, n_bytes, stream):
        self.bytes["up"] += n_bytes
        ctypes.memmove(self.memory.at(address, n_bytes).ctypes.data, host, n_bytes)

    def cuMemcpyDtoHAsync(self, host, address, n_bytes, stream):
        self.bytes["down"] += n_bytes
        ctypes.memmove(host, self.memory.at(address, n_bytes).ctypes.data, n_bytes)

    def cuMemcpyDtoDAsync(self, target, source, n_bytes, stream):
        assert abs(target - source) >= n_bytes, "a copy may not overlap itself"
        self.bytes["within"] += n_bytes
        at = self.memory.at
        self.submit(lambda: np.copyto(at(target, n_bytes), at(source, n_bytes)))

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream, graph):
        self._create(graph, self.captured)
        self.captured = None

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._create(executable, self.objects[graph])

    def cuGraphLaunch(self, executable, stream):
        for work in self.objects[executable]:
            work()

    def cuModuleLoadData(self, module, image):
        """Machine code isn't simulated, so a cubin is refused, and the caller then offers PTX."""
        self.images.append("cubin" if ctypes.string_at(image, 4) == b"\x7fELF" else "ptx")
        if self.images[-1] == "cubin":
            raise DriverError("NO_BINARY_FOR_GPU")
        entry = ptx.parse(self.rewrite(ctypes.string_at(image).decode()))
        if entry.version > _NEWEST_PTX[self.cuda_version]:
            raise DriverError("UNSUPPORTED_PTX_VERSION")
        if not entry.target.isdigit() or int(entry.target) > self.sm:
            raise DriverError("INVALID_PTX")
        self._create(module, entry)

    def cuModuleGetFunction(self, function, module, name: c_char_p):
        if self.objects[module].name != name.decode():
            raise DriverError("NOT_FOUND")
        self._create(function, SimpleNamespace(entry=self.objects[module], shared_limit=48 * 1024))

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        assert bindings.CUfunction_attribute(attribute).name.endswith(
            "MAX_DYNAMIC_SHARED_SIZE_BYTES"
        )
        if value > 1024 * (64 if self.sm == 75 else 99):  # the least of any chip since Ampere
            raise DriverError("INVALID_VALUE")
        self.objects[function].shared_limit = value

    def cuLaunchKernel(
        self,
        function,
        x: c_uint32,
        y: c_uint32,
        z: c_uint32,
        block_x: c_uint32,
        block_y: c_uint32,
        block_z: c_uint32,
        shared_bytes: c_uint32,
        stream,
        parameters,
        extra,
    ):
        """Reads the arguments as the PTX declares them, not as the launcher believes."""
        entry, limit = self.objects[function].entry, self.objects[function].shared_limit
        fits = (block_x, block_y, block_z) == (entry.threads, 1, 1) and shared_bytes <= limit
        if extra or not (fits and 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16):
            raise DriverError("INVALID_VALUE")
        addresses = (c_void_p * len(entry.parameters)).from_address(parameters)
        sized = zip(addresses, entry.parameters.values(), strict=True)
        arguments = [int.from_bytes(ctypes.string_at(*each), "little") for each in sized]

        def work():
            self.launches.append(SimpleNamespace(name=entry.name, grid=(x, y, z), entry=entry))
            threads.launch(entry, (x, y, z), shared_bytes, arguments, self.memory)

        self.submit(work)


@functools.cache
def _callback(name):
    def call(*arguments):
        gpu = SimulatedGpu.current
        return gpu.dispatch(name, arguments) if gpu else int(bindings.CUresult.CUDA_ERROR_NO_DEVICE)

    _, *parameters = inspect.signature(getattr(SimulatedGpu, name)).parameters.values()
    types = (c_uint64 if p.annotation is p.empty else p.annotation for p in parameters)
    return ctypes.CFUNCTYPE(c_int, *types)(call)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _find_function(name):
    known = hasattr(SimulatedGpu, name.decode())
    return ctypes.cast(_callback(name.decode()), c_void_p).value if known else None


@functools.cache
def library():
    """Builds the stand-in libcuda, and binds this process's `cuda.bindings` to it for good.

    It doesn't take the real library's name, so TensorRT and ONNX Runtime go on seeing no driver.
    """
    path = Path(_FOLDER.name, "libsimulated_cuda.so")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    loaded = ctypes.CDLL(path)
    c_void_p.in_dll(loaded, "find_function").value = ctypes.cast(_find_function, c_void_p).value
    found = SimpleNamespace(_handle_uint=loaded._handle)
    with mock.patch("cuda.bindings._internal.driver.load_nvidia_dynamic_lib", return_value=found):
        if bindings.cuDriverGetVersion()[0] != bindings.CUresult.CUDA_ERROR_NO_DEVICE:
            raise RuntimeError(
                "this process uses a real GPU already; run these tests by themselves"
            )
    return path
