"""Forked processes to which real faults happen. A fork starts with torch imported and a graph traced."""

import contextlib
import ctypes
import gc
import hashlib
import os
import resource
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from txl_export.__main__ import main

needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="these faults are staged as on Linux"
)

_CANNOT_STAGE = 77
_HUNG_SECONDS = 300
_CHANGES = (
    "os.mkdir",
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.chmod",
    "fcntl.flock",
    "ctypes.dlopen",
)


@dataclass(frozen=True)
class Outcome:
    status: int  # as a shell's, or minus the signal that killed it
    stdout: str
    stderr: str


def start(job, *preparations):
    """Run the preparations and then the job in a child. Returns a function that waits for it."""
    out, err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
    pid = os.fork()
    if pid == 0:
        _be_the_child(job, preparations, out, err)

    def wait():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with out, err:
            out.seek(0), err.seek(0)
            outcome = Outcome(status, out.read().decode(), err.read().decode())
        if status == _CANNOT_STAGE:
            pytest.skip(outcome.stderr)
        return outcome

    return wait


def in_child(job, *preparations):
    return start(job, *preparations)()


def command(*arguments):
    def job():
        sys.argv = ["txl-export", *map(str, arguments)]
        main()

    return job


def _be_the_child(job, preparations, out, err):
    status = 1
    try:
        gc.freeze()  # the parent's sessions would wait for threads that a fork doesn't have
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_HUNG_SECONDS)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stop in signal.SIGTERM, signal.SIGHUP:
            signal.signal(stop, signal.SIG_DFL)
        os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
        for step in (*preparations, job):
            # Opened again each time, because a preparation may have redirected them.
            sys.stdout, sys.stderr = (os.fdopen(n, "w", 1, closefd=False) for n in (1, 2))
            step()
        status = 0
    except SystemExit as leaving:
        status = leaving.code
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)


def before_each_change(action):
    """Call `action(n)` just before the process changes the file system for the nth time."""
    count = 0

    def watch(event, arguments):
        nonlocal count
        by_name = event == "open" and not isinstance(arguments[0], int)
        writes = by_name and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in _CHANGES:
            count += 1
            action(count)

    return lambda: sys.addaudithook(watch)


def signal_at(change, number):
    return before_each_change(lambda count: count == change and signal.raise_signal(number))


def largest_file(n_bytes, *, kills=False):
    """Writing past the size fails or, with `kills`, ends the process in the middle of that write."""

    def prepare():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, n_bytes))

    return prepare


def memory_cap(headroom):
    def prepare():
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + headroom,) * 2)

    return prepare


def obey_permissions():
    """Give up all capabilities, which are what lets root ignore a file's mode."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    _require(ctypes.CDLL(None, use_errno=True).capset(header, none), "drop capabilities")


def small_disk(folder, n_bytes):
    """A real file system of this size at `folder`, which only this child sees."""

    def prepare():
        libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
        new_user, new_mounts, all_private = 0x10000000, 0x20000, 0x44000
        _require(libc.unshare(new_user | new_mounts), "make a private mount namespace")
        try:
            for name, line in (
                ("setgroups", "deny"),
                ("uid_map", f"0 {uid} 1"),
                ("gid_map", f"0 {gid} 1"),
            ):
                Path("/proc/self", name).write_text(line)
        except OSError:
            _require(-1, "map users in a namespace")
        _require(libc.mount(None, b"/", None, all_private, None), "make mounts private")
        _require(
            libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=%d" % n_bytes), "mount a tmpfs"
        )

    return prepare


def _require(result, purpose):
    if result:
        print(f"this system doesn't let a test {purpose}", file=sys.stderr)
        sys.exit(_CANNOT_STAGE)


def contents(folder):
    """Every file under a folder, hidden ones too, with its checksum."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in Path(folder).rglob("*")
    }
