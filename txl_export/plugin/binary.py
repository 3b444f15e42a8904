"""Compiled kernels as an engine carries them, so that running it needs no Triton."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Kernel:
    name: str
    sm: int
    cubin: bytes
    ptx: str  # for the driver to compile, on a chip that the cubin doesn't fit
    threads: int
    shared_bytes: int
    parameters: tuple[tuple[str, str], ...]  # each one's name, and "pointer" or "int32"


def pack(kernels: Mapping[str, Kernel]) -> bytes:
    records = {
        variant: asdict(kernel) | {"cubin": base64.b64encode(kernel.cubin).decode()}
        for variant, kernel in kernels.items()
    }
    return zlib.compress(json.dumps(records).encode())


def unpack(packed: bytes) -> dict[str, Kernel]:
    kernels = {}
    for variant, record in json.loads(zlib.decompress(packed)).items():
        record["cubin"] = base64.b64decode(record["cubin"])
        record["parameters"] = tuple(map(tuple, record["parameters"]))
        kernels[variant] = Kernel(**record)
    return kernels
