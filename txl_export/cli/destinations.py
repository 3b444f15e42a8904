"""Checks on the files that a command is about to write, made before its work."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from txl_export.bundle import Bundle, files
from txl_export.errors import InputError
from txl_export.storage.atomic import check_writable


def check_destinations(
    outputs: Mapping[str, Path | None], bundle: Bundle, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Each flag's file can be written, and replaces nothing that the command reads or writes."""
    own = (bundle.folder / name for name in (files.MANIFEST, *bundle.manifest.files))
    taken = {
        os.path.realpath(path): "a file of the bundle" for path in own if "\0" not in str(path)
    }
    taken |= {os.path.realpath(path): "an input" for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        place = os.path.realpath(path)
        if place in taken:
            raise InputError(
                f"{flag} would replace {path}, which is {taken[place]}; name another file"
            )
        check_writable(path)
        taken[place] = f"given to {flag} too"
