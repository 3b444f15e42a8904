"""Compiles the C++ plugin with a host that calls it as TensorRT would."""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np

from tests.bundles import scratch_folder
from tests.simulator import driver
from txl_export.resources import PLUGIN_SOURCE

WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"
_CHECKS = "-fsanitize=undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"
_MOST_OPERANDS = 20


def compiled(name, *arguments):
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
def _host(headers):
    sources = [Path(__file__).with_name("host.cc"), PLUGIN_SOURCE / "launcher.cc"]
    if headers:
        include = "-I", PLUGIN_SOURCE / "include", "-isystem", headers
        sources += ["-DSHELL", *include, PLUGIN_SOURCE / "plugin.cc"]
    linking = "-shared", "-fPIC", "-Wl,--wrap=dlopen,-Bsymbolic", f'-DDRIVER="{driver.library()}"'
    run = ctypes.CDLL(compiled("host.so", *_CHECKS, *linking, *sources)).Run
    run.argtypes, run.restype = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p], ctypes.c_char_p
    return run


def cpp_plugin(packed, headers=None):
    """Returns its `enqueue`. With TensorRT's headers that is the shell's, and else the launcher's."""

    def enqueue(addresses, shapes, workspace, stream):
        step = np.zeros(5 * _MOST_OPERANDS + 2, np.int64)  # a txl::Step
        step[: len(addresses)], step[-2:] = list(addresses.values()), (workspace, stream)
        for index, shape in enumerate(shapes.values()):
            step[_MOST_OPERANDS + 4 * index :][: len(shape)] = shape
        if message := _host(headers)(packed, len(packed), step.ctypes.data):
            raise RuntimeError(message.decode())

    return enqueue
