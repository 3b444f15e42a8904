"""A GPU, through `cuda.bindings`: its memory, one queue of work, and CUDA graphs."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda.compiler import Kernel, KernelSpec, compile_kernel
from txl_export.errors import InputError, UnavailableError
from txl_export.optional import PackageError, require

ALIGNMENT = 256  # TensorRT's requirement for each tensor
_DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask for more

Work = Callable[[], None]
Arguments = Mapping[str, SupportsIndex | None]


@functools.cache
def driver() -> Any:
    return require("cuda.bindings.driver", "running on a GPU", "cuda-bindings")


def call(function: str, *arguments: Any) -> Any:
    """Calls the driver, checks its status, and returns its result if it has one."""
    status, *results = getattr(driver(), function)(*arguments)
    if int(status):
        remedy = "run: txl-export doctor"
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            remedy = "use fewer streams or a shorter memory"
        raise UnavailableError(f"{function} failed with {status.name}; {remedy}")
    return results[0] if results else None


def attribute(name: str, device: Any) -> int:
    key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", key, device)


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    multiprocessors: int
    cuda_version: tuple[int, int]  # the newest that its driver runs


def require_gpu() -> Gpu:
    """Returns the first visible GPU."""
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
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR", device)
    sm += attribute("COMPUTE_CAPABILITY_MINOR", device)
    return Gpu(name, sm, attribute("MULTIPROCESSOR_COUNT", device), (major, minor))


def find_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except UnavailableError:
        return None


def launch(kernel: Kernel, grid: Sequence[int], stream: int, arguments: Arguments) -> None:
    """Queues a kernel in the current context. An argument is a number or an address, or else 0."""
    function = _loaded(kernel, int(call("cuCtxGetCurrent")))
    # The driver reads as many bytes as a parameter has, and an int32 is its word's first four.
    values = np.array([arguments.get(name, 0) for name in kernel.parameters], np.int64)
    addresses = values.ctypes.data + 8 * np.arange(len(values), dtype=np.int64)
    sizes = *grid, *[1] * (3 - len(grid)), kernel.threads, 1, 1, kernel.shared_bytes
    call("cuLaunchKernel", function, *sizes, stream, addresses.ctypes.data, 0)


@functools.cache
def _loaded(kernel: Kernel, context: int) -> Any:
    """Loads a kernel once for each context, however many layers and engines use it."""
    try:
        module = call("cuModuleLoadData", kernel.cubin)
    except UnavailableError:  # a later chip, for which the driver compiles the same code itself
        module = call("cuModuleLoadData", kernel.ptx.encode() + b"\0")
    function = call("cuModuleGetFunction", module, kernel.name.encode())
    if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
    return function


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes of the GPU's memory, which last as long as any part of them is in use."""

    address: int
    n_bytes: int
    parent: Buffer | None = field(default=None, repr=False)

    def __index__(self) -> int:
        return self.address

    def part(self, offset: int, n_bytes: int | None = None) -> Buffer:
        n_bytes = self.n_bytes - offset if n_bytes is None else n_bytes
        return Buffer(self.address + offset, n_bytes, self.parent or self)


