"""Triton's interpreter for one block of code, in a process that also compiles kernels."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from txl_export.backends.cuda.kernels.jit import relative_attention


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
