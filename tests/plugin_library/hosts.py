"""Compiles the C++ that these tests run, once, and says what the Python launcher would do."""

import ctypes
import dataclasses
import functools
import itertools
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")

from tests.bundles import scratch_folder
from tests.install.prerequisites import missing
from tests.tiny import tiny_config
from txl_export.backends.cuda import launcher
from txl_export.backends.cuda.kernels.compiler import compile_program
from txl_export.backends.cuda.kernels.schedule import Schedule
from txl_export.bundle import Contract
from txl_export.bundle.operator import ALIASES, INPUTS, OUTPUTS, Geometry
from txl_export.resources import PLUGIN_SOURCE

HERE = Path(__file__).parent
CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
_WIDTHS = {"pointer": ctypes.c_uint64, "int32": ctypes.c_int32}


def compiled(name, *arguments):
    if not shutil.which("c++"):
        missing("there is no C++ compiler")
    output = scratch_folder() / name
    command = [
        "c++",
        "-std=c++17",
        *WARNINGS,
        "-I",
        PLUGIN_SOURCE,
        *arguments,
        "-ldl",
        "-o",
        output,
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    return output


@functools.cache
def stand_in_driver():
    source = HERE / "stand_in_cuda.cc"
    return compiled("libcuda.so.1", "-shared", "-fPIC", "-isystem", CUDA_HEADERS, source)


@functools.cache
def program():
    """A tiny model's real kernels, on base's schedule, which makes every kind of launch."""
    geometry = Geometry.of(Contract(tiny_config(), 8))
    real = compile_program(geometry, 86)
    base = dataclasses.replace(geometry, element_type=10, heads=8, d_head=64, mem_len=640)
    kernels = dict(real.kernels)
    kernels["wide"] = dataclasses.replace(kernels["wide"], shared_bytes=50_000)
    return dataclasses.replace(real, schedule=Schedule.of(base), kernels=kernels)


def steps():
    """Each is the arguments of `Launcher.enqueue`."""
    apart = {name: (index + 1) << 40 for index, name in enumerate(INPUTS + OUTPUTS)}
    shared = apart | {output: apart[source] for output, source in ALIASES.items()}
    shapes = itertools.product((shared, apart), (1, 2, 3, 7, 64), (1, 2, 16, 17, 64, 65, 512))
    return [(pointers, b, n, b + 3, 1 << 33, 77) for pointers, b, n in shapes]


def play(host, packed=None, multiprocessors=84, **settings):
    path = scratch_folder() / "program"
    path.write_bytes(program().pack() if packed is None else packed)
    lines = (" ".join(map(str, [*sizes, *pointers.values()])) for pointers, *sizes in steps())
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": str(stand_in_driver().parent),
        "MULTIPROCESSORS": str(multiprocessors),
        "ASAN_OPTIONS": "detect_leaks=0",  # it needs ptrace, which containers may forbid
        **settings,
    }
    return subprocess.run(
        [host, path], input="\n".join(lines), env=environment, capture_output=True, text=True
    )


def python_calls(multiprocessors):
    """What the stand-in driver would print for the Python launcher, with the loads around it."""
    lines = []

    def record(function, *arguments):
        if function == "cuLaunchKernel":
            kernel, *sizes, table, _ = arguments
            addresses = (ctypes.c_void_p * len(kernel.parameters)).from_address(table)
            kinds = (_WIDTHS[kind] for _, kind in kernel.parameters)
            values = (
                kind.from_address(at).value for kind, at in zip(kinds, addresses, strict=True)
            )
            arguments = kernel.name, *sizes, *values
        name = {"cuLaunchKernel": "launch", "cuMemcpyDtoDAsync": "copy"}[function]
        lines.append(" ".join(map(str, [name, *arguments])))

    gpu = SimpleNamespace(multiprocessors=multiprocessors, activate=lambda: None)
    with (
        mock.patch.object(launcher, "cuda", SimpleNamespace(call=record, require_gpu=lambda: gpu)),
        mock.patch.object(launcher, "_load", lambda kernel, gpu: kernel),
    ):
        python = launcher.Launcher(program())
        for step in steps():
            python.enqueue(*step)
    return ["load ptx"] * 3 + lines + ["unload"] * 3
