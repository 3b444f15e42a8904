"""Compiled kernels as an engine carries them, so that running it needs no Triton, nor any Python.

A word is a little-endian int64. A string is a word with its length, then its bytes, then NULs up
to the next multiple of 8, at least one.

    program:  the 8 bytes of MAGIC, a word each for `element_type` and `slot_bytes`, a word for
              each field of `Schedule` in order, then kernels
    kernels:  a word with their number, then for each: strings for its key and `name`; words for
              `sm`, `threads`, `shared_bytes` and the number of parameters; two strings for each
              parameter, its name and its kind; strings for `cubin` and `ptx`
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields

from txl_export.backends.cuda.kernels.schedule import Schedule

MAGIC = b"TXLPROG2"
_WORD = 8


@dataclass(frozen=True)
class Kernel:
    name: str
    sm: int
    cubin: bytes
    ptx: str  # for the driver to compile, on a chip that the cubin doesn't fit
    threads: int
    shared_bytes: int
    parameters: tuple[tuple[str, str], ...]  # each one's name, and "pointer", "int32" or "float32"


@dataclass(frozen=True)
class Program:
    """All that a plugin needs to run the operator."""

    element_type: int  # ONNX's number for it
    slot_bytes: int  # one stream's share of one ring
    schedule: Schedule
    kernels: Mapping[str, Kernel]  # by variant

    def pack(self) -> bytes:
        header = _encode(self.element_type, self.slot_bytes, *astuple(self.schedule))
        return MAGIC + header + pack(self.kernels)

    @classmethod
    def unpack(cls, packed: bytes) -> Program:
        reader = _Reader(packed)
        if reader.read(len(MAGIC)) != MAGIC:
            raise ValueError("these are not the plugin's kernels")
        element_type, slot_bytes = reader.word(), reader.word()
        schedule = Schedule(*(reader.word() for _ in fields(Schedule)))
        return cls(element_type, slot_bytes, schedule, unpack(reader.read()))


def pack(kernels: Mapping[str, Kernel]) -> bytes:
    items: list[int | str | bytes] = [len(kernels)]
    for key, k in kernels.items():
        items += [key, k.name, k.sm, k.threads, k.shared_bytes, len(k.parameters)]
        items += [*(text for parameter in k.parameters for text in parameter), k.cubin, k.ptx]
    return _encode(*items)


def unpack(packed: bytes) -> dict[str, Kernel]:
    reader, kernels = _Reader(packed), {}
    for _ in range(reader.word()):
        key, name = reader.text(), reader.text()
        sm, threads, shared_bytes, count = (reader.word() for _ in range(4))
        parameters = tuple((reader.text(), reader.text()) for _ in range(count))
        cubin, ptx = reader.string(), reader.text()
        kernels[key] = Kernel(name, sm, cubin, ptx, threads, shared_bytes, parameters)
    return kernels


def _encode(*items: int | str | bytes) -> bytes:
    parts = []
    for item in items:
        if isinstance(item, int):
            parts.append(item.to_bytes(_WORD, "little"))
        else:
            raw = item.encode() if isinstance(item, str) else item
            parts += [_encode(len(raw)), raw, bytes(_WORD - len(raw) % _WORD)]
    return b"".join(parts)


class _Reader(io.BytesIO):
    def word(self) -> int:
        return int.from_bytes(self._exactly(_WORD), "little")

    def string(self) -> bytes:
        length = self.word()
        return self._exactly(length + _WORD - length % _WORD)[:length]

    def text(self) -> str:
        return self.string().decode()

    def _exactly(self, n_bytes: int) -> bytes:
        if len(raw := self.read(min(n_bytes, 2**31))) != n_bytes:
            raise ValueError("the compiled kernels are cut short")
        return raw
