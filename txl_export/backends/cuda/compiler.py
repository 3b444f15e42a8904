"""Compiles kernels for a chip that need not be in this machine, and packs them for an engine.

Triton writes Ampere's PTX, which every later chip can run, and CUDA 12's `ptxas` assembles it for
the target. Left to itself, Triton would give Hopper and later chips code that no other chip runs
and that no CUDA 12 driver loads. Our tiles are too small to gain much from their instructions.

In the packed form, a word is a little-endian int64, and a string is a word with its length, then
its bytes. A list is a word with its length, then its items. A kernel is its key and `name`; words
for `rows`, `columns`, `threads` and `shared_bytes`; the list of `parameters`; `cubin` and `ptx`.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import io
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from txl_export.errors import InputError
from txl_export.optional import installed

OLDEST_SM, AMPERE = 75, 80
CHIPS = (75, 80, 86, 87, 89, 90, 100, 120)  # others take the nearest earlier one's code, or the PTX

_PTX_VERSION = 80  # CUDA 12.0's
_WARP = 32
_TRITON_TYPES = {"float": "fp", "bfloat": "bf", "int": "i", "uint": "u"}
_INDICES = ("tokens", "targets", "lengths", "seen", "slots", "rows", "parts")
_PADDED = ("pitch", "out_pitch", "depth")


@dataclass(frozen=True)
class Tile:
    """One program's share of the work."""

    rows: int = 1
    columns: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class KernelSpec:
    """A kernel and all that is fixed when it is compiled. Its `repr` is its key in an engine."""

    function: str  # its module in `kernels`, and its name
    tiles: tuple[Tile, ...]  # the first that fits the chip's registers and shared memory is taken
    # Each constant, and each pointer that isn't to float32 or among _INDICES: its type, or None.
    arguments: tuple[tuple[str, Any], ...]
    unaligned: tuple[str, ...]  # other pointers, pitches and depths are multiples of 16

    @classmethod
    def of(cls, function: str, *tiles: Tile, **arguments: Any) -> KernelSpec:
        unaligned = tuple(arguments.pop("unaligned", ()))
        return cls(function, tiles or (Tile(),), tuple(sorted(arguments.items())), unaligned)


@dataclass(frozen=True)
class Kernel:
    name: str
    rows: int  # of its tile
    columns: int
    threads: int
    shared_bytes: int
    parameters: tuple[str, ...]  # Triton adds some of its own, which have no name and get 0
    cubin: bytes
    ptx: str  # for the driver to compile, on a chip that the cubin doesn't fit


def why_no_kernels(sm: int | None) -> str | None:
    """Returns why this machine can't compile our kernels for a chip, if it can't."""
    if sm is not None and sm < OLDEST_SM:
        return f"our kernels need SM {OLDEST_SM} (Turing) or later, not SM {sm}"
    return None if installed("triton") else "compiling our kernels needs Triton"


@functools.cache
def compile_kernel(spec: KernelSpec, sm: int) -> Kernel:
    chip = max(known for known in CHIPS if known <= sm)
    shared_limit = 1024 * (99 if chip >= AMPERE else 64)
    # Triton gives Turing no tensor-core instructions, without which only small tiles fit.
    for tile in spec.tiles if chip >= AMPERE else spec.tiles[-1:]:
        ptx, metadata, parameters = _to_ptx(spec, tile, min(chip, AMPERE))
        cubin, report = assemble(ptx, chip)
        if metadata.shared <= shared_limit and not spilled_bytes(report):
            break
    threads = tile.warps * _WARP
    return Kernel(
        metadata.name, tile.rows, tile.columns, threads, metadata.shared, parameters, cubin, ptx
    )


def assemble(ptx: str, chip: int) -> tuple[bytes, str]:
    """Returns the cubin, and `ptxas`'s report. Both are kept in Triton's cache."""
    import triton

    ptxas = triton.knobs.nvidia.ptxas
    key = hashlib.sha256(f"{ptxas.version} {chip} {ptx}".encode()).hexdigest()
    cache = triton.runtime.cache.get_cache_manager(key)
    if not cache.get_file("report"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx)
            command = [ptxas.path, "-v", f"--gpu-name=sm_{chip}", "kernel.ptx", "-o", "cubin"]
            ended = subprocess.run(command, cwd=folder, capture_output=True, check=True)
            cache.put(Path(folder, "cubin").read_bytes(), "cubin")
            cache.put(ended.stderr, "report")
    return Path(cache.get_file("cubin")).read_bytes(), Path(cache.get_file("report")).read_text()


