"""Deploy Transformer-XL. Each name loads its libraries on first use, so importing this is quick.

Command                    Function
demo                       run_demo
export                     export_bundle
fuse                       fuse_model
parity                     check_parity, plot_parity; compare_models
bench                      run_benchmark, plot_bench; benchmark_models
score, suggest, generate   load; then score_file, score_files, and a Model's or Stream's methods
run                        run_files, with a Predictor; Agent
serve                      serve, with ServerLimits
build, plugin              build_engine, with a BuildProfile; compile_plugin_library
package                    package_repository
inspect, doctor            inspect_path, diagnose

A TxlError is an InputError, a CheckError, or an UnavailableError for what the machine lacks.
"""

import importlib
import re
from pathlib import Path
from typing import Any

from txl_export.version import VERSION

__version__ = VERSION

# The public names are those that __init__.pyi gives to type checkers. No library loads them for us,
# because the package also runs as a bare copy: in a Triton server, and on a GPU machine.
_STUB = Path(__file__).with_suffix(".pyi").read_text()
_HOMES = {name: module for module, name in re.findall(r"from (\.\S+) import (\w+)", _STUB)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
