"""OpenVINO on model.onnx, with static shapes and with no copy of the memories between steps."""

import itertools
from typing import Any

import numpy as np
import openvino

from txl_export import Bundle, Distribution, Sampler
from txl_export.bundle import files
from txl_export.bundle.contract import LENGTHS, NEW, SEEN
from txl_export.bundle.memory import Floats, Ints
from txl_export.tasks.timing import TimedStep, TimedTask, zipf_ids


class OpenVino:
    def __init__(self, bundle: Bundle, length: int, threads: int, *, exact: bool) -> None:
        """Unless it is told to be `exact`, it computes in bf16 on a CPU that has that."""
        core, self._contract, self._length = openvino.Core(), bundle.contract, length
        model = core.read_model(bundle.path(files.MODEL))
        model.reshape({spec.name: spec.sized(1, length) for spec in bundle.contract.inputs})
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        # Pinning would stay with the calling thread, and slow the contender after it.
        settings["ENABLE_CPU_PINNING"] = False
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if exact else {}
        compiled = core.compile_model(model, "CPU", settings)
        # Two requests take turns, and each writes its state where the other reads it.
        first, second = compiled.create_infer_request(), compiled.create_infer_request()
        for request, other in (first, second), (second, first):
            request.get_tensor(LENGTHS).data[:] = length
            for spec in bundle.contract.states:
                request.get_tensor(spec.name).data[:] = 0
                other.set_tensor(NEW + spec.name, request.get_tensor(spec.name))
        self._requests = itertools.cycle([first, second])
        self._seen = first.get_tensor(SEEN), second.get_tensor(SEEN)

    def log_probs(self, ids: Ints) -> Floats:
        request = next(self._requests)
        request.get_tensor("tokens").data[:] = ids
        request.infer(share_outputs=True)
        return request.get_tensor("log_probs").data[0]

    def losses(self, ids: Ints) -> Floats:
        return -self.log_probs(ids[:-1])[np.arange(self._length), ids[1:]]

    def loop(self, task: TimedTask) -> TimedStep:
        config, random, sampler = self._contract.config, np.random.default_rng(0), Sampler(seed=0)
        for seen in self._seen:
            seen.data[:] = config.mem_len

        def step() -> None:
            ids = zipf_ids(random, config.vocab_size, (self._length + 1,))
            if task == "score":
                self.losses(ids)
            else:
                sampler.sample(Distribution(self.log_probs(ids[:-1])[-1]))

        return step
