"""What is installed, what will work on this machine, and the command that mends each gap."""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from txl_export.errors import UnavailableError
from txl_export.optional import installed
from txl_export.plugin.cuda import Gpu, require_gpu
from txl_export.plugin.geometry import OLDEST_SM
from txl_export.plugin.library import PACKAGES, RTX, TENSORRT, installed_libraries
from txl_export.version import VERSION

_LISTED = (
    "numpy", "torch", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu",
    "tensorrt", "tensorrt-rtx", "polygraphy", "triton", "cuda-bindings",
)  # fmt: skip
_PROBE_SECONDS = 120
# ONNX Runtime lists providers whose libraries are absent, so only a session tells. The bytes are
# a graph with one Relu node.
_PROVIDER_PROBE = """
from txl_export.backends.ort.gpu import preload_libraries
from txl_export.backends.ort.session import runtime
graph = bytes.fromhex({graph!r})
if {provider!r} != "CPUExecutionProvider":
    preload_libraries()
session = runtime().InferenceSession(graph, providers=[{provider!r}], enable_fallback=False)
assert session.get_providers()[0] == {provider!r}, "its libraries didn't load"
"""
_RELU = (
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
    gpu, no_gpu = _find_gpu()
    present = installed_libraries()
    library = TENSORRT if gpu and (TENSORRT in present or RTX not in present) else RTX

    def has_gpu() -> Gap | None:
        return no_gpu

    def has_driver() -> Gap | None:
        """PyTorch and ONNX Runtime reach the GPU without cuda-bindings."""
        return None if no_gpu and "cuda-bindings" in no_gpu.remedy else no_gpu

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
    torch_cuda = _probe(
        "import torch; assert torch.cuda.is_available(), 'this PyTorch has no working CUDA'",
        "pip install --force-reinstall torch",
    )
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


def _find_gpu() -> tuple[Gpu | None, Gap | None]:
    try:
        return require_gpu(), None
    except UnavailableError as error:
        if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
            return None, Gap("no NVIDIA driver was found", "use a machine with an NVIDIA GPU")
        problem, _, command = str(error).partition("; run: ")
        mends = command.startswith("pip")
        return None, Gap(problem, command if mends else "check nvidia-smi and CUDA_VISIBLE_DEVICES")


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
    code = f"from txl_export.plugin.library import load_library; load_library({library!r})"
    return _probe(code, f"pip install -U --force-reinstall {PACKAGES[library]}")


def _provider(prefix: str, remedy: str) -> Check:
    return _probe(
        _PROVIDER_PROBE.format(graph=_RELU, provider=f"{prefix}ExecutionProvider"), remedy
    )


def _probe(code: str, remedy: str) -> Check:
    """In a process of its own, because a broken library can abort or hang."""

    def check() -> Gap | None:
        command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{code}"]
        try:
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return Gap(f"it didn't load in {_PROBE_SECONDS} seconds", remedy)
        if not ended.returncode:
            return None
        last_line = (
            ended.stderr.strip() or f"it ended with status {ended.returncode}"
        ).splitlines()[-1]
        return Gap(last_line.removeprefix("AssertionError: ")[:200], remedy)

    return check
