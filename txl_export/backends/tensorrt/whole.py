"""A TensorRT engine as a backend. A step uploads ids and downloads losses; the rest stays put."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.backend import Backend, State
from txl_export.backends.distribution import Distribution
from txl_export.backends.head import Head, no_head
from txl_export.backends.prediction import HiddenPrediction, Prediction
from txl_export.backends.tensorrt.buffers import DeviceBlock, StagedBlock, storage_of
from txl_export.backends.tensorrt.loaded import LoadedEngine
from txl_export.bundle import Bundle, Memory
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.bundle.engine import NLL, TARGETS, Engine
from txl_export.bundle.memory import Floats, Ints, from_rings, to_rings
from txl_export.errors import InputError, UnavailableError
from txl_export.machine import cuda

_STEPS_BEFORE_CAPTURE = 2  # a length that repeats is worth a context and a CUDA graph
_GRAPHS_KEPT = 4


class TensorRtBackend(Backend):
    name = "tensorrt"
    on_gpu = True

    def __init__(self, bundle: Bundle, engine_path: Path) -> None:
        self.contract, self.engine = bundle.contract, Engine(engine_path)
        self.engine.check_matches(bundle)
        self.loaded = loaded = LoadedEngine(self.engine)
        self.device = f"{loaded.gpu.name}, {loaded.title}, {self.engine.attention} attention"
        self.can_capture = True
        self._staging = cuda.pinned_bytes(4 * self.contract.config.vocab_size).view(np.float32)

    def load(self, memories: Sequence[Memory]) -> State:
        if len(memories) > self.engine.max_batch:
            raise InputError(
                f"this engine takes up to {self.engine.max_batch} streams, not {len(memories)}; "
                f"use fewer, or build it with --max-batch {len(memories)}"
            )
        return _TensorRtState(self, memories)

    @contextmanager
    def stream(self) -> Iterator[cuda.Stream]:
        """The stream, for this thread alone. Its work has finished when the block ends."""
        with self.loaded.lock:
            self.loaded.gpu.activate()
            yield self.loaded.stream
            self.loaded.stream.wait()

    def distribution_at(self, pointer: int) -> Floats:
        with self.stream() as stream:
            stream.download(self._staging, pointer)
            stream.wait()
            return self._staging.copy()


class _TensorRtState(State):
    def __init__(self, backend: TensorRtBackend, memories: Sequence[Memory]) -> None:
        super().__init__(backend.contract, memories)
        self._backend, contract = backend, backend.contract
        specs = {spec.name: spec for spec in backend.engine.inputs + backend.engine.outputs}
        self._scores = NLL in specs
        sent = [LENGTHS, SEEN, *([TARGETS] if self._scores else []), contract.input]
        received = [NEW + SEEN, NLL if self._scores else contract.output]
        self._counts = self.seen[:, None].copy()
        self._graphs: dict[tuple[int, int], tuple[Callable[[], None], Any]] = {}
        self._side = self._length = self._repeats = 0

        def block(kind: type[Any], names: Sequence[str]) -> Any:
            return kind([specs[name] for name in names], len(memories), contract.max_segment_len)

        with backend.stream() as stream:
            self._sent: StagedBlock = block(StagedBlock, sent)
            self._received: StagedBlock = block(StagedBlock, received)
            self._kept: DeviceBlock = block(DeviceBlock, [contract.output] if self._scores else [])
            # The plugin updates a ring in place. TensorRT's own layers promise no such thing, so
            # a native engine alternates between two sets.
            sides = 1 if backend.engine.attention == "plugin" else 2
            self._rings: list[DeviceBlock] = [
                block(DeviceBlock, contract.memory_names) for _ in range(sides)
            ]
            if self.seen.any():
                rings = to_rings(contract, memories, contract.capacity)
                for pointer, ring in zip(self._rings[0].pointers.values(), rings, strict=True):
                    stream.upload(pointer, ring)
            else:
                stream.zero(self._rings[0].buffer.pointer, self._rings[0].n_bytes)

    def memory(self, row: int) -> Memory:
        block, row = self._rings[self._side], range(len(self.seen))[row]
        rings = [np.empty(spec.sized(1), storage_of(spec)) for spec in block.specs.values()]
        with self._backend.stream() as stream:
            for pointer, ring in zip(block.pointers.values(), rings, strict=True):
                stream.download(ring, pointer + row * ring.nbytes)
        return from_rings(self.contract, rings, 0, int(self._counts[row, 0]))

    def _step(self, segment: NDArray[Any], lengths: Ints, targets: Ints | None) -> Prediction:
        contract, length, sent, received = (
            self.contract,
            segment.shape[1],
            self._sent,
            self._received,
        )
        sent.host(contract.input, length)[:] = segment
        sent.host(LENGTHS, length)[:, 0] = lengths
        sent.host(SEEN, length)[:] = self._counts
        if self._scores:
            sent.host(TARGETS, length)[:] = 0 if targets is None else targets
        with self._backend.stream() as stream:
            sent.upload(stream, length)
            self._run(stream, length)
            received.download(stream, length)
            self.device_seconds = stream.timed_seconds()
        self._side = (self._side + 1) % len(self._rings)
        self._counts = received.host(NEW + SEEN, length).copy()
        if not self._scores:
            hidden = received.host(contract.output, length).copy()
            return HiddenPrediction(Head(contract, no_head), hidden, lengths, targets)
        losses = None if targets is None else received.host(NLL, length).copy()
        return _DevicePrediction(self._backend, self._kept, length, lengths, losses)

    def _run(self, stream: cuda.Stream, length: int) -> None:
        self._repeats = self._repeats + 1 if length == self._length else 0
        self._length, key = length, (length, self._side)
        if key in self._graphs:
            stream.timed(self._graphs[key][0])
            return
        backend, loaded = self._backend, self._backend.loaded
        steady = backend.can_capture and self._repeats >= _STEPS_BEFORE_CAPTURE
        context = (
            loaded.new_context(length, steady=True) if steady else loaded.shared_context(length)
        )
        loaded.bind(context, len(self.seen), length, self._pointers())
        enqueue = functools.partial(loaded.enqueue, context)
        # A context's first run at a shape does work that can't be captured. Capturing runs nothing.
        stream.timed(enqueue)
        if steady:
            stream.wait()
            if len(self._graphs) == _GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
            try:
                self._graphs[key] = stream.capture(enqueue), context
            except UnavailableError:
                backend.can_capture = False
                backend.device += ", without CUDA graphs (capture failed)"

    def _pointers(self) -> dict[str, int]:
        old, new = self._rings[self._side], self._rings[(self._side + 1) % len(self._rings)]
        pointers = (
            self._sent.pointers | self._received.pointers | self._kept.pointers | old.pointers
        )
        return pointers | {NEW + name: pointer for name, pointer in new.pointers.items()}


class _DevicePrediction(Prediction):
    """Distributions stay on the device until they are asked for."""

    def __init__(
        self,
        backend: TensorRtBackend,
        kept: DeviceBlock,
        length: int,
        lengths: Ints,
        losses: Floats | None,
    ) -> None:
        self._backend, self._kept, self._length = backend, kept, length
        self._lengths, self._losses = lengths, losses
        self._vocab_size = backend.contract.config.vocab_size

    def hidden(self) -> Floats:
        raise InputError("this engine gives no hidden states; export with --output-kind hidden")

    def nll(self) -> Floats:
        if self._losses is None:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        return np.where(
            np.arange(self._length) < self._lengths[:, None], self._losses, np.float32(0)
        )

    def log_probs(self, row: int, positions: slice) -> Floats:
        wanted = np.arange(self._length)[positions]
        if not len(wanted):
            return np.empty((0, self._vocab_size), np.float32)
        first = int(wanted.min())
        span = np.empty((wanted.max() + 1 - first, self._vocab_size), np.float32)
        with self._backend.stream() as stream:
            stream.download(span, self._address(row, first))
        return span[wanted - first]

    def next_token(self, row: int) -> Distribution:
        last = int(self._lengths[row] - 1) % self._length
        return Distribution(self._backend.distribution_at(self._address(row, last)))

    def _address(self, row: int, position: int) -> int:
        token = range(self._kept.batch)[row] * self._length + position
        return self._kept.buffer.pointer + 4 * token * self._vocab_size
