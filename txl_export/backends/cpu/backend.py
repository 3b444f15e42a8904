"""The fused backend: a bundle on our own C++ library, which needs neither torch nor ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.cpu.binding import Batch, Options, Sampling, address, library
from txl_export.backends.head import Head, HeadDistribution
from txl_export.backends.pool import Pool, Slot, Step
from txl_export.backends.prediction import Prediction
from txl_export.backends.sampling import Rule
from txl_export.bundle import Bundle, Contract, Memory, files
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError, TxlError, UnavailableError

_STRIP = 64


class FusedBackend(Backend):
    name = "fused"

    def __init__(
        self,
        bundle: Bundle,
        threads: int,
        memory_precision: str | None = None,
        instruction_set: str | None = None,
    ) -> None:
        if refusal := why_unavailable(bundle):
            raise refusal
        self.contract = bundle.contract
        model = _Handles(bundle, threads, memory_precision, instruction_set)
        self.memory_precision, self.instruction_set = model.memory_precision, model.instruction_set
        self.device = (
            f"{cpu_device(threads)}, {self.instruction_set}, {self.memory_precision} memory"
        )
        self.pool = _LibraryPool(self.contract, model, _LibraryHead(self.contract, model))


def why_unavailable(bundle: Bundle) -> TxlError | None:
    """Returns why this backend can't run the bundle on this machine, if it can't."""
    if bundle.contract.memory != "kv":
        return InputError(
            "the fused backend keeps keys and values, and this bundle has --memory hidden; "
            "export with --memory kv, or use --backend onnxruntime"
        )
    if files.FUSED not in bundle.manifest.files:
        return InputError(
            f"{bundle.folder} has no {files.FUSED}, which the fused backend runs; "
            "export it with --for cpu or --for all, or use --backend onnxruntime"
        )
    try:
        library()
    except UnavailableError as error:
        return error
    return None


class _Handles:
    """The library's model and its streams, which are freed together when nothing uses them."""

    def __init__(
        self,
        bundle: Bundle,
        threads: int,
        memory_precision: str | None,
        instruction_set: str | None,
    ) -> None:
        self.library, self.handle = library(), ctypes.c_void_p()
        self.streams: dict[int, int | None] = {}  # by slot
        path = bundle.path(files.FUSED)  # this checks it, and faster than the library would
        names = (
            name and ascii(name)[1:-1].encode() for name in (memory_precision, instruction_set)
        )
        options = Options(threads, *(name or None for name in names))
        try:
            self.library.txl_open_unchecked(
                os.fsencode(path.parent), *map(ctypes.byref, (options, self.handle))
            )
        except MemoryError as error:
            raise InputError(f"{error}; use fewer threads, or a lower precision") from error
        # At exit, a daemon thread may still be in a step.
        weakref.finalize(self, _close, self.library, self.handle, self.streams).atexit = False

        info = self.library.txl_describe(self.handle).contents
        self.stream_bytes: int = info.stream_bytes
        self.memory_precision: str = info.memory_precision.decode()
        self.instruction_set: str = info.instruction_set.decode()
        # The buffers that the library reads and fills are sized by the manifest.
        contract, config = bundle.contract, bundle.contract.config
        input_width = 0 if contract.input == "tokens" else contract.input_width
        sizes = config.vocab_size, input_width, contract.hidden_width, len(config.clusters)
        if sizes != (info.vocab_size, info.input_width, info.hidden_width, info.clusters):
            raise InputError(f"{path} belongs to another model; export the bundle again")


def _close(loaded: ctypes.CDLL, handle: ctypes.c_void_p, streams: dict[int, int | None]) -> None:
    while streams:
        loaded.txl_stream_free(streams.popitem()[1])
    loaded.txl_close(handle)


