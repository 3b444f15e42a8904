"""Runs a function in a child process, because TensorRT can abort and a bad kernel spoils a context."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from txl_export.errors import TxlError, UnavailableError
from txl_export.plugin.library import RTX
from txl_export.progress import StageProgress

Job = TypeVar("Job")
Result = TypeVar("Result")

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from txl_export.engine.child import serve; serve()"
)


def run_in_child(
    function: Callable[[Job, StageProgress], Result],
    job: Job,
    library: str,
    progress: StageProgress,
) -> Result:
    """What `function(job, progress)` returns or raises. The child's own output is kept quiet."""
    with tempfile.TemporaryDirectory(prefix="txl-build-") as name:
        scratch = Path(name)
        with (
            (scratch / "log").open("wb") as log,
            subprocess.Popen(
                [sys.executable, "-c", _START, *sys.path],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                env=_environment(library, scratch),
            ) as child,
        ):  # fmt: skip
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                    pickle.dump((function, job), child.stdin)
                    child.stdin.flush()
                    while True:
                        kind, content = pickle.load(child.stdout)
                        if kind == "result":
                            return content
                        if kind == "error":
                            raise content
                        progress(*content)
                status = child.wait()
            finally:
                child.kill()
        lines = (scratch / "log").read_text(errors="replace").strip().splitlines()
    ending = f"with status {status}" if status >= 0 else f"on {signal.Signals(-status).name}"
    raise UnavailableError(
        f"TensorRT's process ended {ending} ({lines[-1].strip()[:300] if lines else 'no message'}); "
        "check free memory, try --attention native, or run: txl-export doctor"
    )


def serve() -> None:
    """The child's side. Libraries print to standard output, so messages get a copy of it."""
    messages, sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(kind: str, content: Any) -> None:
        with sending:  # the builder reports from several threads
            pickle.dump((kind, content), messages)
            messages.flush()

    function, job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        send("result", function(job, lambda *stage: send("progress", stage)))
    except (TxlError, OSError, MemoryError) as error:
        send("error", error)


def _follow_parent() -> None:
    """A killed parent closes the pipe, and must not leave a build running."""
    os.read(0, 1)
    os._exit(1)


def _environment(library: str, scratch: Path) -> dict[str, str]:
    environment = dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX=str(int(library == RTX)))
    environment.pop("TRITON_INTERPRET", None)
    libraries = find_spec(f"{library}_libs")
    if sys.platform == "linux" and libraries and libraries.origin:
        # The parser looks for plugins in lib*.so, and aborts without it. Wheels have only lib*.so.N.
        for path in Path(libraries.origin).parent.glob("lib*.so.*"):
            with suppress(FileExistsError):
                (scratch / f"{path.name.split('.so.')[0]}.so").symlink_to(path)
        searched = [str(scratch), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
    return environment