def spilled_bytes(report: str) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report)))


@functools.cache
def _to_ptx(spec: KernelSpec, tile: Tile, chip: int) -> tuple[str, Any, tuple[str, ...]]:
    import triton
    import triton.language as tl

    module, name = spec.function.split(".")
    function = getattr(importlib.import_module(f"{__package__}.kernels.{module}"), name)
    given, signature, constants, aligned = dict[str, Any](spec.arguments, TILE=tile), {}, {}, {}
    for index, name in enumerate(function.arg_names):
        is_number = function.fn.__annotations__.get(name) == tl.int32
        value = given.get(name, "int64" if name in _INDICES else "float32")
        if name.isupper() or value is None:
            signature[name] = "constexpr"
            if is_dataclass(value):  # Triton 3.6 doesn't take its fields for constants by itself
                value = SimpleNamespace(**{k: tl.constexpr(v) for k, v in vars(value).items()})
            constants[name] = getattr(tl, value) if name == "FLOAT" else value
            continue
        kind = value.rstrip("0123456789")
        signature[name] = "i32" if is_number else f"*{_TRITON_TYPES[kind]}{value[len(kind) :]}"
        if (name in _PADDED or not is_number) and name not in spec.unaligned:
            aligned[index,] = [["tt.divisibility", 16]]  # so that it copies whole vectors
    options = {
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
        "ptx_version": _PTX_VERSION,
        "ptx_options": "--opt-level 0",  # for Triton's own cubin, which nothing uses
    }
    with triton.knobs.compilation.scope():
        # Line tables would put the building machine's folder names into every engine.
        triton.knobs.compilation.disable_line_info = True
        source = triton.compiler.ASTSource(function, signature, constants, aligned)
        target = triton.backends.compiler.GPUTarget("cuda", chip, _WARP)
        compiled = triton.compile(source, target, options)
    assert not compiled.metadata.global_scratch_size, "the launchers provide no scratch memory"
    ptx = re.sub(r"[ \t]*//.*|^[ \t]+", "", compiled.asm["ptx"], flags=re.MULTILINE)
    parameters = [name for name in signature if name not in constants]
    hidden = len(re.findall(r"^\.param ", ptx, re.MULTILINE)) - len(parameters)
    return ptx, compiled.metadata, (*parameters, *[""] * hidden)


def pack(*items: int | str | bytes) -> bytes:
    """Returns words and strings, end to end."""
    parts = []
    for item in items:
        if isinstance(item, int):
            parts.append(item.to_bytes(8, "little", signed=True))
        else:
            raw = item.encode() if isinstance(item, str) else item
            parts += [pack(len(raw)), raw]
    return b"".join(parts)


def pack_kernels(kernels: Mapping[str, Kernel]) -> bytes:
    packed = [pack(len(kernels))]
    for key, k in kernels.items():
        sizes = k.rows, k.columns, k.threads, k.shared_bytes, len(k.parameters)
        packed.append(pack(key, k.name, *sizes, *k.parameters, k.cubin, k.ptx))
    return b"".join(packed)


class Unpacker(io.BytesIO):
    def word(self) -> int:
        return int.from_bytes(self._exactly(8), "little", signed=True)

    def text(self) -> str:
        return self._exactly(self.word()).decode()

    def kernels(self) -> dict[str, Kernel]:
        kernels = {}
        for _ in range(self.word()):
            key, name = self.text(), self.text()
            rows, columns, threads, shared_bytes, count = (self.word() for _ in range(5))
            parameters = tuple(self.text() for _ in range(count))
            cubin, ptx = self._exactly(self.word()), self.text()
            kernels[key] = Kernel(
                name, rows, columns, threads, shared_bytes, parameters, cubin, ptx
            )
        return kernels

    def _exactly(self, n_bytes: int) -> bytes:
        if len(raw := self.read(min(n_bytes, 2**31))) != n_bytes:
            raise InputError("the engine's kernels are cut short; build it again")
        return raw
