"""Compares the attention kernels on a GPU with their formula in float64.

python -m benchmarks.kernel_check
"""

import sys
from collections.abc import Iterable

from benchmarks.kernel_cases import Case, assert_matches_formula, random_case, run
from txl_export.backends.cuda.attention import Program, why_no_attention
from txl_export.backends.cuda.compiler import AMPERE
from txl_export.backends.cuda.device import Device


def main(cases: Iterable[Case]) -> int:
    device, matches = Device(), []
    for case in cases:
        sm = device.gpu.sm
        if why_no_attention(case.spec.d_head, sm) or (
            case.spec.dtype == "bfloat16" and sm < AMPERE
        ):
            continue
        operands = case.operands()
        try:
            assert_matches_formula(
                case.spec, operands, run(device, Program.compile(case.spec, sm), operands)
            )
        except AssertionError as error:
            print(f"{case}: {' '.join(str(error).split())}", flush=True)
            matches.append(False)
        else:
            matches.append(True)
    print(f"{sum(matches)} of {len(matches)} cases match, on {device.gpu.name}")
    return int(not (matches and all(matches)))


if __name__ == "__main__":
    sys.exit(main(map(random_case, range(15))))
