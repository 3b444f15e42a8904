"""Cases of the attention operator that several tests share, so that each is compiled once."""

from dataclasses import replace

from benchmarks.kernel_cases import Case, assert_matches_formula, run
from benchmarks.kernel_resources import resources_of
from tests.simulator import SimulatedGpu
from txl_export.backends.cuda.attention import Program
from txl_export.backends.cuda.device import Device
from txl_export.bundle.operator import FOLLOWS_LENGTH, AttentionSpec

# All that TensorRT or TensorRT-RTX builds for, from Turing on.
CHIPS = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)

# The memories are longer than the clamp. One row's ring wraps within the memory, and one's within
# the segment; the third row is young, and the fourth idle.
_ROWS = {"length": 70, "lengths": [70, 37, 2, 0], "seen": [1000, 2**40 + 150, 3, 9]}
_MEMORY = {"capacity": 221, "mem_len": 150}
CAUSAL = Case(AttentionSpec("float16", 2, 2, 64, window=149, **_MEMORY), **_ROWS)
TWO_WAY = Case(
    AttentionSpec("float16", 1, 1, 41, two_way=True, ahead=20, token_types=True, **_MEMORY), **_ROWS
)
# As a graph from elsewhere gives it: no rings, more keys than queries, grouped heads, and a mask.
OUTRIGHT = Case(
    AttentionSpec("bfloat16", 4, 2, 32, two_way=True, ahead=FOLLOWS_LENGTH, key_mask=True),
    length=40,
    lengths=[130, 57, 0],
    earlier=90,
    distances=130,
)
BIASED = replace(OUTRIGHT, spec=AttentionSpec("float32", 1, 1, 8, score_bias=True))

# With these numbers of multiprocessors, the cases take each way through the kernels.
WAYS = {"wide": 1, "split": 200}


def shortened(case, length):
    return replace(case, length=length, lengths=[min(n, length) for n in case.lengths])


def check(case, sm=86, multiprocessors=1, program=None, enqueue=None, rewrite=None, in_place=True):
    """Runs a case on a simulated GPU, holds it to the formula, and returns the GPU."""
    program, operands = program or Program.compile(case.spec, sm), case.operands()
    assert [resources_of(k).spilled_bytes for k in (program.wide, program.narrow)] == [0, 0]
    with SimulatedGpu(sm, multiprocessors) as gpu:
        gpu.rewrite = rewrite or gpu.rewrite
        outputs = run(Device(), program, operands, enqueue, in_place)
    assert_matches_formula(case.spec, operands, outputs)
    return gpu
