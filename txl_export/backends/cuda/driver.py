"""The few CUDA driver calls that the plugin and the TensorRT backend make, with errors checked."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.errors import UnavailableError
from txl_export.optional import PackageError, require


def driver() -> Any:
    return require("cuda.bindings.driver", "running on a GPU", "cuda-bindings")


def call(function: str, *arguments: Any) -> Any:
    """The bindings return a status and then the results. This returns the result, if any."""
    status, *results = getattr(driver(), function)(*arguments)
    if int(status):
        remedy = "run: txl-export doctor"
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            remedy = "use fewer streams, or build with a smaller --max-batch"
        raise UnavailableError(f"{function} failed with {status.name}; {remedy}")
    return results[0] if results else None


class Gpu:
    """The first visible device and its primary context, which TensorRT uses too."""

    def __init__(self) -> None:
        try:
            call("cuInit", 0)
        except UnavailableError:
            raise
        except Exception as error:  # the bindings' error for a missing libcuda varies by version
            raise UnavailableError(
                "this machine has no NVIDIA driver; use a machine with an NVIDIA GPU"
            ) from error
        major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
        if major < driver().CUDA_VERSION // 1000:
            raise PackageError(
                f"cuda-bindings is newer than the driver's CUDA {major}.{minor}",
                f"pip install 'cuda-bindings<{major + 1}'",
            )
        device = call("cuDeviceGet", 0)

        def attribute(name: str) -> int:
            key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return call("cuDeviceGetAttribute", key, device)

        self.name: str = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        self.sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.cuda_version = f"{major}.{minor}"
        self._context = call("cuDevicePrimaryCtxRetain", device)

    def activate(self) -> None:
        """The current context belongs to a thread, so each entry point calls this."""
        call("cuCtxSetCurrent", self._context)

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        """Free a handle when its owner goes. At exit the driver frees everything itself."""
        bindings = driver()

        def release() -> None:
            bindings.cuCtxSetCurrent(self._context)
            getattr(bindings, function)(handle)

        weakref.finalize(owner, release).atexit = False


@functools.cache
def require_gpu() -> Gpu:
    return Gpu()


def find_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except UnavailableError:
        return None


class DeviceBuffer:
    def __init__(self, n_bytes: int) -> None:
        self.pointer = int(call("cuMemAlloc", max(n_bytes, 1)))
        require_gpu().release_with(self, "cuMemFree", self.pointer)


def pinned_bytes(n_bytes: int) -> NDArray[np.uint8]:
    """Page-locked host memory, which lives as long as any view of it."""
    pointer = int(call("cuMemAllocHost", n_bytes))
    memory = (ctypes.c_uint8 * n_bytes).from_address(pointer)
    require_gpu().release_with(memory, "cuMemFreeHost", pointer)
    return np.frombuffer(memoryview(memory), np.uint8)


class Stream:
    """An ordered queue of work. Only `wait` and `timed_seconds` block."""

    def __init__(self) -> None:
        gpu = require_gpu()
        self._stream = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.handle = int(self._stream)
        self._start, self._stop = call("cuEventCreate", 0), call("cuEventCreate", 0)
        gpu.release_with(self, "cuStreamDestroy", self._stream)
        gpu.release_with(self, "cuEventDestroy", self._start)
        gpu.release_with(self, "cuEventDestroy", self._stop)

    def upload(self, pointer: int, array: NDArray[Any]) -> None:
        call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self._stream)

    def download(self, array: NDArray[Any], pointer: int) -> None:
        call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self._stream)

    def copy(self, target: int, source: int, n_bytes: int) -> None:
        call("cuMemcpyDtoDAsync", target, source, n_bytes, self._stream)

    def zero(self, pointer: int, n_bytes: int) -> None:
        call("cuMemsetD8Async", pointer, 0, n_bytes, self._stream)

    def wait(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def timed(self, enqueue: Callable[[], None]) -> None:
        call("cuEventRecord", self._start, self._stream)
        enqueue()
        call("cuEventRecord", self._stop, self._stream)

    def timed_seconds(self) -> float:
        """What the device spent on the last `timed` work."""
        call("cuEventSynchronize", self._stop)
        return call("cuEventElapsedTime", self._start, self._stop) / 1000

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record work as a CUDA graph without running it, and return what launches the graph."""
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        # Relaxed, because Python's collector may free an unrelated buffer at any moment.
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        finally:
            graph = call("cuStreamEndCapture", self._stream)
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        launch = functools.partial(call, "cuGraphLaunch", executable, self._stream)
        require_gpu().release_with(launch, "cuGraphExecDestroy", executable)
        return launch
