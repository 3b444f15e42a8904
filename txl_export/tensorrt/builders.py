"""What TensorRT and TensorRT-RTX each build for, and need of a machine.

python -m txl_export.tensorrt.builders    prints the extra of this package that suits this machine
"""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from txl_export.backends.cuda.driver import Gpu
from txl_export.tensorrt.libraries import PACKAGES, RTX, TENSORRT, load_library, message_log

# From NVIDIA's support matrices. TensorRT builds for any of its chips, but only on that chip.
RTX_CHIPS = (75, 80, 86, 89, 120, 121)
_FIRST_WITH_BF16 = 80


def builder_for(sm: int | None, here: bool, present: Collection[str]) -> str:
    """The builder for a chip that is or isn't in this machine. It may not be installed yet."""
    rtx_will_do = RTX in present and TENSORRT not in present and sm in RTX_CHIPS
    return TENSORRT if here and not rtx_will_do else RTX


def precisions_of(library: str, sm: int | None) -> tuple[str, ...]:
    if sm is None or sm >= _FIRST_WITH_BF16:
        return "fp32", "fp16", "bf16", "int8", "int4"
    return ("fp16",) if library == RTX else ("fp32", "fp16", "int8", "int4")


def is_jetson() -> bool:
    return Path("/etc/nv_tegra_release").exists()


def has_cuda_12(gpu: Gpu | None) -> bool:
    """PyPI's plain package names bring CUDA 13, which such a driver can't run."""
    return gpu is not None and gpu.cuda_version.startswith("12.")


def install_command(library: str, gpu: Gpu | None) -> str:
    if is_jetson():  # pip's TensorRT refuses it
        return "sudo apt install tensorrt, and make the environment with --system-site-packages"
    package = PACKAGES[library] + "-cu12" * has_cuda_12(gpu)
    # ONNX Runtime's TensorRT provider links to release 10.
    return f"pip install '{package}<11'" if library == TENSORRT else f"pip install {package}"


def try_builder(library: str, on_gpu: bool) -> str | None:
    """Why the library can't build a one-layer engine and, with a GPU, load it. Run it in a child."""
    trt = load_library(library)
    log = message_log(trt)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    layer = network.add_activation(
        network.add_input("x", trt.float16, (8,)), trt.ActivationType.RELU
    )
    network.mark_output(layer.get_output(0))
    config = builder.create_builder_config()
    if library == RTX and on_gpu:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    if (plan := builder.build_serialized_network(network, config)) is None:
        return f"it can't build an engine ({log.reason()})"
    if on_gpu and trt.Runtime(log).deserialize_cuda_engine(plan) is None:
        return f"it can't load an engine ({log.reason()})"
    return None


@contextmanager
def builder_environment(library: str) -> Iterator[dict[str, str]]:
    """The environment for a process that builds with this library."""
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
        yield environment


def extra_for(sm: int, cuda_12: bool, jetson: bool) -> str:
    """TensorRT-RTX where it will do, because all of it comes from PyPI."""
    if jetson:
        return "jetson"
    return ("rtx" if sm in RTX_CHIPS else "tensorrt") + "-cu12" * cuda_12


def _ask_the_driver() -> tuple[int, bool]:
    """The chip, and whether the driver is CUDA 12's. Our bindings may be too new for it yet."""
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
