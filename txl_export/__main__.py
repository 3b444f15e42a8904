"""Starts the command line, with signals handled before any library is imported."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType

_RETRY_SECONDS = 0.05


def main() -> None:
    for name in "SIGINT", "SIGTERM", "SIGHUP":
        number = getattr(signal, name, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, _stop)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # for names that its encoding lacks
    try:
        from txl_export.cli import cli

        cli(prog_name="txl-export")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _stop(number: int, frame: FrameType | None) -> None:
    """Leaves by way of the clean-up code, once no import is under way.

    An exception inside an import can be swallowed, turned into another, or abort the process.
    """
    if any("importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        retry = threading.Timer(_RETRY_SECONDS, os.kill, [os.getpid(), number])
        retry.daemon = True
        retry.start()
    elif number == signal.SIGINT:
        raise KeyboardInterrupt
    else:
        sys.exit(128 + number)


if __name__ == "__main__":
    main()
