"""The hardware and the versions behind a measurement."""

import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from txl_export.machine.cores import default_threads
from txl_export.version import VERSION

_VECTOR_UNITS = ("avx2", "avx512f", "avx512_vnni", "amx_int8")
_PACKAGES = "numpy onnxruntime onnxruntime-gpu torch tensorrt tensorrt-rtx triton"


def describe_machine() -> dict[str, Any]:
    from importlib import metadata  # which is slow to import

    versions = {"txl-export": VERSION, "python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cpu = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    if flags := _field("/proc/cpuinfo", "flags").split():
        cpu += f" ({', '.join(unit for unit in _VECTOR_UNITS if unit in flags) or 'no AVX2'})"
    system = f"{platform.system()} {platform.machine()}"
    return {"cpu": cpu, "cores": default_threads(), "system": system, "versions": versions}


def peak_memory_bytes(*, reset: bool = False) -> int | None:
    """Returns the most host memory that this process has held. Only Linux can `reset` it first."""
    if reset:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    if peak := _field("/proc/self/status", "VmHWM"):  # getrusage would count the parent's peak too
        return int(peak.split()[0]) * 1024
    if sys.platform != "darwin":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _field(path: str, name: str) -> str:
    text = Path(path).read_text() if Path(path).exists() else ""
    return found[1] if (found := re.search(rf"(?m)^{name}\s*:\s*(.*)$", text)) else ""
