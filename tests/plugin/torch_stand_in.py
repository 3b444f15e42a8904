"""PyTorch's CUDA calls on the CPU, with Triton's interpreter, for `fused-cuda`.

A captured step may not read a tensor's value or touch the host, and does nothing until it is replayed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from tests.plugin.interpreter import interpreted
from txl_export.backends.cuda.torch_device import TorchDevice


class _Graph:
    def __init__(self):
        self.steps = []

    def pool(self):
        return id(self)

    def replay(self):
        _Graph.replays += 1
        for step in self.steps:
            step()


class _Recorder(TorchDispatchMode):
    """Later work reads the very tensors that recorded work wrote, as a CUDA graph's does."""

    def __init__(self, graph):
        super().__init__()
        self._steps = graph.steps

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.__name__.split(".")[0], kwargs or {}
        assert name not in ("_local_scalar_dense", "nonzero", "lift_fresh"), (
            "it waits for the device"
        )
        if operator._schema.is_mutable:
            self._steps.append(lambda: operator(*args, **kwargs))
            return args[0]
        result = operator(*args, **kwargs)
        if not operator.is_view and name != "_unsafe_view":
            self._steps.append(lambda: _overwrite(result, operator(*args, **kwargs)))
        return result

    def launch(self, function, *args, **kwargs):
        self._steps.append(lambda: JITFunction.run(function, *args, **kwargs))


def _overwrite(old, new):
    for a, b in zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)]:
        a.copy_(b)


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    recorder = _Recorder(graph)
    with recorder, mock.patch.object(JITFunction, "run", lambda *a, **k: recorder.launch(*a, **k)):
        yield


@contextmanager
def torch_stand_in(sm=86, multiprocessors=1):
    """Yields a class whose `replays` counts graph launches."""
    gpu = SimpleNamespace(
        name="Stand-in GPU", major=sm // 10, minor=sm % 10, multi_processor_count=multiprocessors
    )
    event = SimpleNamespace(record=lambda stream: None, elapsed_time=lambda stop: 0.25)
    empty, _Graph.replays = torch.empty, 0

    def unwritten(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(0xFF) if tensor.dtype == torch.uint8 else tensor

    cuda = {
        "is_available": lambda: True,
        "get_device_properties": lambda where: gpu,
        "Stream": lambda where: SimpleNamespace(synchronize=lambda: None),
        "stream": lambda stream: nullcontext(),
        "Event": lambda enable_timing: event,
        "CUDAGraph": _Graph,
        "graph": _capture,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "empty", unwritten),
        mock.patch.object(TorchDevice, "where", "cpu"),
        interpreted(),
    ):
        yield _Graph
