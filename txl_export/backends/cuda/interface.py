"""What the pool and the head ask of a GPU, whether the CUDA driver or PyTorch provides it."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda.kernels.routines import Routine
from txl_export.bundle.contract import TensorSpec

ALIGNMENT = 256  # TensorRT's requirement for each tensor

Work = Callable[[], None]


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // ALIGNMENT) * ALIGNMENT


def storage_of(dtype: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so the host holds its bit patterns."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def bytes_of(spec: TensorSpec, batch: int, length: int) -> int:
    return math.prod(spec.sized(batch, length)) * storage_of(spec.dtype).itemsize


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes of the device's memory, which last as long as any span of them."""

    block: Any  # the device's own kind of allocation
    offset: int
    n_bytes: int
    lease: object = None

    def part(self, offset: int, n_bytes: int | None = None) -> Span:
        n_bytes = self.n_bytes - offset if n_bytes is None else n_bytes
        return Span(self.block, self.offset + offset, n_bytes, self.lease)


class Device(ABC):
    """One ordered queue of work. Use it only within `turn`.

    Only `wait` blocks. Call it before returning to the user, who may free the backend at once.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)
        # A block that only a collected cycle held would be freed before its lease returned it.
        self._lendable: list[Any] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock, self._current():
            yield

    def allocate(self, n_bytes: int) -> Span:
        return Span(self._allocate(n_bytes), 0, n_bytes)

    def allocate_for(self, spec: TensorSpec, batch: int, length: int) -> Span:
        return self.allocate(bytes_of(spec, batch, length))

    def borrow(self, n_bytes: int) -> Span:
        """Memory that is lent again once its spans have gone, so that steady work allocates none.

        The next borrower's work is queued later, so the last one's need not have finished.
        """
        size = max(ALIGNMENT, 1 << (n_bytes - 1).bit_length())
        spare = self._spare[size]
        if not spare:
            self._lendable.append(self._allocate(size))
            spare.append(self._lendable[-1])
        block = spare.pop()
        return Span(block, 0, n_bytes, _Lease(block, spare))

    def fetch(self, source: Span, dtype: str = "float32") -> NDArray[Any]:
        host = np.empty(source.n_bytes, np.uint8)
        self.download(host, source)
        self.wait()
        return host.view(storage_of(dtype))

    @abstractmethod
    def _current(self) -> AbstractContextManager[object]:
        """Makes the device this thread's."""

    @abstractmethod
    def _allocate(self, n_bytes: int) -> Any: ...

    @abstractmethod
    def pinned(self, n_bytes: int) -> NDArray[np.uint8]:
        """Host memory that the device copies without staging."""

    @abstractmethod
    def upload(self, target: Span, host: NDArray[Any]) -> None:
        """The array has to be contiguous, and stay as it is until `wait`."""

    @abstractmethod
    def download(self, host: NDArray[Any], source: Span) -> None: ...

    @abstractmethod
    def copy(self, target: Span, source: Span) -> None:
        """All of `source`, to the start of `target`."""

    @abstractmethod
    def zero(self, target: Span) -> None: ...

    @abstractmethod
    def launch(
        self, routine: Routine, grid: tuple[int, int, int], **arguments: Span | float
    ) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def timed(self, work: Work) -> None: ...

    @abstractmethod
    def timed_seconds(self) -> float:
        """What the device spent on the last `timed` work, after `wait`."""

    @abstractmethod
    def capture(self, work: Work) -> Work:
        """Record work that has run once as a CUDA graph, and return what replays it."""


class _Lease:
    __slots__ = ("_block", "_spare")

    def __init__(self, block: Any, spare: list[Any]) -> None:
        self._block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self._block)
