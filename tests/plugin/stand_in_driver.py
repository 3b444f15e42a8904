"""A CUDA driver on host memory, stricter than the real one about what would go wrong there.

Queued work runs only when something waits for it, new memory is full of NaN, and every copy must
lie within one allocation. Each call's arguments also go through the real bindings' conversions.
"""

import ctypes
import gc
import itertools
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from txl_export.backends.cuda import driver as cuda

real = pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")
_HAS_DRIVER = True
try:
    real.cuDriverGetVersion()
except Exception:
    _HAS_DRIVER = False

_FORBIDDEN_IN_CAPTURE = {
"cuStreamSynchronize", "cuEventSynchronize", "cuModuleLoadData", "cuMemAlloc", "cuMemAllocHost", "cuGraphLaunch",
}  # fmt: skip
_converted = set()


def _check_conversions(name, arguments):
    """The real call converts its arguments, and only then finds that there is no driver."""
    signature = name, *map(type, arguments)
    if _HAS_DRIVER or signature in _converted:  # a driver would act on these made-up handles
        return
    _converted.add(signature)
    gc.disable()  # a finalizer would call the bindings while they hold their lock
    try:
        with pytest.raises(Exception, match=r"(?i)libcuda|driver|not found") as raised:
            getattr(real, name)(*arguments)
    finally:
        gc.enable()
    assert not isinstance(raised.value, TypeError | OverflowError)


