"""Writes that leave the old result or the new one, complete, whatever interrupts them."""

import ctypes
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from txl_export.errors import InputError
from txl_export.storage import Location

if sys.platform != "win32":
    import fcntl

Ownership = Callable[[Path], bool]

_DRAFT = ".txl-draft-"
_GRACE_SECONDS = 10
_REMEDIES = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "free some space or choose another disk")
_REMEDIES[errno.EFBIG] = "raise the limit on file size or choose another disk"


@contextmanager
def new_file(destination: Path) -> Iterator[Path]:
    """Yields a path to write; when the block ends well, that file replaces `destination`."""
    with _explained(destination):
        if _is_device(destination):
            yield destination  # a pipe or a device can't be replaced
            return
        with _workspace(target := _file_target(destination)) as draft:
            yield draft
            _flush(draft)
            with suppress(OSError):  # a private file stays private
                shutil.copymode(target, draft)
            draft.replace(target)
            _flush(target.parent)


def check_writable(destination: Path) -> None:
    """Fails now as `new_file` would later, so that a bad path doesn't cost a long job's result."""
    with _explained(destination):
        if not _is_device(destination):
            with _workspace(_file_target(destination)) as draft:
                draft.touch()


@contextmanager
def new_folder(
    destination: Path, *, force: bool, is_ours: Ownership, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yields an empty folder to fill; when the block ends well, it becomes `destination`.

    A folder with files in it is replaced only with `force`, only if `is_ours` accepts it, and
    only if none of the `inputs` lies inside it.
    """
    with _explained(destination):
        target = _resolved(destination)
        _is_occupied(destination, force, is_ours, inputs)
        with _workspace(target) as draft:
            draft.mkdir()
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            # Another writer may have finished since the first look.
            if _is_occupied(destination, force, is_ours, inputs):
                _exchange(draft, target)
            else:
                if sys.platform == "win32" and target.exists():
                    target.rmdir()
                draft.rename(target)
            _flush(target.parent)


@contextmanager
def _explained(destination: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"can't write {destination}: {error.strerror or error}"
        remedy = _REMEDIES.get(error.errno or 0, "choose a place that you can write to")
        if error.errno == errno.ENOTEMPTY:
            problem, remedy = f"another writer made {destination}", "give --force to replace it"
        raise InputError(f"{problem}; {remedy}") from error


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """Yields a path on the target's file system, in a hidden folder that is removed afterwards."""
    new_parents = [parent for parent in target.parents if not parent.exists()]
    for old in target.parent.glob(f"{_DRAFT}*"):
        # A killed writer leaves its draft, but not its lock. A very new one may not be locked yet.
        with suppress(OSError), ExitStack() as locks:
            if time.time() - old.stat().st_mtime > _GRACE_SECONDS and _lock(old, locks):
                shutil.rmtree(old)
    folder = target.parent / f"{_DRAFT}{secrets.token_hex(6)}"
    try:
        folder.mkdir(parents=True)
        with ExitStack() as locks:
            _lock(folder, locks)
            yield folder / target.name
    finally:
        _remove(folder)
        for parent in new_parents:
            with suppress(OSError):  # it stays if it holds a result
                parent.rmdir()


def _remove(folder: Path) -> None:
    """An interruption waits until the folder is gone."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        _remove(folder)
        raise


def _lock(folder: Path, until: ExitStack) -> bool:
    if sys.platform != "win32":
        until.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _flush(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some shares can't sync a folder
                raise
        finally:
            os.close(descriptor)


def _exchange(draft: Path, target: Path) -> None:
    """Swaps two folders: in one step where the system can, else by way of a visible backup."""
    if sys.platform != "win32":
        libc, new, old = ctypes.CDLL(None), os.fsencode(draft), os.fsencode(target)
        here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE and macOS's RENAME_SWAP
        if hasattr(libc, "renameat2") and libc.renameat2(here, old, here, new, swap) == 0:
            return
        if hasattr(libc, "renamex_np") and libc.renamex_np(old, new, swap) == 0:
            return
    backup = target.with_name(f"{target.name}.old-{secrets.token_hex(3)}")
    target.rename(backup)
    try:
        draft.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    shutil.rmtree(backup)


def identity(path: Location) -> object:
    """Returns the same for two names of one file, whether by a link, a mount or a difference of case."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _resolved(destination: Path) -> Path:
    """Follows links, so that what they lead to is replaced, and they stay."""
    return Path(os.path.realpath(destination))


def _is_device(destination: Path) -> bool:
    return destination.exists() and not (destination.is_file() or destination.is_dir())


def _file_target(destination: Path) -> Path:
    """Returns the file to replace or to create, unless replacing it would lose something."""
    if destination.is_dir():
        raise InputError(f"{destination} is a folder; name a file")
    if role := _redirection(destination):
        raise InputError(f"{destination} is {role} too, which would be lost; name another file")
    _refuse_read_only([destination])
    return _resolved(destination)


def _is_occupied(destination: Path, force: bool, ours: Ownership, inputs: Iterable[Path]) -> bool:
    """Says whether a folder is there to be replaced. One that may not be is refused."""
    place = identity(destination)
    if place == identity(Path.cwd()):
        raise InputError("the output can't be the current folder; name a folder inside it")
    if os.path.ismount(_resolved(destination)):
        raise InputError(f"{destination} is a mount point; name a folder inside it")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return False
    if not destination.is_dir() or not ours(destination):
        raise InputError(
            f"{destination} holds something that this command didn't write, which even --force "
            "won't replace; choose another output, or move it away"
        )
    for path in map(_resolved, (*inputs, Path.cwd())):
        if place in map(identity, (path, *path.parents)):
            problem = f"replacing {destination} would delete {path}, which this command uses"
            raise InputError(f"{problem}; choose another output")
    if not force:
        raise InputError(f"{destination} exists; give --force to replace it, or choose another")
    _refuse_read_only([destination, *destination.rglob("*")])
    return True


def _refuse_read_only(paths: Iterable[Path]) -> None:
    """A rename would ignore the file's mode, and so would root."""
    for path in paths:
        with suppress(FileNotFoundError):  # it is new, or another writer has just replaced it
            mode = path.stat().st_mode
            if not mode & 0o222 or (not os.access(path, os.W_OK) and path.exists()):
                raise InputError(f"{path} is read-only; make it writable, or choose another output")


def _redirection(path: Path) -> str | None:
    """Returns the shell's use of a file, which a rename would cut off from its name."""
    roles = {0: "standard input", 1: "standard output", 2: "standard error"}
    for descriptor in *roles, *(int(link.name) for link in Path("/dev/fd").glob("*")):
        with suppress(OSError):
            counts = descriptor in roles or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if counts and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return roles.get(descriptor, "open for appending")
    return None