class Device:
    """One ordered queue of work on the first GPU. Use it within `in_use`. Only `download` waits.

    It compiles each kernel on first use, unless it is given an engine's `kernels`.
    """

    def __init__(self, kernels: Mapping[str, Kernel] | None = None) -> None:
        self.gpu, self.can_capture = require_gpu(), True
        self._kernels, self._lock = kernels, threading.RLock()
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0))  # TensorRT's too
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)
        with self.in_use():
            flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self.stream = int(call("cuStreamCreate", flags))
            self._events = [call("cuEventCreate", 0) for _ in range(2)]
        self._free_with(self, "cuStreamDestroy", self.stream)
        for event in self._events:
            self._free_with(self, "cuEventDestroy", event)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Gives this thread the queue, and afterwards restores any context that its program had."""
        with self._lock, _current(self._context):
            yield

    def allocate(self, n_bytes: int) -> Buffer:
        """Returns zeros."""
        buffer = Buffer(int(call("cuMemAlloc", max(n_bytes, 1))), n_bytes)
        self._free_with(buffer, "cuMemFree", buffer.address)
        self.zero(buffer)
        return buffer

    def borrow(self, n_bytes: int) -> Buffer:
        """Returns memory that is lent again once it is dropped, so that steady work allocates none.

        The next borrower's work is queued later, so the last one's need not have finished.
        """
        size = max(ALIGNMENT, 1 << (n_bytes - 1).bit_length())
        spare = self._spare[size]
        block = spare.pop() if spare else self.allocate(size)
        lent = Buffer(block.address, n_bytes)
        weakref.finalize(lent, spare.append, block).atexit = False
        return lent

    def store(self, array: NDArray[Any]) -> Buffer:
        return self.upload(self.allocate(array.nbytes), array)

    def send(self, array: NDArray[Any]) -> Buffer:
        return self.upload(self.borrow(array.nbytes), array)

    def upload(self, target: Buffer, array: NDArray[Any]) -> Buffer:
        """Queues a copy. The driver has read the array by the time that this returns."""
        array = np.ascontiguousarray(array)
        call("cuMemcpyHtoDAsync", target.address, array.ctypes.data, array.nbytes, self.stream)
        return target

    def download(self, dtype: Any, *sources: Buffer) -> NDArray[Any]:
        """Waits for all that is queued, and returns these buffers end to end."""
        host = np.empty(sum(source.n_bytes for source in sources), np.uint8)
        at = host.ctypes.data
        for source in sources:
            call("cuMemcpyDtoHAsync", at, source.address, source.n_bytes, self.stream)
            at += source.n_bytes
        call("cuStreamSynchronize", self.stream)
        return host.view(dtype)

    def copy(self, target: Buffer, source: Buffer) -> None:
        call("cuMemcpyDtoDAsync", target.address, source.address, source.n_bytes, self.stream)

    def zero(self, target: Buffer) -> None:
        call("cuMemsetD8Async", target.address, 0, target.n_bytes, self.stream)

    def kernel(self, spec: KernelSpec) -> Kernel:
        if self._kernels is None:
            return compile_kernel(spec, self.gpu.sm)
        if repr(spec) not in self._kernels:
            raise InputError(
                f"this engine lacks the kernel {spec.function}; build it again with this release"
            )
        return self._kernels[repr(spec)]

    def launch(
        self, kernel: Kernel, grid: Sequence[int], **arguments: SupportsIndex | None
    ) -> None:
        launch(kernel, grid, self.stream, arguments)

    @contextmanager
    def timed(self) -> Iterator[None]:
        call("cuEventRecord", self._events[0], self.stream)
        yield
        call("cuEventRecord", self._events[1], self.stream)

    def timed_seconds(self) -> float:
        """Waits for the last `timed` work, and returns how long the GPU spent on it."""
        call("cuEventSynchronize", self._events[1])
        return call("cuEventElapsedTime", *self._events) / 1000

    def capture(self, work: Work) -> Work:
        """Records work that has run once as a CUDA graph, and returns what replays it.

        Where TensorRT can't be captured, this returns the work itself and clears `can_capture`.
        """
        if not self.can_capture:
            return work
        # Relaxed, because Python's collector may free an unrelated buffer at any moment.
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuStreamBeginCapture", self.stream, mode)
        try:
            try:
                work()
            finally:
                graph = call("cuStreamEndCapture", self.stream)
        except UnavailableError:
            self.can_capture = False
            return work
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        replay = functools.partial(call, "cuGraphLaunch", executable, self.stream)
        self._free_with(replay, "cuGraphExecDestroy", executable)
        return replay

    def _free_with(self, owner: object, destroy: str, handle: Any) -> None:
        """Frees a handle when its owner goes. At exit the driver frees everything itself."""
        weakref.finalize(owner, _release, self._context, destroy, handle).atexit = False


@contextmanager
def _current(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def _release(context: Any, destroy: str, handle: Any) -> None:
    """Ignores errors, because a context that has failed has reported that already."""
    driver().cuCtxPushCurrent(context)
    getattr(driver(), destroy)(handle)
    driver().cuCtxPopCurrent()
