"""What is installed, what will work on this machine, and the command that mends each gap."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from txl_export.errors import TxlError, UnavailableError
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.machine.onnx_runtime import load_onnxruntime
from txl_export.optional import PackageError, installed, require
from txl_export.plugin.cuda import Gpu, require_gpu
from txl_export.plugin.geometry import OLDEST_SM
from txl_export.plugin.library import PACKAGES, RTX, TENSORRT, installed_libraries, load_library
from txl_export.version import VERSION

_LISTED = (
    "numpy", "torch", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu",
    "tensorrt", "tensorrt-rtx", "polygraphy", "triton", "cuda-bindings",
)  # fmt: skip
_PROBE_SECONDS = 120
_RELU = bytes.fromhex(  # a graph with one node
    "08083a350a0e0a0178120179220452656c753a001201675a0f0a0178120a0a08080112"
    "040a020801620f0a0179120a0a08080112040a02080142040a001012"
)


@dataclass(frozen=True)
class Gap:
    problem: str
    remedy: str


@dataclass(frozen=True)
class Capability:
    name: str
    works: bool
    problem: str | None = None
    remedy: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    system: dict[str, str]
    gpu: dict[str, Any] | None
    packages: dict[str, str | None]
    capabilities: list[Capability]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


Check = Callable[[], Gap | None]


def diagnose() -> Diagnosis:
    packages = {name: _version(name) for name in _LISTED}
    gpu, no_gpu, no_driver = _find_gpu()
    present = installed_libraries()
    library = TENSORRT if gpu and (TENSORRT in present or RTX not in present) else RTX

    def has_gpu() -> Gap | None:
        return no_gpu

    def has_driver() -> Gap | None:
        """PyTorch and ONNX Runtime reach the GPU without cuda-bindings."""
        return no_driver

    def one_runtime() -> Gap | None:
        if not (packages["onnxruntime"] and packages["onnxruntime-gpu"]):
            return None
        remedy = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        return Gap("onnxruntime and onnxruntime-gpu overwrite each other", remedy)

    def recent_gpu() -> Gap | None:
        if gpu is None or gpu.sm >= OLDEST_SM:
            return None
        return Gap(f"{gpu.name} is older than Ampere", "txl-export build --attention native")

    engines = [_modules(PACKAGES[library], library), _loads(library)]
    builder = [
        *engines,
        _modules("polygraphy", "polygraphy"),
        _modules("onnx onnx-ir", "onnx_ir"),
    ]
    on_cpu = [_modules("onnxruntime", "onnxruntime"), one_runtime]
    on_cuda = [has_driver, *on_cpu, _provider("CUDA", "pip install 'onnxruntime-gpu[cuda,cudnn]'")]
    torch_cuda = _probe("pip install --force-reinstall torch", _torch_sees_gpu)
    checks: dict[str, list[Check]] = {
        "export": [
            _modules("torch onnx onnx-ir onnxscript", "torch", "onnx", "onnx_ir", "onnxscript"),
            *on_cpu,
        ],
        "backend onnxruntime": [
            *on_cpu,
            _provider("CPU", "pip install --force-reinstall onnxruntime"),
        ],
        "backend eager": [_modules("torch", "torch")],
        "build, native attention": builder,
        "build, plugin attention": [*builder, _modules("triton", "triton"), recent_gpu],
        "backend tensorrt": [has_gpu, *engines],
        "backend onnxruntime-cuda": on_cuda,
        "backend onnxruntime-tensorrt": [
            *on_cuda,
            _provider("Tensorrt", "pip install 'tensorrt<11'"),
        ],
        "backend eager-cuda": [has_driver, _modules("torch", "torch"), torch_cuda],
    }
    system = {
        "txl-export": VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    described = {"name": gpu.name, "sm": gpu.sm, "driver_cuda": gpu.cuda_version} if gpu else None
    return Diagnosis(system, described, packages, _run(checks))


def _run(checks: dict[str, list[Check]]) -> list[Capability]:
    """A capability's first gap is the one to mend. A check that several share runs once."""
    found: dict[Check, Gap | None] = {}
    capabilities = []
    for name, steps in checks.items():
        gap = None
        for step in steps:
            if step not in found:
                found[step] = step()
            if gap := found[step]:
                break
        capabilities.append(Capability(name, gap is None, **(asdict(gap) if gap else {})))
    return capabilities


def _find_gpu() -> tuple[Gpu | None, Gap | None, Gap | None]:
    """The GPU, what keeps us from it, and what keeps every other library from it too."""
    try:
        return require_gpu(), None, None
    except UnavailableError as error:
        if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
            gap = Gap("no NVIDIA driver was found", "use a machine with an NVIDIA GPU")
        elif isinstance(error, PackageError):
            return None, Gap(error.problem, error.command), None
        else:
            gap = Gap("the driver found no usable GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES")
        return None, gap, gap


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _modules(package: str, *modules: str) -> Check:
    def check() -> Gap | None:
        absent = [module for module in modules if not installed(module)]
        return Gap(f"{absent[0]} is not installed", f"pip install {package}") if absent else None

    return check


def _loads(library: str) -> Check:
    remedy = f"pip install -U --force-reinstall {PACKAGES[library]}"
    return _probe(remedy, _load_library, library)


def _provider(prefix: str, remedy: str) -> Check:
    return _probe(remedy, _open_provider, f"{prefix}ExecutionProvider")


def _probe(remedy: str, trial: Callable[..., str | None], *arguments: Any) -> Check:
    """`trial` returns the problem. It gets a process, because a broken library can abort or hang."""

    def check() -> Gap | None:
        try:
            problem = run_in_child(trial, *arguments, seconds=_PROBE_SECONDS)
        except PackageError as error:
            return Gap(error.problem, error.command)
        except ChildDied as died:
            problem = f"it {died}"
        except (TxlError, OSError) as error:
            problem = str(error)
        return Gap(problem[:300], remedy) if problem else None

    return check


def _load_library(library: str) -> None:
    load_library(library)


def _open_provider(provider: str) -> str | None:
    """ONNX Runtime lists providers whose libraries are absent, so only a session tells."""
    onnxruntime = load_onnxruntime(gpu=provider != "CPUExecutionProvider")
    session = onnxruntime.InferenceSession(_RELU, providers=[provider], enable_fallback=False)
    return None if session.get_providers()[0] == provider else "its libraries didn't load"


def _torch_sees_gpu() -> str | None:
    works = require("torch", "this backend").cuda.is_available()
    return None if works else "this PyTorch has no working CUDA"
