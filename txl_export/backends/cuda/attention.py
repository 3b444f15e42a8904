"""The attention operator on a GPU: its two kernels, the choice between them, and its packed form.

tensorrt/cpp/ reads the same bytes and makes the same launches. With `compiler`'s words, strings and
lists, a program is MAGIC; the list of inputs, each a name and ONNX's number for its type; the list
of outputs, each a name and the index of the input that it is like; words for `mem_len`,
`workspace_bytes`, MAX_SPLITS and MAX_PROGRAMS; and the list of kernels, "wide" and then "narrow".
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from txl_export.backends.cuda import device as cuda
from txl_export.backends.cuda.compiler import (
    AMPERE,
    Kernel,
    KernelSpec,
    Tile,
    Unpacker,
    compile_kernel,
    pack,
    pack_kernels,
    why_no_kernels,
)
from txl_export.bundle import Contract
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import AttentionSpec
from txl_export.errors import InputError

MAGIC = "txl attention 3"
MAX_SPLITS = 8
MAX_PROGRAMS = 512  # in a launch with splits; the workspace starts with a counter for each
_NARROW_ROWS = 16
# Each of the kernel's sizes, as an axis of an input.
_SIZES = {
    "length": ("query", 1),
    "n_keys": ("key", 1),
    "n_positions": ("positions", 1),
    "n_slots": ("key_ring", 0),
}


@dataclass(frozen=True)
class Program:
    """All that running the operator takes.

    The wide kernel has the best arithmetic intensity. The narrow one makes more programs from few
    queries, and can split their keys as well.
    """

    inputs: Mapping[str, int]
    outputs: Mapping[str, str]
    mem_len: int
    workspace_bytes: int
    wide: Kernel
    narrow: Kernel

    @classmethod
    def compile(cls, spec: AttentionSpec, sm: int) -> Program:
        wide, narrow = (compile_kernel(each, sm) for each in kernel_specs(spec))
        inputs = {name: DTYPES[dtype].onnx for name, dtype in spec.inputs.items()}
        return cls(inputs, spec.outputs, spec.mem_len, workspace_bytes(spec), wide, narrow)

    def pack(self) -> bytes:
        names = list(self.inputs)
        inputs = (item for pair in self.inputs.items() for item in pair)
        outputs = (
            item for name, like in self.outputs.items() for item in (name, names.index(like))
        )
        sizes = self.mem_len, self.workspace_bytes, MAX_SPLITS, MAX_PROGRAMS
        header = pack(MAGIC, len(names), *inputs, len(self.outputs), *outputs, *sizes)
        return header + pack_kernels({"wide": self.wide, "narrow": self.narrow})

    @classmethod
    def unpack(cls, packed: bytes) -> Program:
        if not packed.startswith(pack(MAGIC)):
            raise InputError("the engine's kernels are in another format; build it again")
        reader = Unpacker(packed.removeprefix(pack(MAGIC)))
        inputs = {reader.text(): reader.word() for _ in range(reader.word())}
        outputs = {reader.text(): list(inputs)[reader.word()] for _ in range(reader.word())}
        mem_len, n_bytes, _, _ = (reader.word() for _ in range(4))
        return cls(inputs, outputs, mem_len, n_bytes, **reader.kernels())

    def enqueue(
        self,
        addresses: Mapping[str, int],
        shapes: Mapping[str, Sequence[int]],
        workspace: int,
        stream: int,
    ) -> None:
        """Queues the operator in the current context. After the first call, it can be captured."""
        batch, length, heads, _ = shapes["query"]
        if not batch or not length:
            return
        for output, source in self.outputs.items():
            # The kernel writes only the new tokens, so a ring that isn't shared needs the rest.
            if source != "query" and addresses[output] != addresses[source]:
                itemsize = next(
                    t.itemsize for t in DTYPES.values() if t.onnx == self.inputs[source]
                )
                n_bytes = math.prod(shapes[source]) * itemsize
                cuda.call(
                    "cuMemcpyDtoDAsync", addresses[output], addresses[source], n_bytes, stream
                )
        sizes = {k: shapes[name][axis] for k, (name, axis) in _SIZES.items() if name in shapes}
        multiprocessors = cuda.attribute("MULTIPROCESSOR_COUNT", cuda.call("cuCtxGetDevice"))
        is_wide = takes_wide(self.wide.rows, batch * heads, length, multiprocessors)
        kernel, n_keys = self.wide if is_wide else self.narrow, self.mem_len + sizes["n_keys"]
        splits = 1 if is_wide else splits_of(kernel, batch * heads, length, n_keys, multiprocessors)
        if splits > 1:  # other layers use the workspace too
            cuda.call("cuMemsetD8Async", workspace, 0, 4 * MAX_PROGRAMS, stream)
        arguments = {"n_slots": 0, **addresses, **sizes, "workspace": workspace, "splits": splits}
        cuda.launch(kernel, (-(-length // kernel.rows) * splits, heads, batch), stream, arguments)


def why_no_attention(d_head: int, sm: int | None) -> str | None:
    """Returns why this machine can't make the kernel for these heads and a chip, if it can't."""
    largest = 256 if (sm or AMPERE) >= AMPERE else 64  # more would spill registers
    if d_head > largest:
        return f"our attention kernel takes heads up to {largest} wide on this chip, not {d_head}"
    return why_no_kernels(sm)


# These two depend on shapes alone, never on a tensor's values, so that a CUDA graph can replay them.
def takes_wide(rows: int, sequences: int, length: int, multiprocessors: int) -> bool:
    return length > _NARROW_ROWS and -(-length // rows) * sequences >= multiprocessors


def splits_of(
    narrow: Kernel, sequences: int, length: int, n_keys: int, multiprocessors: int
) -> int:
    tiles, key_tiles = -(-length // narrow.rows) * sequences, -(-n_keys // narrow.columns)
    room = min(2 * multiprocessors, MAX_PROGRAMS) // tiles
    tiles_per_split = -(-key_tiles // max(1, min(room, MAX_SPLITS)))
    return -(-key_tiles // tiles_per_split)


def workspace_bytes(spec: AttentionSpec) -> int:
    return 4 * MAX_PROGRAMS * (1 + _NARROW_ROWS * (_padded_head(spec) + 4))


def kernel_specs(spec: AttentionSpec, **changes: Any) -> tuple[KernelSpec, KernelSpec]:
    """Returns the wide kernel and the narrow one, for contiguous operands unless `changes` differ."""
    d_head, token = spec.d_head, spec.heads * spec.d_head
    ring_head = spec.capacity * d_head
    arguments = {
        **spec.inputs,
        **dict.fromkeys(spec.outputs, spec.dtype),
        "HEADS": spec.heads,
        "GROUP": spec.heads // spec.key_heads,
        "D_HEAD": d_head,
        "WINDOW": spec.window,
        "TWO_WAY": spec.two_way,
        "AHEAD": spec.ahead,
        "SEES_ITSELF": spec.sees_itself,
        "RING": spec.capacity - 1,
        "MEM_LEN": spec.mem_len,
        "ZERO_START": spec.zero_start,
        "QUERY_PITCH": token,
        "KEY_PITCH": spec.key_heads * d_head,
        "OUT_PITCH": token,
        "RING_STRIDES": (spec.key_heads * ring_head, ring_head, d_head),
        "MAX_SPLITS": MAX_SPLITS,
        "MAX_PROGRAMS": MAX_PROGRAMS,
        **changes,
    }
    depth, itemsize = _padded_head(spec), DTYPES[spec.dtype].itemsize
    in_vectors = d_head * itemsize % 16 == 0  # or else each element needs an address of its own
    unaligned = () if in_vectors else ("key", "value", "value_ring")
    wide, narrow = [(32, 32, 8, 1)], [(16, 32, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)]
    if itemsize == 4 or depth > 128:
        wide = []
    elif in_vectors:
        wide = [(64 if depth <= 64 else 32, 32, 4, 2), *wide]
        narrow = [(16, 64 if depth <= 64 else 32, 4, 2), *narrow]

    def of(sizes: list[tuple[int, int, int, int]], **more: str) -> KernelSpec:
        tiles = [Tile(rows, keys, depth, warps, stages) for rows, keys, warps, stages in sizes]
        return KernelSpec.of("attention.relative_attention", tiles, unaligned, **arguments, **more)

    splitting = of(narrow, workspace="float32")
    return of(wide + narrow) if wide else splitting, splitting


def remember_spec(contract: Contract, states: str, *, slots: bool, capacity: int) -> KernelSpec:
    """Returns the kernel that writes states of a type into rings that attention only reads."""
    *heads, _, d_head = contract.memory_shape(capacity)
    return KernelSpec.of(
        "attention.remember",
        [Tile(1, 1, 512)],
        ["pitch"],
        states=states,
        rings=contract.memory_dtype,
        **dict.fromkeys(["lengths", "seen", *["slots"] * slots], "int64"),
        HEADS=math.prod(heads),
        D_HEAD=d_head,
        CAPACITY=capacity,
    )


def _padded_head(spec: AttentionSpec) -> int:
    """Tiles are powers of two, and a tensor-core product is at least 16 deep."""
    return max(16, 1 << (spec.d_head - 1).bit_length())
