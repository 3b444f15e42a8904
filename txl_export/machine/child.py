"""Runs a function in a new process: for libraries that can abort or hang, and for cold starts."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from txl_export.errors import TxlError, UnavailableError
from txl_export.progress import StageProgress

Result = TypeVar("Result")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


class ChildDied(UnavailableError):
    """The process ended with no answer. Callers know the remedy, so they raise their own error."""

    def __init__(self, ending: str, last_line: str) -> None:
        super().__init__(ending, last_line)
        self.ending, self.last_line = ending, last_line

    def __str__(self) -> str:
        return f"{self.ending} ({self.last_line or 'no message'})"


def run_in_child(
    function: Callable[..., Result],
    *arguments: Any,
    progress: StageProgress | None = None,
    environment: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> Result:
    """What `function(*arguments)` returns or raises. The child's own output is kept quiet.

    With `progress`, the function gets one more argument, which reports to it.
    """
    # Without the current folder, where a user's random.py would hide Python's.
    path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    overdue = threading.Event()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-c", _START, *path],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment,
        ) as child,
    ):  # fmt: skip
        assert child.stdin is not None
        assert child.stdout is not None

        def give_up() -> None:
            overdue.set()
            child.kill()

        timer = threading.Timer(seconds or 0, give_up)
        try:
            if seconds is not None:
                timer.start()
            with suppress(BrokenPipeError):
                pickle.dump((function, arguments, progress is not None), child.stdin)
                child.stdin.flush()
            while message := _receive(child.stdout):
                kind, content = message
                if kind == "result":
                    return content
                if kind == "error":
                    raise content
                assert progress is not None
                progress(*content)
            status = child.wait()
        finally:
            timer.cancel()
            child.kill()
            with suppress(BrokenPipeError):
                child.stdin.close()
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines() or [""]
    ending = f"gave no answer in {seconds:g} seconds" if overdue.is_set() else _ending(status)
    raise ChildDied(ending, lines[-1].strip()[:300])


def _receive(pipe: IO[bytes]) -> tuple[str, Any] | None:
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"ended on {signal.Signals(-status).name}"
    return f"ended with status {status}"


def _serve() -> None:
    """The child's side. Libraries print to standard output, so messages get a copy of it."""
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
