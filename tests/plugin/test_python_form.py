"""The real plugin object and its real compiled kernels, launched on a stand-in for the driver."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton is not installed")
trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")

import torch

from benchmarks.kernel_cases import (
    assert_matches_formula,
    poisoned,
    random_operands,
    small_geometry,
)
from tests.plugin.interpreter import interpreted
from tests.plugin.stand_in_driver import stand_in
from txl_export.backends.cuda.kernels.compiler import compile_program, source_of
from txl_export.backends.cuda.kernels.schedule import constants_of
from txl_export.backends.cuda.launcher import Launcher
from txl_export.bundle.operator import ALIASES, INPUTS, OUTPUTS
from txl_export.tensorrt import plugin as python_form

SHAPE = small_geometry(max_length=40, d_head=64, mem_len=150, clamp_len=60, same_length=True)
STREAM = 77
TYPES = {
    "lengths": torch.int64,
    "seen": torch.int64,
    "slots": torch.int64,
    "partials": torch.float32,
}


@pytest.fixture(scope="module")
def plugin():
    """Made from a node's attributes, serialized, and made again as a runtime would."""
    creator = python_form.register(trt)
    packed = np.frombuffer(compile_program(SHAPE, 86).pack(), np.int8)
    fields = [trt.PluginField("program", packed, trt.PluginFieldType.INT8)]
    built = creator.create_plugin("", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    loaded = creator.create_plugin("", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    assert loaded.program == compile_program(SHAPE, 86)
    return loaded.attach_to_context(None)


def prepare(device, plugin):
    """Let the device run the plugin's kernels, by interpreting their source on the raw arguments."""
    kernels = plugin.program.kernels

    def run(kernel, grid, values):
        (variant,) = (variant for variant in kernels if kernels[variant] == kernel)
        function, constants = source_of(variant), constants_of(SHAPE, variant)
        names = [name for name in function.arg_names if name not in constants]
        assert values[len(names) :] == [0, 0]
        arguments = dict(zip(names, values, strict=False))
        for name in set(names) - {"length", "n_slots", "splits"}:
            memory = torch.from_numpy(device.bytes_at(arguments[name]))
            arguments[name] = memory.view(TYPES.get(name, torch.float16))
        with interpreted():
            function[grid](**arguments, **constants)

    device.kernels, device.run_kernel = list(kernels.values()), run
    python_form._launcher.cache_clear()
    plugin.on_shape_change([], [])
    device.calls.clear()


def enqueue(device, plugin, operands, shared_rings=True):
    arrays = {name: tensor.numpy() for name, tensor in operands.items()}
    like = arrays | {output: arrays[ALIASES.get(output, "query")] for output in OUTPUTS}
    pointers = {name: int(device.cuMemAlloc(array.nbytes)) for name, array in like.items()}
    if shared_rings:
        pointers |= {output: pointers[source] for output, source in ALIASES.items()}
    views = {n: device.array_at(pointers[n], a.shape, a.dtype) for n, a in like.items()}
    for name in INPUTS:
        views[name][:] = arrays[name]
    plugin.enqueue(
        [SimpleNamespace(dims=trt.Dims(arrays[name].shape)) for name in INPUTS], [],
        [pointers[name] for name in INPUTS], [pointers[name] for name in OUTPUTS],
        int(device.cuMemAlloc(plugin.get_workspace_size([], []))), STREAM,
    )  # fmt: skip
    device.cuStreamSynchronize(STREAM)
    for output, source in ALIASES.items():
        arrays[source][:] = views[output]
    return torch.tensor(views["attended"])


def operands_for(length):
    return poisoned(SHAPE, random_operands(SHAPE, length, [length, length // 2], [1234, 70]))


@pytest.mark.parametrize(
    ("length", "multiprocessors", "launches"), [(40, 2, 1), (3, 2, 1), (1, 84, 2), (20, 84, 2)]
)
def test_enqueue_only_launches_and_gets_the_right_answer(plugin, length, multiprocessors, launches):
    with stand_in(multiprocessors=multiprocessors) as device:
        prepare(device, plugin)
        assert_matches_formula(SHAPE, operands_for(length), lambda x: enqueue(device, plugin, x))
    assert device.calls == ["cuLaunchKernel"] * launches
    assert {stream for _, stream in device.launches} == {STREAM}


def test_rings_that_do_not_share_a_buffer_come_out_whole(plugin):
    with stand_in() as device:
        prepare(device, plugin)
        assert_matches_formula(SHAPE, operands_for(2), lambda x: enqueue(device, plugin, x, False))


def test_a_later_chip_compiles_the_ptx(plugin):
    with stand_in(sm=120) as device:
        prepare(device, plugin)
        assert_matches_formula(SHAPE, operands_for(2), lambda x: enqueue(device, plugin, x))


def test_a_kernel_with_much_shared_memory_asks_for_it(plugin):
    large = dataclasses.replace(plugin.program.kernels["wide"], shared_bytes=90_000)
    with stand_in(multiprocessors=1) as device:
        device.kernels = [large]
        Launcher(dataclasses.replace(plugin.program, kernels={"wide": large})).enqueue(
            dict.fromkeys(INPUTS + OUTPUTS, 256), 1, 40, 1, 0, STREAM
        )
    assert device.launches == [(large, STREAM)]


def test_only_the_rings_are_aliased(plugin):
    assert [plugin.get_aliased_input(index) for index in range(3)] == [-1, 3, 4]
