"""The device, through the CUDA driver and kernels that were compiled beforehand."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda import driver as cuda
from txl_export.backends.cuda.interface import Device, Span, Work
from txl_export.backends.cuda.kernels.binary import Kernel
from txl_export.backends.cuda.kernels.routines import Routine
from txl_export.backends.cuda.launcher import LoadedKernel
from txl_export.errors import UnavailableError


def address(span: Span) -> int:
    return span.block.pointer + span.offset


class DriverDevice(Device):
    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        super().__init__()
        self.gpu = cuda.require_gpu()
        self.gpu.activate()
        self.stream, self.can_capture = cuda.Stream(), True
        self._kernels = {key: LoadedKernel(kernel) for key, kernel in kernels.items()}

    def _current(self) -> AbstractContextManager[object]:
        self.gpu.activate()
        return nullcontext()

    def _allocate(self, n_bytes: int) -> cuda.DeviceBuffer:
        return cuda.DeviceBuffer(n_bytes)

    def pinned(self, n_bytes: int) -> NDArray[np.uint8]:
        return cuda.pinned_bytes(n_bytes)

    def upload(self, target: Span, host: NDArray[Any]) -> None:
        self.stream.upload(address(target), host)

    def download(self, host: NDArray[Any], source: Span) -> None:
        self.stream.download(host, address(source))

    def copy(self, target: Span, source: Span) -> None:
        self.stream.copy(address(target), address(source), source.n_bytes)

    def zero(self, target: Span) -> None:
        self.stream.zero(address(target), target.n_bytes)

    def launch(
        self, routine: Routine, grid: tuple[int, int, int], **arguments: Span | float
    ) -> None:
        if routine.key not in self._kernels:
            raise UnavailableError(
                f"this engine lacks the kernel {routine.function}; build it again"
            )
        values = {k: address(v) if isinstance(v, Span) else v for k, v in arguments.items()}
        self._kernels[routine.key].launch(grid, values, self.stream.handle)

    def wait(self) -> None:
        self.stream.wait()

    def timed(self, work: Work) -> None:
        self.stream.timed(work)

    def timed_seconds(self) -> float:
        return self.stream.timed_seconds()

    def capture(self, work: Work) -> Work:
        """Steps still run if TensorRT can't be captured, and the backend's device says so."""
        if self.can_capture:
            try:
                return self.stream.capture(work)
            except UnavailableError:
                self.can_capture = False
        return work
