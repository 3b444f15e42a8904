"""Which builder makes an engine for which chip, and which kinds of attention are worth building."""

from __future__ import annotations

from dataclasses import dataclass

from txl_export.bundle import Contract
from txl_export.errors import InputError, UnavailableError
from txl_export.optional import installed
from txl_export.plugin.cuda import find_gpu
from txl_export.plugin.geometry import OLDEST_SM, obstacle
from txl_export.plugin.library import PACKAGES, RTX, TENSORRT, TITLES, installed_libraries

ATTENTIONS = ("auto", "plugin", "native")
LIBRARIES = {"tensorrt": TENSORRT, "rtx": RTX}


@dataclass(frozen=True)
class Target:
    library: str
    sm: int | None  # None: TensorRT-RTX's engine for any GPU from Ampere on
    gpu: str | None  # this machine's GPU, if the engine is for it


def builder_installed() -> bool:
    """Whether `build_engine` has a builder that works on this machine."""
    try:
        choose_target(None, None)
    except UnavailableError:
        return False
    return True


def choose_target(library: str | None, sm: int | None) -> Target:
    if library is not None and library not in LIBRARIES:
        raise InputError(f"library is {library!r}; give one of {', '.join(LIBRARIES)}")
    gpu, present = find_gpu(), installed_libraries()
    local = gpu if gpu is not None and sm in (None, gpu.sm) else None
    if library is not None:
        name = LIBRARIES[library]
    else:
        name = TENSORRT if local and (TENSORRT in present or RTX not in present) else RTX
    if name == TENSORRT and local is None:
        here = f"this one is SM {gpu.sm}" if gpu else "none is usable here (see: txl-export doctor)"
        raise UnavailableError(
            f"TensorRT builds only for the GPU that it runs on, and {here}; "
            "build on the target, or give --library rtx"
        )
    if name not in present or not installed("polygraphy"):
        needs = "building an engine" if local else "building an engine without its GPU"
        raise UnavailableError(
            f"{needs} needs {TITLES[name]} and Polygraphy; "
            f"run: pip install {PACKAGES[name]} polygraphy triton cuda-bindings"
        )
    return Target(name, local.sm if local else sm, local.name if local else None)


def choose_attentions(
    attention: str, contract: Contract, target: Target, aot: bool
) -> tuple[list[str], list[str]]:
    """The kinds to build, and notes that tell the user what was left out."""
    if attention not in ATTENTIONS:
        raise InputError(f"attention is {attention!r}; give one of {', '.join(ATTENTIONS)}")
    if contract.precision == "bf16" and target.sm is not None and target.sm < OLDEST_SM:
        raise InputError(f"SM {target.sm} has no bf16 arithmetic; export with --precision fp16")
    if attention == "native":
        return ["native"], []
    reason, remedy = obstacle(contract, target.sm), "give --attention native"
    failure: type[InputError | UnavailableError] = InputError
    if reason is None and not installed("triton"):
        reason, remedy = "compiling the plugin needs Triton", "run: pip install triton"
        failure = UnavailableError
    elif reason is None and aot and target.library == RTX:
        reason, remedy = "TensorRT-RTX has no ahead-of-time plugins", "use TensorRT, or drop --aot"
        failure = UnavailableError
    if attention == "plugin":
        if reason:
            raise failure(f"{reason}; {remedy}")
        return ["plugin"], []
    if reason is None and target.gpu is None:
        reason = "choosing the plugin takes a timing on the target GPU"
    return (
        (["native"], [f"Attention is native: {reason}."]) if reason else (["native", "plugin"], [])
    )
