"""The least time that a step could take, from this machine's arithmetic rates and bandwidth."""

import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from txl_export.backends import Backend
from txl_export.backends.ort.session import CPU, runtime
from txl_export.tasks.timing import TimedStep, Timing

Probe = Callable[[], object]

_SQUARE = 1536
BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int4": 0.5 + 4 / 64}  # with its scales
_SMALLEST_QUANTIZED_TABLE = 1024


class Floor:
    """One step on the fused backend. `masses` is each cluster's share of the tokens."""

    def __init__(
        self, backend: Backend, length: int, masses: Sequence[float] = (1,), batch: int = 1
    ) -> None:
        config, weights = backend.contract.config, str(backend.contract.precision)
        memory, tokens = str(backend.memory_precision), batch * length
        matrices = config.n_layers * config.d_model * (4 * config.d_attention + 2 * config.d_inner)
        width = config.n_layers * config.d_attention
        states, positions = 2 * width * (config.reach + 1), width * (config.clamp_len + 1)
        self.operations = [
            (weights, 2.0 * tokens * matrices),
            (memory, 2.0 * tokens * (states / 2 + positions)),
            (memory.replace("int8", "int16"), 2.0 * tokens * states / 2),  # the values' product
        ]
        self.bytes_read = matrices * BYTES[weights] + (batch * states + positions) * BYTES[memory]
        for i, (ids, mass) in enumerate(zip(config.clusters, [1.0, *masses[1:]], strict=True)):
            table, kind = len(ids) * config.width_of(i), weights
            if weights in ("int8", "int4"):
                kind = "int8" if len(ids) >= _SMALLEST_QUANTIZED_TABLE else "fp32"
            self.operations.append((kind, 2 * tokens * mass * table))
            self.bytes_read += (1 - (1 - mass) ** tokens) * table * BYTES[kind]


class Probes:
    """Large products and large reads, in torch and in ONNX Runtime. The best of each counts."""

    def __init__(self, floors: dict[str, Floor], threads: int) -> None:
        self._floors = floors
        square, row = torch.randn(_SQUARE, _SQUARE), torch.randn(_SQUARE)
        halves, integers = square.bfloat16(), (10 * square).to(torch.int8)
        self._probes: list[tuple[object, Probe]] = [
            ("fp32", lambda: square @ square),
            ("fp32", _ort_product(_SQUARE, square.numpy(), threads)),
            ("int8", _ort_product(_SQUARE, integers.numpy(), threads)),
        ]
        # Without their instructions these never win, and one call can take seconds.
        narrow = {
            "bf16": lambda: halves @ halves,
            "int8": lambda: torch._int_mm(integers, integers),
        }
        allowed = 2 * _seconds(self._probes[0][1])
        self._probes += [(k, probe) for k, probe in narrow.items() if _seconds(probe) < allowed]
        # Each reads as much as its step does, so that caches help both alike.
        for size in {floor.bytes_read for floor in floors.values()}:
            tall = torch.ones(int(size) // (4 * _SQUARE), _SQUARE)
            reads = tall.sum, lambda m=tall: m @ row, _ort_product(1, tall.T.numpy(), threads)
            self._probes += [(size, read) for read in reads]

    def steps(self) -> list[TimedStep]:
        return [_as_step(probe) for _, probe in self._probes]

    def floors(self, timings: Sequence[Timing]) -> dict[str, float]:
        """In ms, from the timings of `steps`: as if arithmetic and reading overlapped perfectly."""
        best: dict[object, float] = {}
        for (kind, _), timing in zip(self._probes, timings, strict=True):
            best[kind] = min(best.get(kind, np.inf), timing.p50_ms)
        # A format can always be computed in a wider one.
        square = {
            "fp32": best["fp32"],
            "fp16": best["fp32"],
            "bf16": min(best.get("bf16", np.inf), best["fp32"]),
        }
        square["int8"] = square["int4"] = min(best["int8"], best["fp32"])
        square["int16"] = min(2 * best["int8"], best["fp32"])
        return {
            name: max(
                sum(square[kind] * count / (2 * _SQUARE**3) for kind, count in floor.operations),
                best[floor.bytes_read],
            )
            for name, floor in self._floors.items()
        }


def _seconds(probe: Probe) -> float:
    return min(timeit.repeat(probe, number=1, repeat=2))


def _as_step(probe: Probe) -> TimedStep:
    def step() -> None:
        probe()

    return step


def _ort_product(rows: int, matrix: NDArray[Any], threads: int) -> Probe:
    integer = matrix.dtype == np.int8
    kinds = (TensorProto.UINT8, TensorProto.INT32) if integer else (TensorProto.FLOAT,) * 2
    x, y = (
        helper.make_tensor_value_info(n, kind, None) for n, kind in zip("xy", kinds, strict=True)
    )
    node = helper.make_node("MatMulInteger" if integer else "MatMul", "xw", "y")
    graph = helper.make_graph([node], "probe", [x], [y], [numpy_helper.from_array(matrix, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    options = runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime().InferenceSession(model.SerializeToString(), options, providers=[CPU])
    feed = {"x": np.ones((rows, len(matrix)), np.uint8 if integer else np.float32)}
    return lambda: session.run(None, feed)
