"""Checks on the files that a command is about to write, made before its work."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import click

from txl_export.bundle import Bundle, files
from txl_export.errors import InputError
from txl_export.storage.atomic import check_writable, identity
from txl_export.tensorrt import manifest as engine

# A checkpoint is read together with these neighbours. Results may be kept among them.
_CHECKPOINT_FILES = (
    "*.safetensors", "*.pt", "*.pth", "*.ckpt*", "*.pkl", "*.index", "*.data-*-of-*", "*.json",
    "pytorch_model*", "checkpoint", "*vocab.*", "cache.*", "merges.txt", "*.model",
)  # fmt: skip


def check_destinations(
    outputs: Mapping[str, Path | None], bundle: Bundle, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Each flag's file can be written, and replaces nothing that the command reads or writes.

    The running command's --checkpoint and --engine count as inputs without being listed.
    """
    if not any(outputs.values()):
        return
    taken = {identity(path): role for path, role in _read(bundle, inputs) if "\0" not in str(path)}
    for flag, path in outputs.items():
        if path is None:
            continue
        if role := taken.get(identity(path)):
            raise InputError(f"{flag} would replace {path}, which is {role}; name another file")
        check_writable(path)
        taken[identity(path)] = f"given to {flag} too"


def _read(bundle: Bundle, inputs: Iterable[str | Path | None]) -> Iterator[tuple[Path, str]]:
    context = click.get_current_context(silent=True)
    given, source = context.params if context else {}, bundle.manifest.source
    for checkpoint in filter(None, (source.location, given.get("checkpoint"))):
        yield from ((path, "a file of the checkpoint") for path in _checkpoint_files(checkpoint))
    if config := source.options.get("config"):
        yield Path(config), "the checkpoint's --config"
    if given.get("engine"):
        built = engine.Engine(given["engine"])
        for path in (built.folder / engine.MANIFEST, *built.files.values()):
            yield path, "a file of the engine"
    for name in (files.MANIFEST, *bundle.manifest.files):
        yield bundle.folder / name, "a file of the bundle"
    yield from ((Path(path), "an input") for path in inputs if path)


def _checkpoint_files(location: str | Path) -> Iterator[Path]:
    with suppress(OSError, ValueError):  # it may be gone, or be a hub id
        path = Path(location).expanduser()
        if path.is_file():
            yield path
        if path.exists() or Path(f"{path}.index").exists():
            for file in (path if path.is_dir() else path.parent).iterdir():
                if any(fnmatch(file.name, pattern) for pattern in _CHECKPOINT_FILES):
                    yield file
