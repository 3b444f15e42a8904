"""Triton's interpreter for one block of code, in a process that also compiles kernels."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from benchmarks.kernel_cases import TOLERANCES, expected_outputs
from txl_export.plugin.jit import relative_attention


@contextmanager
def interpreted():
    """TRITON_INTERPRET would do this for the whole process, and only if set before any import."""

    def launch(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        patches = interpreter._patch_lang(function.fn)
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
        finally:
            patches.restore()

    with mock.patch.multiple(JITFunction, run=launch, __call__=call), np.errstate(all="ignore"):
        yield


def run_interpreted(geometry, operands, multiprocessors):
    with interpreted():
        return relative_attention(geometry, operands, multiprocessors)


def assert_matches_formula(geometry, operands, attend):
    """`attend` returns the attended values, and writes the rings of the operands that it gets."""
    attended, *rings = expected_outputs(geometry, operands)
    got = attend(operands).cpu().double()
    torch.testing.assert_close(got, attended, rtol=0, atol=TOLERANCES[geometry.dtype])
    for name, ring in zip(("key_ring", "value_ring"), rings, strict=True):
        got = operands[name].cpu().double()
        torch.testing.assert_close(got, ring, rtol=0, atol=0, equal_nan=True)
