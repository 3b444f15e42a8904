"""Opens ONNX Runtime sessions, and makes sure that they run where they were asked to."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

from txl_export.errors import UnavailableError
from txl_export.machine.onnx_runtime import FATAL_ONLY, check_threads, load_onnxruntime
from txl_export.optional import require

CPU = "CPUExecutionProvider"


def runtime() -> Any:
    onnxruntime = load_onnxruntime()
    require("google.protobuf", "checking a bundle's graphs", "protobuf")
    return onnxruntime


def open_session(graph: Path, threads: int, providers: list[Any] | None = None) -> Any:
    """A session on the first of `providers`, or an error. The default is the CPU."""
    onnxruntime, providers = runtime(), providers or [CPU]
    wanted = providers[0] if isinstance(providers[0], str) else providers[0][0]
    if wanted not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"this ONNX Runtime has no {wanted}; install onnxruntime-gpu in its place"
        )
    check_threads(threads)  # ONNX Runtime waits for ever if one of its threads can't start
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY
    options.enable_mem_pattern = False  # it holds a second set of temporaries, and saves no time
    # The body and each cluster have their own threads, which must not spin while another runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(
            str(graph), options, providers=providers, enable_fallback=False
        )
    except Exception as error:  # its exceptions have no narrower common base
        reason = " ".join(str(error).split())[:300]
        raise UnavailableError(
            f"{wanted} can't load {graph.name} ({reason}); run: txl-export doctor"
        ) from error
    if session.get_providers()[0] != wanted:
        raise UnavailableError(
            f"{wanted} didn't start, and ONNX Runtime would have run on the CPU instead; run: txl-export doctor"
        )
    if threads > 1:
        _THREADED.add(session)
    return session


_THREADED: weakref.WeakSet[Any] = weakref.WeakSet()


def _never_close() -> None:
    """A fork has none of a session's threads. It still runs, but closing would wait for them."""
    for session in _THREADED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_close)
