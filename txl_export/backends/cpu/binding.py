"""`txl.h` through ctypes, which releases the GIL for each call."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from txl_export.errors import CheckError, InputError, UnavailableError

LIBRARY = Path(__file__).with_name("libtxl.so")


class Options(ctypes.Structure):
    _fields_ = (("threads", c_int), ("memory_precision", c_char_p), ("instruction_set", c_char_p))


class Info(ctypes.Structure):
    _fields_ = (
        *((n, c_int64) for n in ("vocab_size", "input_width", "hidden_width", "max_segment_len")),
        ("clusters", c_int64),
        ("stream_bytes", c_int64),
        ("memory_precision", c_char_p),
        ("instruction_set", c_char_p),
    )


class Sampling(ctypes.Structure):
    _fields_ = (("temperature", c_double), ("top_k", c_int64), ("top_p", c_double))


class Batch(ctypes.Structure):
    _fields_ = (
        ("rows", c_int64),
        ("length", c_int64),
        *((name, c_void_p) for name in ("streams", "lengths", "inputs", "token_types", "hidden")),
        ("peek", c_int64),
    )


_P, _N = c_void_p, c_int64
_CHECKED = {
    "txl_open_unchecked": (c_char_p, _P, _P),
    "txl_stream_new": (_P, _P),
    "txl_stream_fork": (_P, _P),
    "txl_stream_get_memory": (_P, _P, c_size_t),
    "txl_stream_set_memory": (_P, _N, _P, c_size_t),
    "txl_stream_rewind": (_P, _N),
    "txl_step": (_P, _P),
    "txl_losses": (_P, _P, _N, _P, _P),
    "txl_cluster": (_P, _P, _N, _N, _P, _N),
    "txl_draw": (_P, _P, _P, _P, _P, _P),
    "txl_top": (_P, _P, _P, _N, _P, _P),
}
_OTHERS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "txl_error": (c_char_p,),
    "txl_instruction_set": (c_char_p, c_int),
    "txl_describe": (ctypes.POINTER(Info), _P),
    "txl_close": (None, _P),
    "txl_stream_free": (None, _P),
}
_ERRORS = {1: CheckError, 2: InputError, 3: UnavailableError, 4: MemoryError}


def library_path() -> Path:
    """TXL_LIBRARY names a build of the user's own."""
    return Path(os.environ.get("TXL_LIBRARY") or LIBRARY)


@functools.cache
def library() -> ctypes.CDLL:
    """Its functions raise this package's errors."""
    path = library_path()
    try:
        loaded = ctypes.CDLL(str(path.absolute()))
        functions = {name: getattr(loaded, name) for name in (*_CHECKED, *_OTHERS)}
    except (OSError, AttributeError) as error:
        cause = f"can't be loaded ({error})" if path.exists() else "wasn't built for this machine"
        raise UnavailableError(
            f"the fused backend's library {cause}; "
            "run: pip install ziglang && python -m txl_export.backends.cpu.compiler"
        ) from error

    def check(status: int, *_: Any) -> None:
        if status:
            raise _ERRORS[status](os.fsdecode(loaded.txl_error()))

    for name, arguments in _CHECKED.items():
        functions[name].argtypes, functions[name].errcheck = arguments, check
    for name, signature in _OTHERS.items():
        functions[name].restype, functions[name].argtypes = signature[0], signature[1:]
    return loaded


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    names = map(library().txl_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def address(array: Any) -> int:
    """Returns a contiguous array's address, in a third of the time of `.ctypes.data`."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # read-only, or empty
        return array.ctypes.data
