"""What an output may take the place of."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from txl_export.errors import InputError

Ownership = Callable[[Path], bool]

_STANDARD = {0: "standard input", 1: "standard output", 2: "standard error"}


def resolved(destination: Path) -> Path:
    """What a link leads to is replaced, and the link stays."""
    return Path(os.path.realpath(destination))


def identity(path: str | os.PathLike[str]) -> object:
    """Equal for two names of one file, whether by a link, a mount or a difference of case."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def is_device(destination: Path) -> bool:
    return destination.exists() and not (destination.is_file() or destination.is_dir())


def file_target(destination: Path) -> Path:
    """The file to replace or to create, unless replacing it would lose something."""
    if destination.is_dir():
        raise InputError(f"{destination} is a folder; name a file")
    if destination.exists():
        if role := _redirection(destination):
            raise InputError(
                f"{destination} is {role} too, and writing it would replace what that holds; "
                "name another file"
            )
        _refuse_read_only([destination])
    return resolved(destination)


def is_occupied(destination: Path, force: bool, is_ours: Ownership, inputs: Iterable[Path]) -> bool:
    """Whether a folder is there to be replaced. One that may not be is refused."""
    place = identity(destination)
    if place == identity(Path.cwd()):
        raise InputError("the output can't be the current folder; name a folder inside it")
    if os.path.ismount(resolved(destination)):
        raise InputError(
            f"{destination} is a mount point, which can't be replaced; name a folder inside it"
        )
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return False
    if not destination.is_dir() or not is_ours(destination):
        raise InputError(
            f"{destination} holds something that this command didn't write, which even --force "
            "won't replace; choose another output, or move it away"
        )
    for path in map(resolved, (*inputs, Path.cwd())):
        if place in map(identity, (path, *path.parents)):
            raise InputError(
                f"replacing {destination} would delete {path}, which this command uses; "
                "choose another output"
            )
    if not force:
        raise InputError(
            f"{destination} exists; give --force to replace it, or choose another output"
        )
    _refuse_read_only([destination, *destination.rglob("*")])
    return True


def _refuse_read_only(paths: Iterable[Path]) -> None:
    """A rename would ignore the file's mode, and so would root."""
    for path in paths:
        with suppress(FileNotFoundError):  # another writer has just replaced it
            mode = path.stat().st_mode
            if not mode & 0o222 or (not os.access(path, os.W_OK) and path.exists()):
                raise InputError(f"{path} is read-only; make it writable, or choose another output")


def _redirection(path: Path) -> str | None:
    """The shell's use of a file, which a rename would cut off from its name."""
    status = path.stat()
    for descriptor, role in (_appending() | _STANDARD).items():
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return role
    return None


def _appending() -> dict[int, str]:
    found = {}
    if sys.platform != "win32":
        import fcntl

        for link in Path("/dev/fd").glob("*"):
            with suppress(OSError):
                if fcntl.fcntl(int(link.name), fcntl.F_GETFL) & os.O_APPEND:
                    found[int(link.name)] = "open for appending"
    return found
