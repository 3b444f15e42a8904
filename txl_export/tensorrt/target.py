"""Which builder makes an engine for which chip, and which kinds of attention are worth building."""

from __future__ import annotations

from dataclasses import dataclass

from txl_export.backends.cuda.device import find_gpu
from txl_export.backends.cuda.weights import is_quantized
from txl_export.bundle import Contract
from txl_export.errors import InputError, UnavailableError
from txl_export.optional import PackageError, installed
from txl_export.tensorrt.libraries import (
    RTX,
    RTX_CHIPS,
    TENSORRT,
    TITLES,
    builder_for,
    install_command,
    installed_libraries,
    precisions_of,
)

ATTENTIONS = ("auto", "plugin", "native")
LIBRARIES = {"tensorrt": TENSORRT, "rtx": RTX}


@dataclass(frozen=True)
class Target:
    library: str
    sm: int | None  # None: TensorRT-RTX's engine for all its chips from Ampere on
    gpu: str | None  # this machine's GPU, if the engine is for it


def builder_installed() -> bool:
    """Returns whether `build_engine` has a builder that works on this machine."""
    try:
        choose_target(None, None)
    except UnavailableError:
        return False
    return True


def choose_target(library: str | None, sm: int | None) -> Target:
    """Returns the builder for chip `sm`, or else for this machine's."""
    if library is not None and library not in LIBRARIES:
        raise InputError(f"library is {library!r}; give one of {', '.join(LIBRARIES)}")
    gpu, present = find_gpu(), installed_libraries()
    sm = sm or (gpu.sm if gpu else None)
    local = gpu if gpu is not None and sm == gpu.sm else None
    name = LIBRARIES[library] if library else builder_for(sm, local is not None, present)
    if name == TENSORRT and local is None:
        here = f"this one is SM {gpu.sm}" if gpu else "none is usable here (see: txl-export doctor)"
        raise UnavailableError(
            f"TensorRT builds only for the GPU that it runs on, and {here}; "
            "build on the target, or give --library rtx"
        )
    if name == RTX and sm is not None and sm not in RTX_CHIPS:
        others = f"one of {', '.join(map(str, RTX_CHIPS))}, or build on that GPU with TensorRT"
        remedy = f"give {'--library tensorrt' if local else others}"
        raise InputError(f"TensorRT-RTX doesn't build for SM {sm}; {remedy}")
    needs = "building an engine" if local else "building an engine without its GPU"
    if name not in present:
        raise PackageError(f"{needs} needs {TITLES[name]}", install_command(name, gpu))
    if not installed("polygraphy"):
        raise PackageError(f"{needs} needs Polygraphy", "pip install polygraphy")
    return Target(name, sm, local.name if local else None)


def check_buildable(contract: Contract, target: Target) -> None:
    """Refuses the models on which TensorRT-RTX 1.7's builder crashes or gives up."""
    config = contract.config
    if target.library == RTX and is_quantized(contract) and contract.memory == "hidden":
        raise InputError(
            f"TensorRT-RTX can't build {contract.precision} with --memory hidden; "
            "export with --memory kv or --precision fp16, or use --backend fused-cuda"
        )
    has_fp32 = "fp32" in precisions_of(target.library, target.sm)
    if (config.input_layers or config.output_layers) and not has_fp32:
        raise InputError(
            f"TensorRT-RTX has no fp32 arithmetic for SM {target.sm}, and this model's first or last "
            "dense layers always stay in fp32; give --library tensorrt, or use --backend fused-cuda"
        )


def choose_attentions(
    attention: str,
    precision: str,
    target: Target,
    why_no_plugin: str | None,
    needs_plugin: str | None = None,
) -> tuple[list[str], list[str]]:
    """Returns the kinds to build, and notes that tell the user what was left out.

    `needs_plugin` names what rules native attention out.
    """
    if attention not in ATTENTIONS:
        raise InputError(f"attention is {attention!r}; give one of {', '.join(ATTENTIONS)}")
    if precision not in precisions_of(target.library, target.sm):
        raise InputError(
            f"{TITLES[target.library]} has no {precision} arithmetic for SM {target.sm}; "
            "export with --precision fp16"
        )
    if needs_plugin:
        if attention == "native":
            raise InputError(f"{needs_plugin} and --attention native exclude each other; drop one")
        attention = "plugin"
    if attention == "native":
        return ["native"], []
    reason = why_no_plugin
    if attention == "plugin":
        if reason and not installed("triton"):
            raise PackageError("compiling the plugin needs Triton", "pip install triton")
        if reason:
            raise InputError(f"{reason}; give --attention native")
        return ["plugin"], []
    if reason is None and target.gpu is None:
        reason = "choosing the plugin takes a timing on the target GPU"
    if reason:
        return ["native"], [f"Attention is native: {reason}."]
    return ["native", "plugin"], []
