"""Tile sizes, and which kernels a step launches on what grid. Plain arithmetic, with no device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from txl_export.bundle.operator import Geometry

# "wide" has the best arithmetic intensity. "narrow" makes more programs from few queries, and can
# split their keys as well; "merge" then joins the splits. "alone" is narrow without splits, for an
# engine that can launch only one kernel for each layer.
Variant = Literal["wide", "narrow", "merge", "alone"]
PLANNED: tuple[Variant, ...] = ("wide", "narrow", "merge")

MAX_SPLITS = 32
_MAX_SPLIT_PROGRAMS = 512
_RECORD_TAIL = 4  # a split's log-weight, padded so that records stay 16-byte aligned


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, int, int]
    splits: int


def tiles_of(geometry: Geometry, variant: Variant) -> Tiles:
    """The largest tiles that fit every chip's shared memory and, in half precision, its registers."""
    row_bytes = geometry.padded_head * geometry.element_bytes
    vectorized = geometry.d_head * geometry.element_bytes % 16 == 0
    if geometry.dtype == "float32" or row_bytes > 256:
        return Tiles(
            16, 32 if row_bytes <= 256 else 16, warps=4 if row_bytes <= 512 else 8, stages=1
        )
    if not vectorized:  # each element needs an address of its own
        return Tiles(32, 32, warps=8, stages=1) if variant == "wide" else Tiles(16, 32, 4, 1)
    if variant == "wide":
        return Tiles(64 if row_bytes <= 128 else 32, 32, warps=4, stages=2)
    return Tiles(16, 64 if row_bytes <= 128 else 32, warps=4, stages=2)


def constants_of(geometry: Geometry, variant: Variant) -> dict[str, object]:
    """The kernel's compile-time arguments."""
    head = {"D_HEAD": geometry.d_head, "BLOCK_D": geometry.padded_head}
    if variant == "merge":
        return {**head, "MAX_SPLITS": MAX_SPLITS}
    tiles = tiles_of(geometry, variant)
    return {
        **head,
        "HEADS": geometry.heads,
        "CAPACITY": geometry.capacity,
        "MEM_LEN": geometry.mem_len,
        "WINDOW": geometry.window,
        "CLAMP": geometry.clamp,
        "ZERO_START": geometry.zero_start,
        "BLOCK_M": tiles.queries,
        "BLOCK_N": tiles.keys,
        **({} if variant == "narrow" else {"splits": 1, "partials": None}),
    }


@dataclass(frozen=True)
class Schedule:
    """The numbers that decide a step's launches. An engine carries them beside its kernels."""

    heads: int
    mem_len: int
    wide_queries: int
    narrow_queries: int
    narrow_keys: int
    max_splits: int
    max_split_programs: int
    workspace_bytes: int  # room for the splits' records, whatever the batch, length and chip

    @classmethod
    def of(cls, geometry: Geometry) -> Schedule:
        wide, narrow = tiles_of(geometry, "wide"), tiles_of(geometry, "narrow")
        records = _MAX_SPLIT_PROGRAMS * narrow.queries
        return cls(
            geometry.heads, geometry.mem_len, wide.queries, narrow.queries, narrow.keys,
            MAX_SPLITS, _MAX_SPLIT_PROGRAMS, 4 * records * (geometry.padded_head + _RECORD_TAIL),
        )  # fmt: skip

    def plan(self, batch: int, length: int, multiprocessors: int) -> list[Launch]:
        """Depends on shapes alone, never on a tensor's values, so that a CUDA graph can replay it."""
        heads, wide_tiles = self.heads, _ceil_div(length, self.wide_queries)
        if length > self.narrow_queries and wide_tiles * heads * batch >= multiprocessors:
            return [Launch("wide", (wide_tiles, heads, batch), 1)]

        query_tiles = _ceil_div(length, self.narrow_queries)
        key_tiles = _ceil_div(self.mem_len + min(length, self.narrow_queries), self.narrow_keys)
        room = min(2 * multiprocessors, self.max_split_programs) // (query_tiles * heads * batch)
        tiles_per_split = _ceil_div(key_tiles, max(1, min(room, self.max_splits)))
        splits = _ceil_div(key_tiles, tiles_per_split)
        attend = Launch("narrow", (query_tiles * splits, heads, batch), splits)
        merge = Launch("merge", (batch * length * heads, 1, 1), splits)
        return [attend, merge] if splits > 1 else [attend]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
