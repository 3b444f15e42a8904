"""A TensorRT engine as a backend. Memories, hidden states and distributions stay on the device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from txl_export.backends.backend import Backend
from txl_export.backends.cuda import weights
from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Span, Work, aligned, storage_of
from txl_export.backends.cuda.kernels import routines
from txl_export.backends.cuda.pool import Body, DevicePool
from txl_export.backends.cuda.rings import Rings
from txl_export.bundle import Bundle
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.tensorrt.loaded import LoadedEngine
from txl_export.tensorrt.manifest import Engine
from txl_export.tensorrt.whole import WholeModel


class TensorRtBackend(Backend):
    name = "tensorrt"
    on_gpu = True

    def __init__(self, bundle: Bundle, engine_path: Path, *, whole: bool = False) -> None:
        self.contract, self.engine = bundle.contract, Engine(engine_path)
        self.engine.check_matches(bundle)
        self.whole = whole or self.engine.manifest.body is None
        self.loaded = loaded = LoadedEngine(self.engine, whole=self.whole)
        body = WholeModel(self.contract, loaded) if self.whole else _EngineBody(bundle, loaded)
        self.pool = DevicePool(self.contract, loaded.device, body)

    @property
    def can_capture(self) -> bool:
        return self.loaded.device.can_capture

    @property
    def device(self) -> str:  # type: ignore[override]
        title = f"{self.loaded.gpu.name}, {self.loaded.title}, {self.engine.attention} attention"
        return title if self.can_capture else f"{title}, without CUDA graphs (capture failed)"

    @property
    def gives_hidden(self) -> bool:
        return not self.whole or super().gives_hidden


class _EngineBody(Body):
    """The plugin reads and writes any seat. Native attention only reads, and a kernel then writes."""

    def __init__(self, bundle: Bundle, loaded: LoadedEngine) -> None:
        engine, device, self._loaded = loaded.engine, loaded.device, loaded
        assert engine.manifest.body is not None
        self._built = built = engine.manifest.body
        self._weights = weights.upload(device, built.tensors, weights.mapped(bundle))
        super().__init__(
            built.ring_contract(bundle.contract),
            DeviceHead(device, bundle.contract, built.tensors, self._weights),
            engine.max_batch,
            side_by_side=engine.attention == "native",
        )
        self.first_seats = engine.max_batch + 1
        if not self.side_by_side:
            self.most_seats = built.max_streams
            self.full_remedy = "end some, or build with a profile whose max_streams is greater"

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Span], rings: Rings) -> Work:
        device, memories = (
            self._loaded.device,
            dict(zip(self.contract.memory_names, rings.spans, strict=True)),
        )
        bound = {**tensors, **memories, **self._weights}
        if not self.side_by_side:
            bound |= {NEW + name: span for name, span in memories.items()}
            return self._loaded.prepare(batch, length, rings.n_seats, bound)

        spec, routine = self._built.outputs[1], routines.remember(self.contract)
        states = device.allocate_for(spec, batch, length)
        enqueue = self._loaded.prepare(batch, length, batch, bound | {spec.name: states})
        pitch = aligned(rings.spans[0].n_bytes) // storage_of(spec.dtype).itemsize
        operands = {"rings": rings.block, LENGTHS: tensors[LENGTHS], SEEN: tensors[SEEN]}

        def step() -> None:
            enqueue()
            device.launch(
                routine, (length, batch, len(memories)), states=states, pitch=pitch, **operands
            )

        return step
