"""Compiles the fused backend's library while the package is built."""

import platform
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileLibrary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = runpy.run_path(str(Path(self.root, "txl_export/backends/cpu/compiler.py")))
        in_tree, self._scratch = compiler["LIBRARY"], tempfile.TemporaryDirectory()
        # A wheel never takes the tree's own copy, which may be old, or another machine's.
        library = in_tree if version == "editable" else Path(self._scratch.name, in_tree.name)
        try:
            library.unlink(missing_ok=True)
            compiler["compile_library"](library)
        except (compiler["CompileError"], OSError) as error:
            # Everything else works without it, and `txl-export doctor` says what is missing.
            self.app.display_warning(f"The fused backend's library wasn't built: {error}")
            return
        if version == "editable":
            return
        build_data["force_include"][str(library)] = in_tree.relative_to(self.root).as_posix()
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        if sys.platform == "darwin":
            system = f"macosx_{compiler['OLDEST_MACOS']}_0_{platform.machine()}"
        # It is loaded through ctypes, so it suits any Python on this platform.
        build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
