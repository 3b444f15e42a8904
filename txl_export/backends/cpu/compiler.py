"""Compiles the library: python -m txl_export.backends.cpu.compiler [OUTPUT] [TARGET]

The wheel's build runs this file by its path, so it imports nothing of the package.
"""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIBRARY = Path(__file__).with_name("libtxl.so")
HEADER = LIBRARY.with_name("txl.h")
SOURCES = LIBRARY.with_name("kernels")
ZIG = (sys.executable, "-m", "ziglang")
OLDEST_GLIBC, OLDEST_MACOS = "2.17", 13

_LANGUAGE = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti")
_FLAGS = (*_LANGUAGE, "-fno-math-errno", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-psabi")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_INSTRUCTION_SETS: dict[str, dict[str, Sequence[str]]] = {
    "x86_64": {
        "amx": (*_AVX512, "-mavx512vnni", "-mavx512bf16", "-DTXL_AMX"),
        "avx512_bf16": (*_AVX512, "-mavx512vnni", "-mavx512bf16"),
        "avx512_vnni": (*_AVX512, "-mavx512vnni"),
        "avx512": _AVX512,
        "avx2_vnni": (*_AVX2, "-mavxvnni"),
        "avx2": _AVX2,
    },
    "aarch64": {"neon_dot": ("-mcpu=generic+v8_2a+dotprod",), "neon": ()},
}


class CompileError(Exception):
    pass


def host_target() -> str:
    """Never the building CPU's own features, since a wheel travels."""
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(m := platform.machine().lower(), m)
    if sys.platform == "darwin":
        return f"{machine}-macos.{OLDEST_MACOS}.0"
    if sys.platform != "linux":
        raise CompileError(f"it needs POSIX threads and mmap, which {sys.platform} lacks")
    return f"{machine}-linux-" + (
        f"gnu.{OLDEST_GLIBC}" if platform.libc_ver()[0] == "glibc" else "musl"
    )


def compile_library(
    output: Path = LIBRARY,
    target: str | None = None,
    *,
    compiler: str | None = None,
    flags: Sequence[str] = ("-O2", "-g0", "-DNDEBUG"),
) -> Path:
    """With Zig's Clang, for any `target`; or with another `compiler`, for this machine."""
    target = target or host_target()
    compile_with, link_with = (
        [compiler] if compiler else [*ZIG, driver, "-target", target] for driver in ("c++", "cc")
    )
    sets = {**_INSTRUCTION_SETS.get(target.split("-")[0], {}), "portable": ("-DTXL_PORTABLE",)}
    kernels = SOURCES / "kernels.cpp"
    units = {name: [str(kernels), f"-DTXL_ISA={name}", *own] for name, own in sets.items()}
    units |= {path.stem: [str(path)] for path in sorted(SOURCES.glob("*.cpp")) if path != kernels}
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        objects = {name: str(Path(folder, f"{name}.o")) for name in units}
        commands = [
            [*compile_with, *_FLAGS, *flags, "-c", *units[n], "-o", objects[n]] for n in units
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, commands))
        draft = Path(folder, output.name)
        naming = [] if "macos" in target else [f"-Wl,-soname,{LIBRARY.name}"]
        inputs = [*objects.values(), "-lm", "-pthread"]
        _run([*link_with, "-shared", *flags, *naming, *inputs, "-o", str(draft)])
        return draft.replace(output)


def _run(command: list[str]) -> None:
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"{command[0]} can't be run: {error.strerror}") from error
    if ended.returncode:
        raise CompileError(ended.stderr.strip())


if __name__ == "__main__":
    try:
        place = Path(sys.argv[1]).absolute() if sys.argv[1:] else LIBRARY
        print(compile_library(place, *sys.argv[2:3]))
    except CompileError as failure:
        sys.exit(str(failure))
