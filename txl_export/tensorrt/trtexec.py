"""The `trtexec` command that times one token of one stream on an engine."""

from __future__ import annotations

import shlex

from txl_export.bundle.contract import SEEN
from txl_export.tensorrt.libraries import RTX, release_of
from txl_export.tensorrt.manifest import PLAN, Engine

_FIRST_THAT_ALIASES = (10, 15)
# trtexec would fill these with numbers from -128 to 127, which time another step, or no valid one.
_VALUES = {"one": 1, "many": 2**20}


def why_not_bindable(engine: Engine) -> str | None:
    """Returns why NVIDIA's tools can't bind this engine's memories, if they can't."""
    built = engine.manifest
    old = built.library != RTX and release_of(built.library_version) < _FIRST_THAT_ALIASES
    if not (built.aliased and old):
        return None
    return (
        "before TensorRT 10.15 it can't bind the plugin's memories in place; "
        "build with --no-in-place, or with --attention native"
    )


def why_no_trtexec(engine: Engine) -> str | None:
    if PLAN not in engine.files:
        return "it needs the whole model; build with --parts all"
    if engine.manifest.needs_python:
        return "it can't load a Python plugin; build with --plugin-library"
    return why_not_bindable(engine)


def trtexec_command(engine: Engine) -> str | None:
    """Returns it for a POSIX shell, unless `why_no_trtexec` has a reason."""
    if why_no_trtexec(engine):
        return None
    built, names = engine.manifest, [spec.name for spec in engine.inputs]
    # A model that keeps a memory is timed on one token, and any other at its usual length.
    length = 1 if SEEN in names else built.profiles[-1].opt_length
    # One pattern for all the memories, which have one shape.
    shapes = {
        "mem_*" if s.name.startswith("mem_") else s.name: s.sized(1, length) for s in built.inputs
    }
    words = [
        "tensorrt_rtx" if built.library == RTX else "trtexec",
        f"--loadEngine={engine.whole_file()}",
        *([f"--dynamicPlugins={engine.plugin_library}"] if engine.plugin_library else []),
        "--shapes=" + ",".join(f"{n}:{'x'.join(map(str, shape))}" for n, shape in shapes.items()),
        f"--useProfile={len(built.profiles) - 1}",
        "--noDataTransfers",
        *([] if built.library == RTX else ["--useCudaGraph"]),
    ]
    if length > 1:
        return shlex.join(words)
    counters = (spec.name for spec in built.inputs if spec.dtype == "int64")
    loads = ",".join(f"{name}:$d/{'many' if name == SEEN else 'one'}" for name in counters)
    writes = (f"printf '{_octal(value)}' > \"$d/{name}\"" for name, value in _VALUES.items())
    return " && ".join(["d=$(mktemp -d)", *writes, f'{shlex.join(words)} "--loadInputs={loads}"'])


def _octal(value: int) -> str:
    return "".join(f"\\{byte:o}" for byte in value.to_bytes(8, "little"))
