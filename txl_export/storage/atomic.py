"""Writes that leave the old result or the new one, whole, whatever interrupts them."""

import ctypes
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from txl_export.errors import InputError
from txl_export.storage.replaceable import Ownership, file_target, is_device, is_occupied, resolved

_DRAFT = ".txl-draft-"
_GRACE_SECONDS = 10
_REMEDIES = {
    errno.ENOSPC: "free some space or choose another disk",
    errno.EDQUOT: "free some space or choose another disk",
    errno.EFBIG: "raise the limit on file size or choose another disk",
}


@contextmanager
def new_file(destination: Path) -> Iterator[Path]:
    """Yield a path to write; when the block ends well, that file replaces `destination`."""
    with _explained(destination):
        if is_device(destination):
            yield destination  # a pipe or a device can't be replaced
            return
        target = file_target(destination)
        with _workspace(target) as draft:
            yield draft
            _flush(draft)
            with suppress(OSError):  # a private file stays private
                shutil.copymode(target, draft)
            draft.replace(target)
            _flush(target.parent)


def check_writable(destination: Path) -> None:
    """Fail now as `new_file` would later, so that a bad path doesn't cost a long job's result."""
    with _explained(destination):
        if not is_device(destination):
            with _workspace(file_target(destination)) as draft:
                draft.touch()


@contextmanager
def new_folder(
    destination: Path, *, force: bool, is_ours: Ownership, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield an empty folder to fill; when the block ends well, it becomes `destination`.

    A folder with files in it is replaced only with `force`, only if `is_ours` accepts it, and
    only if none of the `inputs` lies inside it.
    """
    with _explained(destination):
        target = resolved(destination)
        is_occupied(destination, force, is_ours, inputs)
        with _workspace(target) as draft:
            draft.mkdir()
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            # Another writer may have finished since the first look.
            if is_occupied(destination, force, is_ours, inputs):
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
        if error.errno == errno.ENOTEMPTY:
            raise InputError(
                f"another writer made {destination} meanwhile; give --force to replace it"
            ) from error
        remedy = _REMEDIES.get(error.errno or 0, "choose a place that you can write to")
        raise InputError(
            f"can't write {destination}: {error.strerror or error}; {remedy}"
        ) from error


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """A path on the target's file system, in a hidden folder that is removed afterwards."""
    new_parents = [parent for parent in target.parents if not parent.exists()]
    _remove_abandoned(target.parent)
    folder = target.parent / f"{_DRAFT}{secrets.token_hex(6)}"
    try:
        folder.mkdir(parents=True)
        with _locked(folder):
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


def _remove_abandoned(parent: Path) -> None:
    """A killed writer leaves its draft behind, but not its lock."""
    for folder in parent.glob(f"{_DRAFT}*"):
        with suppress(OSError), _locked(folder) as held:
            # A draft that was made a moment ago may not be locked yet.
            if held and time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        held = False
        for _ in range(3):  # another writer's sweep holds the lock for an instant
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
                break
            time.sleep(0.001)
        yield held
    finally:
        os.close(descriptor)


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
    """Swap two folders: in one step where the system can, else by way of a visible backup."""
    if sys.platform != "win32":
        libc, paths = ctypes.CDLL(None), (os.fsencode(draft), os.fsencode(target))
        current_folder, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE and macOS's RENAME_SWAP
        if hasattr(libc, "renameat2"):
            if libc.renameat2(current_folder, paths[0], current_folder, paths[1], swap) == 0:
                return
        elif hasattr(libc, "renamex_np") and libc.renamex_np(*paths, swap) == 0:
            return
    backup = target.with_name(f"{target.name}.old-{secrets.token_hex(3)}")
    target.rename(backup)
    try:
        draft.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    shutil.rmtree(backup)
