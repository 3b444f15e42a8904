"""The plugin as a C++ library: compiled against this machine's TensorRT, and loaded into it."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from txl_export import resources
from txl_export.bundle.operator import NAME, NAMESPACE, VERSION
from txl_export.errors import InputError, UnavailableError
from txl_export.storage.atomic import new_file

LIBRARY = "libtxl_plugin.so"
FLAGS = ("-std=c++17", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden")

_HEADER = "NvInferRuntime.h"
_RELEASE = "#include <NvInferVersion.h>\nNV_TENSORRT_MAJOR NV_TENSORRT_MINOR\n"
_OLDEST, _FIRST_NOT_RTX = (10, 3), (5, 0)  # TensorRT-RTX counts its own releases from 1.0


def compile_plugin_library(
    output: str | os.PathLike[str] = LIBRARY, include: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """`include` holds TensorRT's headers, or is its SDK; by default the compiler finds them."""
    if sys.platform != "linux":
        raise UnavailableError("the plugin library is for Linux; use the Python plugin, or --aot")
    command = [*_compiler(), "-I", str(resources.PLUGIN_SOURCE / "include")]
    if include is not None:
        command += ["-isystem", str(_header_folder(Path(include)))]
    release = _release_of_headers(command)
    sources = sorted(map(str, resources.PLUGIN_SOURCE.glob("*.cc")))
    # The linker seeks in its output, and can't say that a disk is full as we do.
    with new_file(Path(output)) as draft, tempfile.TemporaryDirectory() as scratch:
        linked = Path(scratch, LIBRARY)
        ended = _run([*command, *FLAGS, "-shared", *sources, "-ldl", "-o", str(linked)])
        if ended.returncode:
            lines = ended.stderr.strip().splitlines() or [f"status {ended.returncode}"]
            first = next((line for line in lines if "error" in line), lines[-1])
            raise UnavailableError(
                f"{command[0]} can't compile the plugin against TensorRT {release} ({first[:300]}); "
                "set CXX to a C++17 compiler"
            )
        draft.write_bytes(linked.read_bytes())
    return {"path": str(output), "tensorrt_headers": release}


def load_plugin_library(trt: Any, path: str | os.PathLike[str]) -> None:
    """Call this with the `tensorrt` or `tensorrt_rtx` module before parsing or deserializing."""
    _load(trt, Path(path).resolve())


@functools.cache
def _load(trt: Any, path: Path) -> None:
    registry = trt.get_plugin_registry()
    if not path.is_file():
        raise InputError(f"there is no plugin library at {path}; make one with: txl-export plugin")
    if registry.get_creator(NAME, VERSION, NAMESPACE) is not None:
        return  # a process holds one creator of a name, and each of ours runs every plugin engine
    registry.load_library(str(path))
    if registry.get_creator(NAME, VERSION, NAMESPACE) is None:
        raise UnavailableError(
            f"TensorRT {trt.__version__} can't load {path} as the plugin; "
            "compile it on this machine, with: txl-export plugin"
        )


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise UnavailableError(f"there is no C++ compiler {command[0]!r}; install g++, or set CXX")
    return command


def _header_folder(given: Path) -> Path:
    for folder in (given, given / "include"):
        if (folder / _HEADER).is_file():
            return folder.absolute()
    raise InputError(f"{given} has no {_HEADER}; give the include folder of TensorRT's SDK")


def _release_of_headers(compiler: list[str]) -> str:
    ended = _run([*compiler, "-E", "-P", "-x", "c++", "-"], _RELEASE)
    numbers = ended.stdout.split()[-2:]
    if ended.returncode or not numbers or not all(map(str.isdigit, numbers)):
        raise UnavailableError(
            "the compiler finds no TensorRT headers, and pip's packages have none; "
            "install libnvinfer-headers-dev, or give --include with TensorRT's SDK"
        )
    release = ".".join(numbers)
    if _FIRST_NOT_RTX <= tuple(map(int, numbers)) < _OLDEST:
        raise UnavailableError(f"these headers are TensorRT {release}'s; use 10.3 or later")
    return release


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