class Device:
    def __init__(self, sm=86, multiprocessors=84, cuda_version=13000):
        self.sm, self.multiprocessors, self.cuda_version = sm, multiprocessors, cuda_version
        self.calls, self.launches, self.failures = [], [], {}
        self.allocations, self.pinned = {}, {}
        self.uploaded = self.downloaded = self.copied = 0
        self.kernels, self.run_kernel = [], None  # for tests that launch any
        self._queue, self._captured = [], None
        self._objects, self._numbers = {}, itertools.count(1)

    def bytes_at(self, pointer, n_bytes=None, pool=None):
        for start, memory in (self.allocations if pool is None else pool).items():
            if start <= pointer and pointer + (n_bytes or 1) <= start + len(memory):
                return memory[pointer - start :][:n_bytes]
        raise AssertionError(f"{n_bytes} bytes at {pointer:#x} are in no allocation")

    def array_at(self, pointer, shape, dtype):
        n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.bytes_at(pointer, n_bytes).view(dtype).reshape(shape)

    def submit(self, work):
        (self._queue if self._captured is None else self._captured).append(work)

    @property
    def capturing(self):
        return self._captured is not None

    def dispatch(self, name, *arguments):
        _check_conversions(name, arguments)
        assert not (self.capturing and name in _FORBIDDEN_IN_CAPTURE)
        self.calls.append(name)
        result = getattr(self, name)(*arguments)
        if name in self.failures:
            return (getattr(real.CUresult, self.failures[name]),)
        return (real.CUresult.CUDA_SUCCESS,) + (() if result is None else (result,))

    def _new(self, value=None):
        number = next(self._numbers)
        self._objects[number] = value
        return number

    def _allocate(self, pool, n_bytes):
        raw = np.full(n_bytes + 256, 0xFF, np.uint8)
        memory = raw[-raw.ctypes.data % 256 :][:n_bytes]
        pool[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _forget(self, handle):
        del self._objects[int(handle)]

    def _nothing(self, *arguments):
        pass

    cuInit = cuCtxSetCurrent = cuEventRecord = _nothing
    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _forget

    def cuDriverGetVersion(self):
        return self.cuda_version

    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return b"Stand-in GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        values = {"MAJOR": self.sm // 10, "MINOR": self.sm % 10, "COUNT": self.multiprocessors}
        return values[attribute.name.split("_")[-1]]

    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(self._new())

    def cuStreamCreate(self, flags):
        return real.CUstream(self._new())

    def cuEventCreate(self, flags):
        return real.CUevent(self._new())

    def cuEventElapsedTime(self, start, stop):
        return 0.25

    def cuStreamSynchronize(self, stream):
        while self._queue:
            self._queue.pop(0)()

    cuEventSynchronize = cuStreamSynchronize

    def cuMemAlloc(self, n_bytes):
        return real.CUdeviceptr(self._allocate(self.allocations, n_bytes))

    def cuMemAllocHost(self, n_bytes):
        return self._allocate(self.pinned, n_bytes)

    def cuMemFree(self, pointer):
        del self.allocations[pointer]

    def cuMemFreeHost(self, pointer):
        del self.pinned[pointer]

    def cuMemsetD8Async(self, pointer, value, n_bytes, stream):
        self.submit(lambda: self.bytes_at(pointer, n_bytes).fill(value))

    def cuMemcpyHtoDAsync(self, pointer, host, n_bytes, stream):
        self.uploaded += n_bytes
        self.submit(lambda: self._copy(self.bytes_at(pointer, n_bytes).ctypes.data, host, n_bytes))

    def cuMemcpyDtoHAsync(self, host, pointer, n_bytes, stream):
        self.downloaded += n_bytes
        self.submit(lambda: self._copy(host, self.bytes_at(pointer, n_bytes).ctypes.data, n_bytes))

    def cuMemcpyDtoDAsync(self, target, source, n_bytes, stream):
        assert abs(target - source) >= n_bytes, "a copy may not overlap itself"
        self.copied += n_bytes
        self.submit(
            lambda: np.copyto(self.bytes_at(target, n_bytes), self.bytes_at(source, n_bytes))
        )

    _copy = staticmethod(ctypes.memmove)

    def cuStreamBeginCapture(self, stream, mode):
        self._captured = []

    def cuStreamEndCapture(self, stream):
        captured, self._captured = self._captured, None
        return real.CUgraph(self._new(captured))

    def cuGraphInstantiate(self, graph, flags):
        return real.CUgraphExec(self._new(self._objects[int(graph)]))

    def cuGraphLaunch(self, executable, stream):
        self._queue += self._objects[int(executable)]

    def cuModuleLoadData(self, image):
        kernel = next(k for k in self.kernels if image in (k.cubin, k.ptx.encode() + b"\0"))
        if image == kernel.cubin and kernel.sm != self.sm:
            self.failures["cuModuleLoadData"] = "CUDA_ERROR_NO_BINARY_FOR_GPU"
        else:
            self.failures.pop("cuModuleLoadData", None)
        return real.CUmodule(self._new(kernel))

    def cuModuleGetFunction(self, module, name):
        kernel = self._objects[int(module)]
        assert f".entry {name.decode()}(" in kernel.ptx
        return real.CUfunction(self._new(SimpleNamespace(kernel=kernel, shared_limit=48 * 1024)))

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self._objects[int(function)].shared_limit = value

    def cuLaunchKernel(self, function, x, y, z, *rest):
        """Reads the arguments as the compiled code declares them, not as the launcher believes."""
        *block, shared_bytes, stream, addresses, extra = rest
        loaded = self._objects[int(function)]
        kernel, types = loaded.kernel, declared_parameters(loaded.kernel.ptx)
        assert block == [int(re.search(r"\.reqntid (\d+)", kernel.ptx)[1]), 1, 1]
        assert kernel.shared_bytes == shared_bytes <= loaded.shared_limit
        assert not extra
        slots = (ctypes.c_void_p * len(types)).from_address(addresses)
        values = [kind.from_address(slot).value for kind, slot in zip(types, slots, strict=True)]
        self.launches.append((kernel, stream))
        self.submit(lambda: self.run_kernel(kernel, (x, y, z), values))


def declared_parameters(ptx):
    declarations = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1].split(",")
    return [ctypes.c_uint64 if re.search(r"\.[ub]64", d) else ctypes.c_int32 for d in declarations]


class _Bindings:
    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        if name.startswith("cu"):
            return lambda *arguments: self._device.dispatch(name, *arguments)
        return getattr(real, name)


@contextmanager
def stand_in(**properties):
    device = Device(**properties)
    cuda.require_gpu.cache_clear()
    try:
        with mock.patch.object(cuda, "driver", return_value=_Bindings(device)):
            yield device
    finally:
        cuda.require_gpu.cache_clear()
