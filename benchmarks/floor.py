"""The least time that an fp32 step could take, from this machine's arithmetic rate and bandwidth."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from txl_export.backends.ort.session import CPU, runtime
from txl_export.bench.timing import Step, Timing
from txl_export.config import ModelConfig

Probe = Callable[[], object]

_SQUARE = 2048


@dataclass(frozen=True)
class Work:
    flops: float
    bytes_read: float

    def seconds(self, rates: "Work") -> float:
        """As if arithmetic and reading overlapped perfectly, and all else were free."""
        return max(self.flops / rates.flops, self.bytes_read / rates.bytes_read)


def work_of(config: ModelConfig, length: int, masses: list[float]) -> Work:
    """One step with projected memories. `masses` is each cluster's share of the tokens."""
    weights = config.d_model * (4 * config.d_attention + 2 * config.d_inner)
    context = config.d_attention * (2 * (config.mem_len + length) + config.clamp_len + 1)
    used = read = float(config.n_layers * (weights + context))
    for i, (ids, mass) in enumerate(zip(config.clusters, [1.0, *masses[1:]], strict=True)):
        used += mass * len(ids) * config.width_of(i)
        read += (1 - (1 - mass) ** length) * len(ids) * config.width_of(i)
    return Work(2 * length * used, 4 * read)


class Probes:
    """Large products and large reads, in torch and in ONNX Runtime. The best of each counts."""

    def __init__(self, bytes_read: float, threads: int) -> None:
        # Read as much as the step does, so that caches help both alike.
        tall = torch.randn(int(bytes_read) // (4 * _SQUARE), _SQUARE)
        square, row = torch.randn(_SQUARE, _SQUARE), torch.randn(_SQUARE)
        self._work = Work(2 * _SQUARE**3, 4 * tall.numel())
        self._products: list[Probe] = [
            lambda: square @ square,
            _ort_product(_SQUARE, square, threads),
        ]
        self._reads: list[Probe] = [tall.sum, lambda: tall @ row, _ort_product(1, tall.T, threads)]

    def steps(self) -> list[Step]:
        return [_as_step(probe) for probe in self._products + self._reads]

    def rates(self, timings: list[Timing]) -> Work:
        """Per second, from the timings of `steps`."""
        seconds, products = [timing.p50_ms / 1e3 for timing in timings], len(self._products)
        return Work(
            self._work.flops / min(seconds[:products]),
            self._work.bytes_read / min(seconds[products:]),
        )


def _as_step(probe: Probe) -> Step:
    def step() -> None:
        probe()

    return step


def _ort_product(rows: int, matrix: torch.Tensor, threads: int) -> Probe:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    weights = numpy_helper.from_array(matrix.numpy(), "w")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "probe", [x], [y], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    options = runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime().InferenceSession(model.SerializeToString(), options, providers=[CPU])
    feed = {"x": np.ones((rows, len(matrix)), np.float32)}
    return lambda: session.run(None, feed)