class _LibraryHead(Head):
    """The library reduces logits as it makes them, so only answers come back."""

    def __init__(self, contract: Contract, model: _Handles) -> None:
        super().__init__(contract)
        self._model, self._library = model, model.library

    def cluster(self, index: int, vectors: Floats) -> Floats:
        width = len(self.clusters[index]) + (0 if index else len(self.clusters) - 1)
        vectors, out = np.ascontiguousarray(vectors), np.empty((len(vectors), width), np.float32)
        self._library.txl_cluster(
            self._model.handle, address(vectors), len(vectors), index, address(out), width
        )
        return out

    def losses(self, vectors: Floats, targets: Ints) -> Floats:
        vectors, targets = np.ascontiguousarray(vectors), np.ascontiguousarray(targets, np.int64)
        losses = np.empty(len(vectors), np.float32)
        if len(targets) != len(vectors):
            raise ValueError("each hidden state needs one target")
        self._library.txl_losses(
            self._model.handle, address(vectors), len(vectors), address(targets), address(losses)
        )
        return losses

    def sample(
        self,
        distributions: Sequence[HeadDistribution],
        rules: Sequence[Rule],
        uniforms: Sequence[Sequence[float]],
    ) -> list[int]:
        if len(distributions) > 1:
            self.prepare(distributions)
        return list(map(self._sample, distributions, rules, uniforms))

    def top(self, distribution: HeadDistribution, k: int) -> tuple[Ints, Floats]:
        ids, log_probs = np.empty(k, np.int64), np.empty(k, np.float32)
        self._library.txl_top(*self._row(distribution), k, address(ids), address(log_probs))
        return ids, log_probs

    def _sample(self, distribution: HeadDistribution, rule: Rule, uniforms: Sequence[float]) -> int:
        sampling = Sampling(rule.temperature, rule.top_k, rule.top_p)
        numbers, result = (ctypes.c_double * len(uniforms))(*uniforms), (ctypes.c_int64 * 2)()
        self._library.txl_draw(*self._row(distribution), ctypes.byref(sampling), numbers, result)
        return result[0]

    def _row(self, distribution: HeadDistribution) -> tuple[ctypes.c_void_p, int, int]:
        return self._model.handle, address(distribution.vector), address(distribution.first)


class _LibraryPool(Pool):
    """Each slot is a stream of the library, so a change of batch copies nothing."""

    def __init__(self, contract: Contract, model: _Handles, head: Head) -> None:
        super().__init__(contract)
        self._model, self.head = model, head
        self._library, self._streams = model.library, model.streams
        self._input_type = np.int64 if contract.input == "tokens" else np.float32
        self._token_shape = () if contract.input == "tokens" else (contract.input_width,)
        self._width = contract.hidden_width

    @property
    def state_bytes(self) -> int:
        return self._model.stream_bytes

    def peek(self, slot: Slot, segment: Ints, lengths: Ints, targets: Ints) -> Floats:
        with self._locked():
            prediction = self._run(Step([slot.index], [slot.seen], segment, lengths, targets), True)
        return prediction.nll()

    def _states_held(self, seen: int) -> int:
        """Pages are taken a strip at a time, and in the end for the ring's spare slots too."""
        return min(-(-seen // _STRIP) * _STRIP, self._full_after)

    def _put(self, index: int, memory: Memory) -> None:
        stream = ctypes.c_void_p()
        self._library.txl_stream_new(self._model.handle, ctypes.byref(stream))
        self._streams[index] = stream.value
        if memory.seen:
            floats = np.array(memory.tensors, np.float32, order="C")
            self._library.txl_stream_set_memory(
                stream, memory.seen, floats.ctypes.data, floats.size
            )

    def _get(self, index: int, seen: int) -> Memory:
        shape = self.contract.memory_shape(self.contract.remembered(seen))
        floats = np.empty((len(self.contract.memory_names), *shape), np.float32)
        self._library.txl_stream_get_memory(self._streams[index], floats.ctypes.data, floats.size)
        return Memory(seen, list(floats))

    def _copy(self, source: int, target: int, seen: int) -> None:
        twin = ctypes.c_void_p()
        self._library.txl_stream_fork(self._streams[source], ctypes.byref(twin))
        self._streams[target] = twin.value

    def _drop(self, index: int) -> None:
        self._library.txl_stream_free(self._streams.pop(index, None))

    def _rewind(self, index: int, seen: int) -> None:
        self._library.txl_stream_rewind(self._streams[index], seen)

    def _step(self, step: Step) -> Prediction:
        return self._run(step, False)

    def _run(self, step: Step, peek: bool) -> Prediction:
        inputs = np.ascontiguousarray(step.segment, self._input_type)
        lengths = np.ascontiguousarray(step.lengths, np.int64)
        shape = len(lengths), inputs.shape[1]
        types = (
            None if step.token_types is None else np.ascontiguousarray(step.token_types, np.int64)
        )
        if (
            inputs.shape != (*shape, *self._token_shape)
            or (types is not None and types.shape != shape)
            or len(step.slots) != (1 if peek else shape[0])
        ):
            raise ValueError("a step's arrays don't fit each other")
        hidden = np.zeros((shape[0] * shape[1], self._width), np.float32)
        streams = (ctypes.c_void_p * len(step.slots))(*map(self._streams.__getitem__, step.slots))
        batch = Batch(
            *shape,
            ctypes.addressof(streams),
            address(lengths),
            address(inputs),
            None if types is None else address(types),
            address(hidden),
            peek,
        )
        self._library.txl_step(self._model.handle, ctypes.byref(batch))
        return Prediction(self.head, hidden, lengths, step.targets)
