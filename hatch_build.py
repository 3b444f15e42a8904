"""Compiles the fused backend's library while the package is built."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileLibrary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = runpy.run_path(str(Path(self.root, "txl_export/kernels/cpu/compiler.py")))
        try:
            library = compiler["ensure_library"]()
        except compiler["CompileError"] as error:
            # Everything else works without it, and `txl-export doctor` says what is missing.
            self.app.display_warning(f"The fused backend's library wasn't built: {error}")
            return
        build_data["artifacts"].append(library.relative_to(self.root).as_posix())
        if version != "editable":
            # It is loaded through ctypes, so it suits any Python on this platform.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
