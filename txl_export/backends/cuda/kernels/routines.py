"""The kernels that a backend launches itself, each with its types and compile-time arguments.

A routine is compiled when it is first used, or at `build`, for a machine without Triton.
"""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass

from txl_export.bundle.contract import Contract

BLOCK = 4096  # values that one program reads at a time
ROWS, COLUMNS = 16, 64  # `project`'s tile
SCALARS = {
    **dict.fromkeys(("n", "k", "n_rows", "n_outputs", "n_picked", "pitch", "top_k"), "int32"),
    **dict.fromkeys(("by", "coldness", "top_p", "uniform", "whole"), "float32"),
}


@dataclass(frozen=True, eq=False)
class Routine:
    function: str  # its module in this package, and its name
    pointers: dict[str, str]  # what each points to
    constants: dict[str, int | None]
    warps: int
    aligned: tuple[str, ...] = ()  # the pointers that are multiples of 16

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "enable_fp_fusion": True}

    @functools.cached_property
    def key(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


def _scan(function: str, source: str, **pointers: str) -> Routine:
    return Routine(
        function, {source: "float32", "out": "float32", **pointers}, {"BLOCK": BLOCK}, 16
    )


SUMMARIZE = _scan("head.summarize", "logits", columns="int32")
DRAW = _scan("head.draw", "logits")
SHIFT = _scan("head.shift", "logits")
DRAW_RANKED = _scan("ranking.draw_ranked", "log_probs")
TAKE_TOP = _scan("ranking.take_top", "log_probs")
SCANS = SUMMARIZE, DRAW, SHIFT, DRAW_RANKED, TAKE_TOP


def project(width: int, table: str, bias: str | None, *, gathers: bool) -> Routine:
    """With a bias the table is a cluster's, and without one a projection, [inputs, outputs]."""
    optional = {
        "rows": "int32" if gathers else None,
        "scales": "float32" if table == "int8" else None,
        "bias": bias,
    }
    given = {name: dtype for name, dtype in optional.items() if dtype}
    tile = {"BLOCK_M": ROWS, "BLOCK_N": COLUMNS, "BLOCK_K": 32 if table == "float32" else 64}
    return Routine(
        "head.project",
        {"vectors": "float32", "table": table, "out": "float32", **given},
        {"WIDTH": width, "TRANSPOSED": int(bias is None), **tile}
        | dict.fromkeys(sorted(optional.keys() - given.keys())),
        warps=4,
        aligned=("table",),
    )


def remember(contract: Contract) -> Routine:
    *heads, capacity, d_head = contract.memory_shape(contract.capacity)
    n_heads = heads[0] if heads else 1
    block = 1 << (n_heads * d_head - 1).bit_length()
    return Routine(
        "rings.remember",
        dict.fromkeys(("states", "rings"), contract.memory_dtype)
        | dict.fromkeys(("lengths", "seen"), "int64"),
        {"HEADS": n_heads, "D_HEAD": d_head, "CAPACITY": capacity, "BLOCK": block},
        warps=4,
    )
