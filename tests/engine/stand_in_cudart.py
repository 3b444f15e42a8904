"""Runs a function where ONNX Runtime's real CUDA provider loads, on stand_in_cudart.cc."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from txl_export.machine.child import run_in_child

_SOURCE = Path(__file__).with_suffix(".cc")


def on_stand_in(function, *arguments):
    environment = os.environ | {"LD_LIBRARY_PATH": str(_libraries())}
    return run_in_child(function, *arguments, environment=environment, seconds=300)


def traffic():
    """In that function: the bytes uploaded, the bytes downloaded and the downloads, so far."""
    return list((ctypes.c_size_t * 3).in_dll(ctypes.CDLL("libcuda.so.1"), "traffic"))


@functools.cache
def _libraries():
    from tests.bundles import scratch_folder

    if not (find_spec("triton") and shutil.which("c++")):
        pytest.skip("the stand-in needs a C++ compiler, and CUDA's headers from Triton")
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    provider = Path(find_spec("onnxruntime").origin).parent / "capi"
    provider /= "libonnxruntime_providers_cuda.so"
    if not provider.exists():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    listing = subprocess.check_output(["objdump", "-p", "-T", provider], text=True)
    folder, called = scratch_folder(), re.findall(r"\*UND\*.* (_*cu\w+)$", listing, re.MULTILINE)
    stubs = (f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in called)
    (folder / "stubs.cc").write_text("".join(stubs))
    library = folder / "libcuda.so.1"
    sources = "-isystem", headers, _SOURCE, folder / "stubs.cc"
    subprocess.run(["c++", "-shared", "-fPIC", *sources, "-o", library], check=True)
    for name in set(re.findall(r"NEEDED +(libcu\S+)", listing)) - {library.name}:
        (folder / name).symlink_to(library)
    return folder
