"""The hardware and the versions behind a measurement."""

import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from txl_export.machine.cores import default_threads
from txl_export.version import VERSION

_VECTOR_UNITS = ("avx2", "avx512f", "avx512_vnni", "amx_int8")
_PACKAGES = (
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "torch",
    "tensorrt",
    "tensorrt-rtx",
    "triton",
)


def describe_machine() -> dict[str, Any]:
    versions = {"txl-export": VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cpu = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    if (flags := _field("/proc/cpuinfo", "flags")) is not None:
        cpu += f" ({', '.join(f for f in _VECTOR_UNITS if f in flags.split()) or 'no AVX2'})"
    return {
        "cpu": cpu,
        "cores": default_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def peak_memory_bytes() -> int | None:
    """The most host memory that this process has held."""
    # On Linux, getrusage would count the parent's peak too.
    if (peak := _field("/proc/self/status", "VmHWM")) is not None:
        return int(peak.split()[0]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def reset_peak_memory() -> None:
    """Starts the peak again from what the process holds now. Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _field(path: str, name: str) -> str | None:
    found = Path(path).exists() and re.search(
        rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE
    )
    return found[1] if found else None
