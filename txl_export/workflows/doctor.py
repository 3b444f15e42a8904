"""What is installed, what will work on this machine, and the command that mends each gap."""

from __future__ import annotations

import functools
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from txl_export.backends.cpu import binding
from txl_export.backends.cuda.compiler import OLDEST_SM
from txl_export.backends.cuda.device import Gpu, require_gpu
from txl_export.errors import TxlError, UnavailableError
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.machine.onnx_runtime import load_onnxruntime
from txl_export.optional import PackageError, installed, require
from txl_export.tensorrt import libraries
from txl_export.tensorrt.libraries import RTX, TENSORRT, TITLES, installed_libraries
from txl_export.version import VERSION

_LISTED = "numpy torch onnx onnx-ir onnxruntime onnxruntime-gpu tensorrt tensorrt-rtx polygraphy triton cuda-bindings"
_COMPILE_FUSED = "pip install ziglang && python -m txl_export.backends.cpu.compiler"
_REINSTALL = "pip install --force-reinstall"
_SECONDS = 120
_RELU = bytes.fromhex(  # a graph with one node
    "08083a350a0e0a0178120179220452656c753a001201675a0f0a0178120a0a08080112"
    "040a020801620f0a0179120a0a08080112040a02080142040a001012"
)


@dataclass(frozen=True)
class Gap:
    problem: str
    remedy: str


Check = Gap | Callable[[], Gap | None] | None  # a gap that is known, or what looks for one


@dataclass(frozen=True)
class Capability:
    name: str
    works: bool
    problem: str | None = None
    remedy: str | None = None
    detail: str | None = None  # of one that works, such as its instruction set

    @property
    def verdict(self) -> str:
        yes = f"yes, {self.detail}" if self.detail else "yes"
        return yes if self.works else f"no: {self.problem}; {self.remedy}"


