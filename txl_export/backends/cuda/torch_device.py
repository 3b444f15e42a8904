"""The device, through PyTorch's allocator and streams and Triton's own launcher."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from txl_export.backends.cuda.interface import Device, Span, Work
from txl_export.backends.cuda.kernels.compiler import function_of
from txl_export.backends.cuda.kernels.routines import Routine
from txl_export.errors import UnavailableError


def view(span: Span, dtype: str = "uint8") -> Tensor:
    return span.block[span.offset : span.offset + span.n_bytes].view(getattr(torch, dtype))


def _bytes(host: NDArray[Any]) -> Tensor:
    return torch.from_numpy(host.reshape(-1).view(np.uint8))


class TorchDevice(Device):
    where = "cuda:0"

    def __init__(self) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise UnavailableError(
                "fused-cuda needs an NVIDIA GPU and PyTorch with CUDA; run: txl-export doctor"
            )
        gpu = torch.cuda.get_device_properties(self.where)
        self.name, self.sm = gpu.name, 10 * gpu.major + gpu.minor
        self.multiprocessors = gpu.multi_processor_count
        self._stream = torch.cuda.Stream(self.where)
        self._start, self._stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._first_graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream), torch.no_grad():
                yield
        except torch.cuda.OutOfMemoryError as error:
            raise UnavailableError(
                f"{self.name} has no memory left; use fewer streams, or a shorter memory"
            ) from error

    def _allocate(self, n_bytes: int) -> Tensor:
        return torch.empty(n_bytes, dtype=torch.uint8, device=self.where)

    def pinned(self, n_bytes: int) -> NDArray[np.uint8]:
        return torch.empty(n_bytes, dtype=torch.uint8, pin_memory=True).numpy()

    def upload(self, target: Span, host: NDArray[Any]) -> None:
        view(target.part(0, host.nbytes)).copy_(_bytes(host), non_blocking=True)

    def download(self, host: NDArray[Any], source: Span) -> None:
        _bytes(host).copy_(view(source.part(0, host.nbytes)), non_blocking=True)

    def copy(self, target: Span, source: Span) -> None:
        view(target.part(0, source.n_bytes)).copy_(view(source))

    def zero(self, target: Span) -> None:
        view(target).zero_()

    def launch(
        self, routine: Routine, grid: tuple[int, int, int], **arguments: Span | float
    ) -> None:
        values = {
            name: view(value, routine.pointers[name]) if isinstance(value, Span) else value
            for name, value in arguments.items()
        }
        function_of(routine)[grid](**values, **routine.constants, **routine.options)

    def wait(self) -> None:
        self._stream.synchronize()

    def timed(self, work: Work) -> None:
        self._start.record(self._stream)
        work()
        self._stop.record(self._stream)

    def timed_seconds(self) -> float:
        return self._start.elapsed_time(self._stop) / 1000

    def capture(self, work: Work) -> Work:
        """Graphs run one at a time and keep no temporaries, so all share the first one's memory."""
        graph, first = torch.cuda.CUDAGraph(), self._first_graph
        pool = None if first is None else first.pool()
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="relaxed"):
            work()
        self._first_graph = first or graph
        return graph.replay
