"""The simulator can fail: each fault that is planted in a real kernel's PTX is named."""

import re

import pytest

from tests.gpu.attention_cases import CAUSAL, TWO_WAY, WAYS, check, shortened
from tests.simulator import Fault


def replacing(pattern, new="", which=slice(None)):
    def rewrite(ptx):
        found = list(re.finditer(pattern, ptx))[which]
        assert found, f"the kernel has no {pattern}"
        for match in reversed(found):
            ptx = ptx[: match.start()] + match.expand(new) + ptx[match.end() :]
        return ptx

    return rewrite


BARRIER = r"bar\.sync\s+0;"
FAULTS = {
    "no barriers": (CAUSAL, replacing(BARRIER), "shared memory"),
    "no barrier after a wait": (
        CAUSAL,
        replacing(rf"(cp\.async\.wait_group\s+\d+;\s*){BARRIER}", r"\1"),
        "a race in shared memory",
    ),
    "no barrier before the atomic": (
        CAUSAL,
        replacing(rf"(?s)(?:{BARRIER}\s*)+((?:(?!bar\.sync|st\.global).)*?atom\.global)", r"\1"),
        "a race in",
    ),
    "no waits": (CAUSAL, replacing(r"cp\.async\.wait_group\s+\d+;"), "shared memory"),
    "no stores to shared memory": (CAUSAL, replacing(r"(@%p\d+ )?st\.shared[^;]*;"), "unwritten"),
    "no guards on loads": (TWO_WAY, replacing(r"@%p\d+ (ld\.global)", r"\1"), "outside every"),
    "no guards on stores": (TWO_WAY, replacing(r"@%p\d+ (st\.global)", r"\1"), "outside every"),
    "a load that is off by one": (
        CAUSAL,
        replacing(r"(ld\.global\.v4[^\[]*\[ %rd\d+ \+) 0", r"\1 2"),
        "misaligned",
    ),
    "a barrier that one warp skips": (
        CAUSAL,
        replacing(BARRIER, r"setp.lt.u32 %p0, %tid.x, 32;\n@%p0 ret;\nbar.sync 0;", slice(1)),
        "not all threads reach",
    ),
    "every split merging": (
        CAUSAL,
        replacing(r"atom\.global\S* (%r\d+),[^;]*;", r"mov.u32 \1, 2;"),
        "a race in global memory",
    ),
    "an unknown modifier": (CAUSAL, replacing(r"add\.f32", "add.rz.f32"), "unknown opcode add.rz"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name):
    case, rewrite, message = FAULTS[name]
    with pytest.raises(Fault, match=message):
        check(shortened(case, 3), 80, WAYS["split"], rewrite=rewrite)


def test_one_missing_guard_or_a_wrong_layout_gives_a_wrong_result_or_a_fault():
    guard, layout = replacing(r"@%p\d+ (ld\.global\.b16)", r"\1", slice(1)), replacing(r"\.trans")
    for case, rewrite in (TWO_WAY, guard), (CAUSAL, layout):
        with pytest.raises(AssertionError, match=r"not close|outside every"):
            check(shortened(case, 3), 80, rewrite=rewrite)