@dataclass(frozen=True)
class Diagnosis:
    system: dict[str, str]
    gpu: dict[str, Any] | None
    packages: dict[str, str | None]
    capabilities: list[Capability]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def diagnose() -> Diagnosis:
    """Returns what works on this machine, with the problem and its remedy for all that doesn't."""
    packages = {name: _version(name) for name in _LISTED.split()}
    gpu, no_gpu, no_driver = _find_gpu()
    sm, cuda_12 = gpu.sm if gpu else None, libraries.has_cuda_12(gpu)
    library = libraries.builder_for(sm, gpu is not None, installed_libraries())

    two_runtimes = old_gpu = None
    if packages["onnxruntime"] and packages["onnxruntime-gpu"]:
        remedy = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        two_runtimes = Gap("onnxruntime and onnxruntime-gpu overwrite each other", remedy)
    if gpu and gpu.sm < OLDEST_SM:
        old_gpu = Gap(f"{gpu.name} is older than Turing", "txl-export build --attention native")
    install = libraries.install_command(library, gpu)
    engines = [_modules(install, library), probe(install, try_builder, library, bool(gpu))]
    polygraphy = _modules("pip install polygraphy", "polygraphy")
    builder = [*engines, polygraphy, _modules("pip install onnx onnx-ir", "onnx_ir")]
    triton = _modules("pip install triton", "triton")
    torch = _modules("pip install torch", "torch")
    torch_cuda = [no_driver, torch, probe(_torch_remedy(cuda_12), torch_sees_gpu)]
    on_cpu = [_modules("pip install onnxruntime", "onnxruntime"), two_runtimes]
    # PyTorch and ONNX Runtime reach the GPU without cuda-bindings, so they need only its driver.
    on_cuda = [no_driver, *on_cpu, _provider("CUDA", _cuda_provider_remedy(cuda_12))]
    tensorrt_provider = _provider("Tensorrt", libraries.install_command(TENSORRT, gpu))
    checks: dict[str, list[Check]] = {
        "export": [_modules("pip install torch onnx onnx-ir", "torch", "onnx", "onnx_ir"), *on_cpu],
        "backend fused": [probe(_COMPILE_FUSED, fused_library)],
        "backend onnxruntime": [*on_cpu, _provider("CPU", f"{_REINSTALL} onnxruntime")],
        "backend eager": [torch],
        "build, native attention": builder,
        "build, plugin attention": [*builder, triton, old_gpu],
        "backend tensorrt": [no_gpu, *engines],
        "backend fused-cuda": [no_gpu, triton, old_gpu],
        "backend onnxruntime-cuda": on_cuda,
        "backend onnxruntime-tensorrt": [*on_cuda, tensorrt_provider],
        "backend eager-cuda": torch_cuda,
    }
    gaps = _first_gaps(checks)
    details = {"build, native attention": _builder_detail(library, sm)}
    if gaps["backend fused"] is None:
        details["backend fused"] = f"on {binding.instruction_sets()[0]}"
    capabilities = [
        Capability(name, False, **asdict(gap))
        if gap
        else Capability(name, True, detail=details.get(name))
        for name, gap in gaps.items()
    ]
    system = {
        "txl-export": VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    cuda = ".".join(map(str, gpu.cuda_version)) if gpu else None
    described = {"name": gpu.name, "sm": gpu.sm, "driver_cuda": cuda} if gpu else None
    return Diagnosis(system, described, packages, capabilities)


def _first_gaps(checks: dict[str, list[Check]]) -> dict[str, Gap | None]:
    """A capability's first gap is the one to mend. A check that several share runs once."""
    outcome = functools.cache(lambda check: check() if callable(check) else check)
    return {name: next(filter(None, map(outcome, steps)), None) for name, steps in checks.items()}


def _builder_detail(library: str, sm: int | None) -> str:
    chips = sm or ", ".join(map(str, libraries.RTX_CHIPS))
    precisions = f", in {', '.join(libraries.precisions_of(library, sm))}" if sm else ""
    return f"{TITLES[library]} for SM {chips}{precisions}"


def _cuda_provider_remedy(cuda_12: bool) -> str:
    if libraries.is_jetson():
        return "PyPI has no onnxruntime-gpu for Jetson, so build an engine"
    return f"pip install 'onnxruntime-gpu[cuda,cudnn]{'<1.27' * cuda_12}'"


def _torch_remedy(cuda_12: bool) -> str:
    if libraries.is_jetson():
        return "install NVIDIA's PyTorch for this JetPack"
    if cuda_12:
        return "install PyTorch's build for CUDA 12"
    return f"{_REINSTALL} torch"


def _find_gpu() -> tuple[Gpu | None, Gap | None, Gap | None]:
    """Returns the GPU, what keeps us from it, and what keeps every other library from it too."""
    try:
        return require_gpu(), None, None
    except UnavailableError as error:
        if not shutil.which("nvidia-smi") and not libraries.is_jetson():
            gap = Gap("no NVIDIA driver was found", "use a machine with an NVIDIA GPU")
        elif isinstance(error, PackageError):
            return None, Gap(error.problem, error.command), None
        else:
            gap = Gap("the driver found no usable GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES")
        return None, gap, gap


def _version(package: str) -> str | None:
    for name in (package, f"{package}-cu12", f"{package}-cu13"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def _modules(remedy: str, *modules: str) -> Gap | None:
    absent = [module for module in modules if not installed(module)]
    return Gap(f"{absent[0]} is not installed", remedy) if absent else None


def _provider(prefix: str, remedy: str) -> Check:
    return probe(remedy, open_provider, f"{prefix}ExecutionProvider")


def probe(
    remedy: str, trial: Callable[..., str | None], *arguments: Any
) -> Callable[[], Gap | None]:
    """Runs `trial`, which returns any problem, in a child, because a broken library can abort or hang."""

    def check() -> Gap | None:
        try:
            problem = run_in_child(trial, *arguments, seconds=_SECONDS)
        except PackageError as error:
            problem = error.problem
        except ChildDied as died:
            problem = f"it {died}"
        except (TxlError, OSError) as error:
            problem = str(error)
        return Gap(problem[:300], remedy) if problem else None

    return check


def fused_library() -> str | None:
    try:
        binding.library()
    except UnavailableError as error:
        if binding.library_path().exists():
            return f"its library can't be loaded ({error.__cause__})"
        return "its library wasn't built"
    return None


def open_provider(provider: str) -> str | None:
    """ONNX Runtime lists providers whose libraries are absent, so only a session tells."""
    onnxruntime = load_onnxruntime(gpu=provider != "CPUExecutionProvider")
    session = onnxruntime.InferenceSession(_RELU, providers=[provider], enable_fallback=False)
    return None if session.get_providers()[0] == provider else "its libraries didn't load"


def torch_sees_gpu() -> str | None:
    torch = require("torch", "this backend")
    if not torch.cuda.is_available():
        return "this PyTorch has no working CUDA"
    torch.ones(1, device="cuda").sum().item()  # a build without this chip's kernels fails only here
    return None


def try_builder(library: str, on_gpu: bool) -> str | None:
    """Returns why the library can't build a one-layer engine and, with a GPU, load it."""
    trt = libraries.load_library(library)
    log, (builder, network) = libraries.message_log(trt), libraries.new_network(trt)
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
