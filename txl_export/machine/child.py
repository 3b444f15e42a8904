"""Runs a function in a new process: for libraries that can abort or hang, and for cold starts."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from txl_export.errors import TxlError, UnavailableError
from txl_export.progress import StageProgress, no_stages

Answer = TypeVar("Answer")

_ROOT = str(Path(__file__).parents[2])
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


class ChildDied(UnavailableError):
    """The process ended with no answer. Its message goes after the name of that process."""


def run_in_child(
    function: Callable[..., Answer],
    *arguments: Any,
    progress: StageProgress | None = None,
    environment: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> Answer:
    """Returns or raises what `function(*arguments)` does. The child's own output is kept quiet.

    With `progress`, the function gets one more argument, which reports to it.
    """
    # Without the current folder, where a user's random.py would hide Python's.
    command = [sys.executable, "-c", _START, *filter(None, sys.path), _ROOT]
    pipe, started = subprocess.PIPE, time.monotonic()
    with tempfile.TemporaryFile() as log:
        child: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        timer = threading.Timer(seconds or 0, child.kill)
        try:
            if seconds:
                timer.start()
            with suppress(BrokenPipeError):
                pickle.dump((function, arguments, progress is not None), child.stdin)
                child.stdin.flush()
            with suppress(EOFError, pickle.UnpicklingError):
                while (message := pickle.load(child.stdout))[0] == "progress":
                    (progress or no_stages)(*message[1])
                if message[0] == "error":
                    raise message[1]
                return message[1]
            status = child.wait()
        finally:
            timer.cancel()
            child.kill()
            child.communicate()
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()
    ending = f"ended with status {status}"
    with suppress(ValueError):
        ending = f"ended on {signal.Signals(-status).name}"
    if seconds and time.monotonic() - started >= seconds:
        ending = f"gave no answer in {seconds:g} seconds"
    raise ChildDied(f"{ending} ({last_line[:300] or 'no message'})")


def _serve() -> None:
    """Is the child's side. Libraries print to standard output, so messages get a copy of it."""
    messages, sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(kind: str, content: Any) -> None:
        with sending:  # TensorRT's builder reports from several threads
            pickle.dump((kind, content), messages)
            messages.flush()

    function, arguments, reports = pickle.load(sys.stdin.buffer)
    if reports:
        arguments += (lambda *stage: send("progress", stage),)
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        send("result", function(*arguments))
    except (TxlError, OSError, MemoryError) as error:
        send("error", error)


def _follow_parent() -> None:
    """A killed parent closes the pipe, and must not leave its child running."""
    os.read(0, 1)
    os._exit(1)
