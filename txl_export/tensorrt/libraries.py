"""TensorRT and TensorRT-RTX: nearly one API under two names, and what each needs of a machine.

python -m txl_export.tensorrt.libraries    prints the extra of this package that suits this machine
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from txl_export.backends.cuda.compiler import AMPERE
from txl_export.backends.cuda.device import Gpu
from txl_export.errors import UnavailableError
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.optional import installed, require
from txl_export.progress import StageProgress

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {TENSORRT: "TensorRT", RTX: "TensorRT-RTX"}
PACKAGES = {TENSORRT: "tensorrt", RTX: "tensorrt-rtx"}
# From NVIDIA's support matrix. TensorRT builds for any of its chips, but only on that chip.
RTX_CHIPS = (75, 80, 86, 89, 120, 121)
OLDEST_TENSORRT = (10, 3)

_MESSAGES_KEPT = 1000

Answer = TypeVar("Answer")


def installed_libraries() -> list[str]:
    return [name for name in TITLES if installed(name)]


def load_library(name: str) -> Any:
    trt = require(name, f"a {TITLES[name]} engine", PACKAGES[name])
    if name == TENSORRT and release_of(trt.__version__) < OLDEST_TENSORRT:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is older than 10.3; run: pip install -U {PACKAGES[name]}"
        )
    return trt


def release_of(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers."""
    return tuple(int(part) for part in version.split(".")[:2])


@functools.cache
def message_log(trt: Any) -> Any:
    """Returns a logger that prints nothing. Its `errors` and `warnings` list the latest of each."""

    class Log(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=_MESSAGES_KEPT)
            self.warnings: deque[str] = deque(maxlen=_MESSAGES_KEPT)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                kept = self.warnings if severity == trt.ILogger.WARNING else self.errors
                kept.append(" ".join(message.split()))

        def reason(self) -> str:
            """Returns the first error since the last call; later ones tend to be its consequences."""
            first = self.errors[0][:400] if self.errors else "it gave no reason"
            self.errors.clear()
            return first

    return Log()


def builder_for(sm: int | None, here: bool, present: Collection[str]) -> str:
    """Returns the builder for a chip that is or isn't in this machine. It may not be installed yet."""
    rtx_will_do = RTX in present and TENSORRT not in present and sm in RTX_CHIPS
    return TENSORRT if here and not rtx_will_do else RTX


def precisions_of(library: str, sm: int | None) -> tuple[str, ...]:
    if sm is None or sm >= AMPERE:
        return "fp32", "fp16", "bf16", "int8", "int4"
    return ("fp16",) if library == RTX else ("fp32", "fp16", "int8", "int4")


def is_jetson() -> bool:
    return Path("/etc/nv_tegra_release").exists()


def has_cuda_12(gpu: Gpu | None) -> bool:
    """PyPI's plain package names bring CUDA 13, which such a driver can't run."""
    return gpu is not None and gpu.cuda_version[0] == 12


def install_command(library: str, gpu: Gpu | None) -> str:
    if is_jetson():  # pip's TensorRT refuses it
        return "sudo apt install tensorrt, and make the environment with --system-site-packages"
    package = PACKAGES[library] + "-cu12" * has_cuda_12(gpu)
    # ONNX Runtime's TensorRT provider links to release 10.
    return f"pip install '{package}<11'" if library == TENSORRT else f"pip install {package}"


def new_network(trt: Any) -> tuple[Any, Any]:
    """Returns a builder, and an empty network."""
    builder = trt.Builder(message_log(trt))
    # TensorRT 10 needs the flag. TensorRT 11 has no other mode, and gave it another value.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def run_isolated(
    library: str, function: Callable[..., Answer], *arguments: Any, progress: StageProgress
) -> Answer:
    """Runs a function in a child process: TensorRT can abort, and a bad kernel spoils a context."""
    environment = dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX=str(int(library == RTX)))
    environment.pop("TRITON_INTERPRET", None)
    libraries = find_spec(f"{library}_libs")
    with tempfile.TemporaryDirectory(prefix="txl-build-") as links:
        if sys.platform == "linux" and libraries and libraries.origin:
            # The parser looks for plugins in lib*.so, and aborts without it. Wheels have lib*.so.N.
            for path in Path(libraries.origin).parent.glob("lib*.so.*"):
                with suppress(FileExistsError):
                    Path(links, f"{path.name.split('.so.')[0]}.so").symlink_to(path)
            searched = [links, os.environ.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
        try:
            return run_in_child(function, *arguments, progress=progress, environment=environment)
        except ChildDied as died:
            raise UnavailableError(
                f"TensorRT's process {died}; "
                "check free memory, try --attention native, or run: txl-export doctor"
            ) from None


def extra_for(sm: int, cuda_12: bool, jetson: bool) -> str:
    """Prefers TensorRT-RTX, because all of it comes from PyPI."""
    if jetson:
        return "jetson"
    return ("rtx" if sm in RTX_CHIPS else "tensorrt") + "-cu12" * cuda_12


def _ask_the_driver() -> tuple[int, bool]:
    """Returns the chip, and whether the driver is CUDA 12's. It runs before any bindings are there."""
    driver, major, minor, version = ctypes.CDLL("libcuda.so.1"), *map(ctypes.c_int, (0, 0, 0))
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        raise OSError("no usable GPU")
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    return 10 * major.value + minor.value, version.value < 13_000


if __name__ == "__main__":
    try:
        print(extra_for(*_ask_the_driver(), is_jetson()))
    except OSError:
        print("rtx")  # the only one that builds without a GPU
