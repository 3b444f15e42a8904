"""The attention operator on a GPU: its two kernels, the choice between them, and its packed form.

tensorrt/cpp/ reads the same bytes and makes the same launches. With `compiler`'s words, strings and
lists, a program is MAGIC; the list of inputs, each a name and ONNX's number for its type; the list
of outputs, each a name and the index of the input that it is like; words for `mem_len`,
`workspace_bytes`, KEY_SPLITS and SPLIT_PROGRAMS; and the list of kernels, "wide" and then "narrow".
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from txl_export.backends.cuda import compiler
from txl_export.backends.cuda import device as cuda
from txl_export.backends.cuda.compiler import AMPERE, Kernel, KernelSpec, Tile, pack
from txl_export.backends.cuda.kernels import KEY_SPLITS, SPLIT_PROGRAMS
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import AttentionSpec
from txl_export.errors import InputError

MAGIC = "txl attention 3"
_OPTIONAL = "key_mask token_types score_bias key_ring value_ring lengths seen slots new_key_ring new_value_ring"


@dataclass(frozen=True)
class Strides:
    """How many elements lie between an operand's tokens, and along a ring's axes."""

    query: int
    key: int
    attended: int
    slot: int
    head: int
    position: int

    @classmethod
    def of(cls, spec: AttentionSpec) -> Strides:
        """Returns those of contiguous operands."""
        query, key = spec.heads * spec.d_head, spec.key_heads * spec.d_head
        return cls(query, key, query, key * spec.capacity, spec.capacity * spec.d_head, spec.d_head)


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
    def compile(cls, spec: AttentionSpec, sm: int, **changes: Any) -> Program:
        kernels = [compiler.compile_kernel(each, sm) for each in kernel_specs(spec, **changes)]
        inputs = {name: DTYPES[dtype].onnx for name, dtype in spec.inputs.items()}
        n_bytes = 4 * SPLIT_PROGRAMS * (1 + kernels[1].rows * (_padded_head(spec) + 4))
        return cls(inputs, spec.outputs, spec.mem_len, n_bytes, *kernels)

    def pack(self) -> bytes:
        names = list(self.inputs)
        inputs = (item for pair in self.inputs.items() for item in pair)
        outputs = (x for name, like in self.outputs.items() for x in (name, names.index(like)))
        sizes = self.mem_len, self.workspace_bytes, KEY_SPLITS, SPLIT_PROGRAMS
        header = pack(MAGIC, len(names), *inputs, len(self.outputs), *outputs, *sizes)
        return header + compiler.pack_kernels({"wide": self.wide, "narrow": self.narrow})

    @classmethod
    def unpack(cls, packed: bytes) -> Program:
        if not packed.startswith(pack(MAGIC)):
            raise InputError("the engine's kernels are in another format; build it again")
        reader = compiler.Unpacker(packed.removeprefix(pack(MAGIC)))
        inputs = {reader.text(): reader.word() for _ in range(reader.word())}
        outputs = {reader.text(): list(inputs)[reader.word()] for _ in range(reader.word())}
        mem_len, n_bytes, _, _ = (reader.word() for _ in range(4))
        return cls(inputs, outputs, mem_len, n_bytes, **reader.kernels())

    def enqueue(
        self,
        addresses: Mapping[str, SupportsIndex],
        shapes: Mapping[str, Sequence[int]],
        workspace: int,
        stream: int,
        is_clear: bool = False,
    ) -> None:
        """Queues the operator in the current context. After the first call, it can be captured.

        The kernel leaves its workspace's counters at zero, so one that nobody else uses `is_clear`.
        """
        (batch, length, heads, _), n_keys = shapes["query"], shapes["key"][1]
        if not batch or not length:
            return
        for output, ring in list(self.outputs.items())[1:]:
            # The kernel writes only the new tokens, so a ring that isn't shared needs the rest.
            if addresses[output] != addresses[ring]:
                itemsize = 4 if self.inputs[ring] == DTYPES["float32"].onnx else 2
                n_bytes = itemsize * math.prod(shapes[ring])
                cuda.call("cuMemcpyDtoDAsync", addresses[output], addresses[ring], n_bytes, stream)
        multiprocessors = cuda.attribute("MULTIPROCESSOR_COUNT", cuda.call("cuCtxGetDevice"))
        kernel, splits = self.plan(batch * heads, length, n_keys, multiprocessors)
        if splits > 1 and not is_clear:
            cuda.call("cuMemsetD8Async", workspace, 0, 4 * SPLIT_PROGRAMS, stream)
        sizes = {"length": length, "n_keys": n_keys, "n_positions": shapes["positions"][1]}
        sizes |= {"n_slots": shapes.get("key_ring", [0])[0], "splits": splits}
        grid = -(-length // kernel.rows) * splits, heads, batch
        cuda.launch(kernel, grid, stream, {**addresses, **sizes, "workspace": workspace})

    def plan(
        self, heads: int, length: int, n_keys: int, multiprocessors: int
    ) -> tuple[Kernel, int]:
        """Returns the kernel and its splits for all rows' heads, from shapes alone, for CUDA graphs."""
        if length > self.narrow.rows and -(-length // self.wide.rows) * heads >= multiprocessors:
            return self.wide, 1
        key_tiles = -(-(self.mem_len + n_keys) // self.narrow.columns)
        room = min(2 * multiprocessors, SPLIT_PROGRAMS) // (-(-length // self.narrow.rows) * heads)
        tiles_per_split = -(-key_tiles // max(1, min(room, KEY_SPLITS)))
        return self.narrow, -(-key_tiles // tiles_per_split)


def why_no_attention(d_head: int, sm: int | None) -> str | None:
    """Returns why this machine can't make the kernel for these heads and a chip, if it can't."""
    largest = 256 if (sm or AMPERE) >= AMPERE else 64  # more would spill registers
    if d_head > largest:
        return f"our attention kernel takes heads up to {largest} wide on this chip, not {d_head}"
    return compiler.why_no_kernels(sm)


def kernel_specs(spec: AttentionSpec, **changes: Any) -> list[KernelSpec]:
    """Returns the wide kernel and the narrow one, with `changes` to their arguments."""
    depth, itemsize = _padded_head(spec), DTYPES[spec.dtype].itemsize
    in_vectors = spec.d_head * itemsize % 16 == 0  # or else each element needs its own address
    fixed = dict.fromkeys(_OPTIONAL.split()) | spec.inputs | dict.fromkeys(spec.outputs, spec.dtype)
    fixed |= {"unaligned": () if in_vectors else ("key", "value", "value_ring")}
    fixed |= {"SPEC": spec, "STRIDES": Strides.of(spec), **changes}
    narrow = [Tile(16, 32, depth), Tile(16, 16, depth), Tile(16, 16, depth, warps=8)]
    function, wide = "attention.relative_attention", [Tile(32, 32, depth, warps=8)]
    if itemsize == 4 or depth > 128:  # only small tiles fit
        return [KernelSpec.of(function, *narrow, **fixed)] * 2
    if in_vectors:
        size = 64 if depth <= 64 else 32
        wide = [Tile(size, 32, depth, stages=2), *wide]
        narrow = [Tile(16, size, depth, stages=2), *narrow]
    unsplit = KernelSpec.of(function, *wide, *narrow, workspace=None, **fixed)
    return [unsplit, KernelSpec.of(function, *narrow, **fixed)]


def _padded_head(spec: AttentionSpec) -> int:
    """Tiles are powers of two, and a tensor-core product is at least 16 deep."""
    return max(16, 1 << (spec.d_head - 1).bit_length())
