"""What TensorRT and TensorRT-RTX each need of a machine."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from txl_export.machine.tensorrt import RTX


@contextmanager
def builder_environment(library: str) -> Iterator[dict[str, str]]:
    """The environment for a process that builds with this library."""
    environment = dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX=str(int(library == RTX)))
    environment.pop("TRITON_INTERPRET", None)
    libraries = find_spec(f"{library}_libs")
    with tempfile.TemporaryDirectory(prefix="txl-build-") as links:
        if sys.platform == "linux" and libraries and libraries.origin:
            # The parser looks for plugins in lib*.so, and aborts without it. Wheels have lib*.so.N.
            for path in Path(libraries.origin).parent.glob("lib*.so.*"):
                with suppress(FileExistsError):
                    Path(links, f"{path.name.split('.so.')[0]}.so").symlink_to(path)
            searched = [links, os.environ.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
        yield environment
