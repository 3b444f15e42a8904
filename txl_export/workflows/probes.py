"""Trials of libraries, each in a process of its own, because a broken one can abort or hang."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from txl_export.backends.cpu import binding
from txl_export.errors import TxlError, UnavailableError
from txl_export.machine.child import ChildDied, run_in_child
from txl_export.machine.onnx_runtime import load_onnxruntime
from txl_export.optional import PackageError, require

_SECONDS = 120
_RELU = bytes.fromhex(  # a graph with one node
    "08083a350a0e0a0178120179220452656c753a001201675a0f0a0178120a0a08080112"
    "040a020801620f0a0179120a0a08080112040a02080142040a001012"
)


@dataclass(frozen=True)
class Gap:
    problem: str
    remedy: str


Check = Callable[[], Gap | None]


def probe(remedy: str, trial: Callable[..., str | None], *arguments: Any) -> Check:
    """`trial` returns the problem, if there is one."""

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
        built = binding.library_path().exists()
        return (
            f"its library can't be loaded ({error.__cause__})"
            if built
            else "its library wasn't built"
        )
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
