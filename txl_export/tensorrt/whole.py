"""model.engine on the pool: every distribution is computed on every step, and sampled on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Device, Span, Work
from txl_export.backends.cuda.pool import Body
from txl_export.backends.cuda.rings import Rings
from txl_export.backends.distribution import Distribution
from txl_export.backends.pool import Step
from txl_export.backends.prediction import Prediction
from txl_export.bundle import Contract
from txl_export.bundle.contract import NEW
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.tensorrt.loaded import LoadedEngine
from txl_export.tensorrt.manifest import NLL, engine_io


class WholeModel(Body):
    def __init__(self, contract: Contract, loaded: LoadedEngine) -> None:
        head = (
            None if contract.output == "log_probs" else DeviceHead(loaded.device, contract, {}, {})
        )
        super().__init__(contract, head, loaded.engine.max_batch, side_by_side=True)
        self._loaded, self.first_seats = loaded, self.max_batch + 1
        inputs, outputs = engine_io(contract)
        self.inputs = [spec for spec in inputs if spec.name not in contract.memory_names]
        self.results = [spec for spec in outputs if not spec.name.startswith(NEW)]
        self._new_states = [spec for spec in outputs if spec.name.startswith(NEW)]
        self._spare: dict[str, Span] = {}

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Span], rings: Rings) -> Work:
        device, memories = (
            self._loaded.device,
            dict(zip(self.contract.memory_names, rings.spans, strict=True)),
        )
        written = {
            NEW + name: span for name, span in memories.items() if self._loaded.engine.aliased
        }
        for spec in self._new_states:
            if spec.name not in written.keys() | self._spare.keys():
                self._spare[spec.name] = device.allocate_for(spec, self.max_batch, 1)
        enqueue = self._loaded.prepare(
            batch, length, batch, {**tensors, **memories, **self._spare, **written}
        )

        def step() -> None:
            enqueue()
            for name, ring in memories.items():
                if (new := self._spare.get(NEW + name)) is not None:
                    device.copy(ring, new.part(0, new.n_bytes // self.max_batch * batch))

        return step

    def predict(self, results: Mapping[str, Span], vectors: Ints, step: Step) -> Prediction:
        if self.contract.output == "hidden":
            return super().predict(results, vectors, step)
        return _DensePrediction(self._loaded.device, self.contract, results, vectors, step)


class _DensePrediction(Prediction):
    def __init__(
        self,
        device: Device,
        contract: Contract,
        results: Mapping[str, Span],
        vectors: Ints,
        step: Step,
    ) -> None:
        self._device, self._results, self._vectors = device, results, vectors
        self._lengths, self._scored = step.lengths, step.targets is not None
        self._vocab_size = contract.config.vocab_size

    def hidden(self) -> Floats:
        raise InputError("this engine gives no hidden states; build it with --parts body")

    def nll(self) -> Floats:
        if not self._scored:
            raise InputError("this step had no targets; give `targets` to `step` to get losses")
        with self._device.turn():
            losses = self._device.fetch(self._results[NLL])[self._vectors]
        return np.where(np.arange(losses.shape[1]) < self._lengths[:, None], losses, np.float32(0))

    def log_probs(self, row: int, positions: slice) -> Floats:
        wanted, size = self._vectors[row, positions].tolist(), 4 * self._vocab_size
        found = np.empty((len(wanted), self._vocab_size), np.float32)
        with self._device.turn():
            for target, vector in zip(found, wanted, strict=True):
                self._device.download(target, self._results["log_probs"].part(vector * size, size))
            self._device.wait()
        return found

    def next_token(self, row: int) -> Distribution:
        last = int(self._lengths[row] - 1) % self._vectors.shape[1]
        return Distribution(self.log_probs(row, slice(last, last + 1))[0])
